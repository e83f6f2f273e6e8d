"""Spreads matches over the ranks' judges, and decides when a judge has failed too often."""

from collections.abc import Sequence
from dataclasses import replace

from dpojob_api.status.failures import JUDGE_REMEDY, JobError, Reason
from dpojob_trainer.algorithms.base import BatchUnavailable
from dpojob_trainer.algorithms.online.rollout import Judge, Moment, Rollout, Verdict
from dpojob_trainer.distributed.context import RankContext
from dpojob_trainer.runtime import heartbeat

MOST_FAILURES_IN_A_ROW = 16


def _with_the_same_columns(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """So that what a judge sees of a row does not depend on which others are on its rank."""
    blank = {name: None for it in rollouts for name in it.prompt.columns}
    return [replace(it, prompt=replace(it.prompt, columns=blank | it.prompt.columns)) for it in rollouts]


class DistributedJudge:
    def __init__(self, context: RankContext, judge: Judge, steps: int) -> None:
        self._coordinator, self._progress, self._judge, self._steps = (
            context.coordinator,
            context.progress,
            judge,
            steps,
        )
        self._in_a_row, self._warned, self._last_failure = 0, False, ""

    def verdicts(self, rollouts: Sequence[Rollout], done: int) -> list[Verdict]:
        rank, size = self._coordinator.rank, self._coordinator.size
        heartbeat.tick("the judge")
        shares = self._coordinator.all_gather(
            self._judge(_with_the_same_columns(rollouts)[rank::size], Moment(done, self._steps))
        )
        verdicts: list[Verdict] = [shares[it % size][it // size] for it in range(len(rollouts))]
        # A judge with noise in it may still pick between two answers that are the same.
        return [
            replace(verdict, winner=None) if rollout.completions[0].ids == rollout.completions[1].ids else verdict
            for rollout, verdict in zip(rollouts, verdicts, strict=True)
        ]

    def rehearse(self, rollouts: Sequence[Rollout], *, has_worked: bool) -> list[Verdict]:
        verdicts = self.verdicts(rollouts, 0)
        if all(it.failure for it in verdicts) and (errors := [it for it in verdicts if not it.declined]):
            reason = Reason.JUDGE_FAILED if has_worked or errors[0].retryable else Reason.BAD_JUDGE
            problem = f"failed on every prompt of the rehearsal: {str(errors[0].failure).rstrip('.')}"
            raise JobError(reason, f"{self._judge.field} {problem}. {JUDGE_REMEDY}")
        return verdicts

    def down(
        self, how_often: str, reason: Reason = Reason.JUDGE_FAILED, remedy: str = JUDGE_REMEDY
    ) -> BatchUnavailable:
        last = self._last_failure.rstrip(".")
        return BatchUnavailable(reason, f"{self._judge.field} failed {how_often}. The last time: {last}. {remedy}")

    def judge(self, rollouts: Sequence[Rollout], done: int, *, shuffled: bool) -> list[Verdict]:
        """Rows that are not shuffled may hold a whole stretch that the judge has reason to decline."""
        verdicts = self.verdicts(rollouts, done)
        # A judge need not be asked about two texts that are the same, so their tie does not show that it works.
        telling = [it for rollout, it in zip(rollouts, verdicts, strict=True) if rollout.is_open or it.failure]
        telling = [it for it in telling if shuffled or not it.declined]
        self._in_a_row = self._in_a_row + len(telling) if all(it.failure for it in telling) else 0
        if failures := [it.failure for it in verdicts if it.failure]:
            self._last_failure = failures[-1]
            if self._in_a_row >= MOST_FAILURES_IN_A_ROW:
                raise self.down(f"{self._in_a_row} times in a row")
            if not self._warned:
                self._warned = True
                self._progress.warn(
                    f"{self._judge.field} failed on a prompt: {failures[0].rstrip('.')}. "
                    "Such prompts carry no weight; see failureRate."
                )
        return verdicts
