"""What came of some prompts: the answers, the verdicts, and the metrics that follow."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from dpojob_api.schema import Json
from dpojob_api.status.status import Judgements, Metrics
from dpojob_trainer.algorithms.online.rollout import Rollout, Verdict
from dpojob_trainer.data.example import Example
from dpojob_trainer.objectives.dpo import finite


def mean(values: Iterable[float]) -> float | None:
    found = list(values)
    return finite(sum(found) / len(found)) if found else None


@dataclass(frozen=True)
class RolloutBatch:
    rollouts: list[Rollout]
    verdicts: list[Verdict]

    def __add__(self, other: "RolloutBatch") -> "RolloutBatch":
        return RolloutBatch(self.rollouts + other.rollouts, self.verdicts + other.verdicts)

    def pairs(self) -> list[Example]:
        """One for each match, with its winner first if it has one."""
        return [
            Example(
                rollout.prompt.ids,
                (rollout.completions[verdict.winner or 0].ids, rollout.completions[1 - (verdict.winner or 0)].ids),
            )
            for rollout, verdict in zip(self.rollouts, self.verdicts, strict=True)
        ]

    def log_probabilities(self) -> list[list[float]]:
        """Of each pair's answers, as they were drawn."""
        return [
            [rollout.completions[side].log_probability for side in ((1, 0) if verdict.winner else (0, 1))]
            for rollout, verdict in zip(self.rollouts, self.verdicts, strict=True)
        ]

    def decided(self) -> list[int]:
        return [number for number, it in enumerate(self.verdicts) if it.winner is not None]

    def counts(self) -> Judgements:
        decided, failed = len(self.decided()), sum(it.failure is not None for it in self.verdicts)
        return Judgements(decided=decided, tied=len(self.verdicts) - decided - failed, failed=failed)

    def metrics(self, log_ratios: Iterable[float]) -> Metrics:
        """`log_ratios` has, for each answer, the policy's log-probability less the reference's."""
        completions = [completion for rollout in self.rollouts for completion in rollout.completions]
        counts = self.counts()
        return Metrics(
            score=mean(score for it in self.verdicts for score in it.scores or ()),
            kl=mean(log_ratios),
            tie_rate=counts.tied / len(self.rollouts),
            failure_rate=counts.failed / len(self.rollouts),
            answer_length=fmean(len(it.ids) for it in completions),
            end_rate=fmean(it.ended for it in completions),
        )

    def samples(self, most: int) -> list[Json]:
        return [
            {
                "prompt": rollout.prompt.given,
                "answers": [it.text for it in rollout.completions],
                "scores": verdict.scores and [finite(it) for it in verdict.scores],
                "winner": verdict.winner,
                "failure": verdict.failure,
            }
            for rollout, verdict in zip(self.rollouts[:most], self.verdicts, strict=False)
        ]
