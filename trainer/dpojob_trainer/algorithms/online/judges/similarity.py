"""Scores an answer by its edit similarity to a column."""

from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

from dpojob_trainer.algorithms.online.rollout import Moment, Rollout, Verdict


class Similarity:
    """The judge in `online.judge.similarity`."""

    field = "online.judge.similarity"

    def __init__(self, column: str) -> None:
        self._column = column

    def _verdict(self, rollout: Rollout) -> Verdict:
        truth = str(rollout.prompt.columns[self._column]).strip()
        return Verdict.of(
            *(Levenshtein.normalized_similarity(completion.text.strip(), truth) for completion in rollout.completions)
        )

    def __call__(self, rollouts: Sequence[Rollout], moment: Moment) -> list[Verdict]:
        return [self._verdict(rollout) for rollout in rollouts]
