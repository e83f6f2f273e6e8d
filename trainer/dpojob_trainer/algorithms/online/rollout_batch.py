"""A batch of judged rollouts, and the pairs and metrics that follow from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from dpojob_api.schema import Json
from dpojob_api.status.status import Judgements, Metrics
from dpojob_trainer.algorithms.online.rollout import Rollout, Verdict
from dpojob_trainer.data.example import Example
from dpojob_trainer.objectives.base import finite


def mean(values: Iterable[float]) -> float | None:
    """The mean, or None if there are no values or it is not finite."""
    found = list(values)
    return finite(sum(found) / len(found)) if found else None


@dataclass(frozen=True)
class RolloutBatch:
    """Rollouts, each with its verdict."""

    rollouts: list[Rollout]
    verdicts: list[Verdict]

    def __add__(self, other: "RolloutBatch") -> "RolloutBatch":
        return RolloutBatch(self.rollouts + other.rollouts, self.verdicts + other.verdicts)

    def pairs(self) -> list[Example]:
        """A pair for each rollout, with its winner first if it has one."""
        return [
            Example(
                rollout.prompt.ids,
                (rollout.completions[verdict.winner or 0].ids, rollout.completions[1 - (verdict.winner or 0)].ids),
            )
            for rollout, verdict in zip(self.rollouts, self.verdicts, strict=True)
        ]

    def log_probabilities(self) -> list[list[float]]:
        """The policy's log-probabilities from sampling, in the order of `pairs`."""
        return [
            [rollout.completions[side].log_probability for side in ((1, 0) if verdict.winner else (0, 1))]
            for rollout, verdict in zip(self.rollouts, self.verdicts, strict=True)
        ]

    def decided(self) -> list[int]:
        """The indices of the rollouts that have a winner."""
        return [number for number, verdict in enumerate(self.verdicts) if verdict.winner is not None]

    def counts(self) -> Judgements:
        decided, failed = len(self.decided()), sum(verdict.failure is not None for verdict in self.verdicts)
        return Judgements(decided=decided, tied=len(self.verdicts) - decided - failed, failed=failed)

    def metrics(self, log_ratios: Iterable[float]) -> Metrics:
        """The metrics of generation. `log_ratios` has each completion's log-probability less the reference's."""
        completions = [completion for rollout in self.rollouts for completion in rollout.completions]
        counts = self.counts()
        return Metrics(
            score=mean(score for verdict in self.verdicts for score in verdict.scores or ()),
            kl=mean(log_ratios),
            tie_rate=counts.tied / len(self.rollouts),
            failure_rate=counts.failed / len(self.rollouts),
            answer_length=fmean(len(completion.ids) for completion in completions),
            end_rate=fmean(completion.ended for completion in completions),
        )

    def samples(self, most: int) -> list[Json]:
        """The first rollouts, as lines of `completions.jsonl`."""
        return [
            {
                "prompt": rollout.as_in_the_row,
                "answers": [completion.text for completion in rollout.completions],
                "scores": verdict.scores and [finite(score) for score in verdict.scores],
                "winner": verdict.winner,
                "failure": verdict.failure,
            }
            for rollout, verdict in zip(self.rollouts[:most], self.verdicts, strict=False)
        ]
