"""Pairs from the data. Only the reference's log-probabilities are needed, so no second model is kept."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dpojob_api.lifecycle.job_config import Handoff
from dpojob_api.status.status import Activity, Metrics
from dpojob_trainer.algorithms.base import Interrupted, Lesson, Pace, Resumption
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.example import Pair
from dpojob_trainer.data.schedule import Schedule, in_chunks
from dpojob_trainer.logprobs.runner import Passes
from dpojob_trainer.model.policy import Policy
from dpojob_trainer.objectives.dpo import Batch, measure
from dpojob_trainer.reference.ema import Average
from dpojob_trainer.reference.logps import Scores
from dpojob_trainer.reference.logps_cache import FirstScores
from dpojob_trainer.reference.model import Separate
from dpojob_trainer.reporting.progress import Progress


@dataclass(frozen=True)
class Lookahead:
    """Scores what the loop will need of the reference."""

    data: Dataset[Pair]
    schedule: Schedule
    period: int | None
    """The steps between changes of the reference, if it changes."""
    first: FirstScores

    def missing(self, scores: Scores, done: int) -> tuple[list[list[int]], list[list[int]]]:
        """The training and held-out rows that `scores` lacks, from step `done` until the reference next changes.

        The batches are those of the steps: against its own scores, a first step has margins of exactly zero.
        """
        schedule, end = self.schedule, self.schedule.steps + 1
        change = min((done // self.period + 1) * self.period, end) if self.period else end
        # As in TRL, an evaluation comes after its step's sync.
        evaluates = any(map(schedule.evaluates, range(done, change)))
        held_out = in_chunks(range(len(self.data.eval) if evaluates else 0), schedule.batch_size)

        def unscored(chunks: list[list[int]], known: list[bool]) -> list[list[int]]:
            return [rows for chunk in chunks if (rows := [row for row in chunk if not known[row]])]

        train = schedule.once(range(done + 1, min(change + 1, end)))
        return unscored(train, scores.train.any(1).tolist()), unscored(held_out, scores.eval.any(1).tolist())

    def score(self, passes: Passes, pace: Pace, done: int, scores: Scores) -> None:
        """Adds what is missing to `scores`."""
        if is_first_reference := done == 0 or not self.period:
            self.first.fill(scores)
        train, held_out = self.missing(scores, done)
        for what, pairs, into, chunks in (
            ("training", self.data.train, scores.train, train),
            ("held-out", self.data.eval, scores.eval, held_out),
        ):
            left = pace(f"{what} pairs with the reference", chunks)
            passes.score(pairs, self.first.keeping(scores, left) if is_first_reference else left, into)


class Offline:
    def __init__(self, job: Handoff, ahead: Lookahead, separate: Separate | None, progress: Progress) -> None:
        self._job, self._ahead, self._separate, self._progress = job, ahead, separate, progress
        self._data = self.largest = ahead.data
        self._schedule, self._reference, self._done = ahead.schedule, self._no_scores(), 0
        self._tokens = torch.tensor(list(self._data.summary.digest.encode()), dtype=torch.uint8)
        self._doubted: torch.Tensor | None = None

    def _no_scores(self) -> Scores:
        return Scores.none(len(self._data.train), len(self._data.eval))

    def _lacks_scores(self) -> bool:
        """A checkpoint holds those of its own steps, tokens and held-out pairs, and any of them may have changed."""
        return any(self._ahead.missing(self._reference, self._done))

    def prepare(self, resumption: Resumption | None) -> None:
        if resumption:
            self._done, kept = resumption.step, resumption.kept
            if not torch.equal(kept.get("tokens", self._tokens[:0]), self._tokens):
                self._doubted = kept["train"] if resumption.is_own else None
            # Another run may have stopped between a sync and the scores that follow it.
            elif "train" in kept and resumption.is_same_precision and (resumption.is_own or not self._job.spec.sync):
                self._reference = Scores(kept["train"], kept["eval"])
        if self._separate and not self._job.spec.sync and self._lacks_scores():
            with self._separate.for_a_while(self._data.train) as passes:
                self._ahead.score(passes, self._progress.scoring, self._done, self._reference)

    def attach(self, passes: Passes, policy: Policy, average: Average | None) -> None:
        self._passes, self._average = passes, average

    def rehearse(self, most: int) -> Sequence[Pair]:
        if self._done and not self._average and self._lacks_scores():
            self._ahead.score(self._passes, self._progress.scoring, self._done, self._reference)
        schedule = self._schedule
        steps = range(schedule.first + 1, schedule.steps + 1)[: math.ceil(most / schedule.batch_size)]
        return [self._data.train[row] for row in itertools.islice(itertools.chain(*schedule.once(steps)), most)]

    def follow_reference(self, step: int, pace: Pace) -> None:
        # Until the first step the model is its own reference, so one pass now saves keeping a second model.
        if self._average or not self._separate:
            self._progress.doing(Activity.EVALUATING)
            scores = self._no_scores()
            with self._average.in_the_model(even_after=Interrupted) if self._average else contextlib.nullcontext():
                self._ahead.score(self._passes, pace, step, scores)
            self._reference = scores

    def lesson(self, step: int) -> Lesson:
        rows = self._schedule.rows(step)
        pairs = [self._data.train[row] for row in rows]
        return Lesson(pairs, self._reference.train[rows], sum(it.tokens for it in pairs), Metrics())

    def evaluate(self, step: int, pace: Pace) -> Metrics | None:
        if not (pairs := self._data.eval):
            return None
        self._progress.doing(Activity.EVALUATING)
        policy, loss = self._reference.eval, self._job.spec.loss
        if step or self._separate:
            chunks = in_chunks(range(len(pairs)), self._schedule.batch_size)
            policy = self._passes.score(pairs, pace("held-out pairs", chunks))
        return measure(Batch.of(pairs, policy, self._reference.eval, loss), loss)

    def kept(self) -> dict[str, torch.Tensor]:
        return {"train": self._reference.train, "eval": self._reference.eval, "tokens": self._tokens}

    def restore(self, step: int) -> None:
        # At a sync's own step, the loop scores the new reference.
        if self._average and step % (self._ahead.period or 1) and self._lacks_scores():
            with self._average.in_the_model():
                self._ahead.score(self._passes, self._progress.scoring, step, self._reference)
        if self._doubted is not None and not _agree(self._reference.train, self._doubted):
            self._progress.warn(
                "This trainer makes other tokens of the data than the one that saved the checkpoint. The run goes on "
                "with the new ones, and has scored the reference again. To start afresh, use another destination."
            )


def _agree(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """On the rows that both have scored, as far as rounding in 16 bits allows."""
    if ours.shape != theirs.shape:
        return False
    return bool((ours.isclose(theirs, rtol=0.02, atol=0.5) | (ours * theirs == 0)).all())
