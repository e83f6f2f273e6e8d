"""Examples from the data. Only the reference's log-probabilities are needed, so no second model is kept."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dpojob_api.status.status import Activity, Metrics
from dpojob_trainer.algorithms.base import Evaluated, Interrupted, Pace, Resumption, TrainBatch
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.schedule import Schedule, in_chunks
from dpojob_trainer.data.trees import trees_of
from dpojob_trainer.distributed.context import RankContext
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.model.policy import Policy
from dpojob_trainer.objectives.base import LossInputs, Objective
from dpojob_trainer.reference.ema import EmaReference
from dpojob_trainer.reference.logps import RefLogps
from dpojob_trainer.reference.logps_cache import RefLogpsCache
from dpojob_trainer.reference.model import ReferenceModel


@dataclass(frozen=True)
class RefLogpsPrecomputer:
    """Computes the reference's log-probabilities ahead of the steps that need them."""

    train: Sequence[Example]
    eval: Sequence[Example]
    schedule: Schedule
    period: int | None
    """The steps between changes of the reference, if it changes."""
    cache: RefLogpsCache
    noun: str
    """What the log calls the examples."""

    def missing(self, logps: RefLogps, done: int) -> tuple[list[list[int]], list[list[int]]]:
        """The training and held-out rows that `logps` lacks, from step `done` until the reference next changes.

        They come in the steps' own batches, so that a model that is its own reference starts with margins of exactly
        zero.
        """
        schedule, end = self.schedule, self.schedule.steps + 1
        change = min((done // self.period + 1) * self.period, end) if self.period else end
        # As in TRL, an evaluation comes after its step's sync.
        evaluates = any(map(schedule.evaluates, range(done, change)))
        held_out = in_chunks(range(len(self.eval) if evaluates else 0), schedule.batch_size)

        def unknown(chunks: list[list[int]], known: list[bool]) -> list[list[int]]:
            return [rows for chunk in chunks if (rows := [row for row in chunk if not known[row]])]

        train = schedule.once(range(done + 1, min(change + 1, end)))
        return unknown(train, logps.train.any(1).tolist()), unknown(held_out, logps.eval.any(1).tolist())

    def fill(self, runner: ModelRunner, pace: Pace, done: int, logps: RefLogps) -> None:
        """Adds what is missing to `logps`."""
        if is_first_reference := done == 0 or not self.period:
            self.cache.fill(logps)
        train, held_out = self.missing(logps, done)
        for what, examples, into, chunks in (
            ("training", self.train, logps.train, train),
            ("held-out", self.eval, logps.eval, held_out),
        ):
            left = pace(f"{what} {self.noun} with the reference", chunks)
            runner.get_logprobs(examples, self.cache.keeping(logps, left) if is_first_reference else left, into)


class OfflineAlgorithm:
    """Trains on the data's examples, against precomputed log-probabilities of the reference if the loss has one."""

    def __init__(
        self,
        context: RankContext,
        objective: Objective,
        data: Dataset[Example],
        schedule: Schedule,
        cache: RefLogpsCache,
        reference_model: ReferenceModel | None,
    ) -> None:
        self._job, self._progress, self.objective = context.job, context.progress, objective
        self._data = self.largest = data
        self._train, self._eval = objective.to_score(data.train), objective.to_score(data.eval)
        period, self._noun = self._job.spec.sync.every_steps if self._job.spec.sync else None, f"{data.summary.kind}s"
        self._precomputer = RefLogpsPrecomputer(self._train, self._eval, schedule, period, cache, self._noun)
        self._schedule, self._reference_model = schedule, reference_model
        self._ref_logps, self._done = self._no_logps(), 0
        label = data.summary.digest + (objective.columns if objective.needs_reference else "no reference")
        self._tokens = torch.tensor(list(label.encode()), dtype=torch.uint8)
        self._doubted: torch.Tensor | None = None
        """The checkpoint's log-probabilities, where they were computed for other tokens."""

    def _no_logps(self) -> RefLogps:
        columns = len(self._train[0].completions) if self.objective.needs_reference else 0
        return RefLogps.none(len(self._train), len(self._eval), columns)

    def _lacks_logps(self) -> bool:
        """Whether any are missing. A checkpoint's may be for other steps, tokens or held-out rows."""
        return self.objective.needs_reference and any(self._precomputer.missing(self._ref_logps, self._done))

    def _take_logps(self, resumption: Resumption) -> None:
        """Keeps the checkpoint's log-probabilities, if they hold for this attempt."""
        state_dict = resumption.state_dict
        # training.resumeFrom may name an online run's checkpoint. That has no "train" and, in format 1, no "tokens".
        if not {"train", "tokens"} <= state_dict.keys():
            return
        if not torch.equal(state_dict["tokens"], self._tokens):
            self._doubted = state_dict["train"] if resumption.is_own else None
        # Another run may have stopped between a sync and the pass of the reference that follows it.
        elif resumption.is_same_precision and (resumption.is_own or not self._job.spec.sync):
            self._ref_logps = RefLogps(state_dict["train"], state_dict["eval"])

    def setup(self, resumption: Resumption | None) -> None:
        if resumption:
            self._done = resumption.step
            self._take_logps(resumption)
        if self._reference_model and not self._job.spec.sync and self._lacks_logps():
            with self._reference_model.temporary_runner(self._data.train) as runner:
                self._precomputer.fill(runner, self._progress.scoring, self._done, self._ref_logps)

    def bind(self, runner: ModelRunner, policy: Policy, ema: EmaReference | None) -> None:
        self._runner, self._ema = runner, ema

    def rehearse(self, most: int) -> Sequence[Example]:
        if self._done and not self._ema and self._lacks_logps():
            self._precomputer.fill(self._runner, self._progress.scoring, self._done, self._ref_logps)
        schedule = self._schedule
        steps = range(schedule.first + 1, schedule.steps + 1)[: math.ceil(most / schedule.batch_size)]
        return [self._data.train[row] for row in itertools.islice(itertools.chain(*schedule.once(steps)), most)]

    def follow_reference(self, step: int, pace: Pace) -> None:
        # Until the first step the model is its own reference, so one pass now saves keeping a second model.
        if self.objective.needs_reference and (self._ema or not self._reference_model):
            self._progress.doing(Activity.EVALUATING)
            logps = self._no_logps()
            with self._ema.in_the_model(even_after=Interrupted) if self._ema else contextlib.nullcontext():
                self._precomputer.fill(self._runner, pace, step, logps)
            self._ref_logps = logps

    def get_batch(self, step: int) -> TrainBatch:
        rows = self._schedule.rows(step)
        examples = [self._train[row] for row in rows]
        tokens = sum(tree.example.tokens for tree in trees_of(list(map(self.objective.to_train, examples))))
        return TrainBatch(examples, self._ref_logps.train[rows], tokens, Metrics())

    def evaluate(self, step: int, pace: Pace) -> Evaluated | None:
        if not self._eval:
            return None
        self._progress.doing(Activity.EVALUATING)
        policy, rows = self._ref_logps.eval, range(len(self._eval))
        if step or self._reference_model or not self.objective.needs_reference:
            chunks = pace(f"held-out {self._noun}", in_chunks(rows, self._schedule.batch_size))
            policy = self._runner.get_logprobs(self._eval, chunks)
        inputs = LossInputs.of(self._eval, policy, self._ref_logps.eval)
        return Evaluated(self.objective.metrics(inputs), self._data.eval, rows, inputs, self.objective)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"train": self._ref_logps.train, "eval": self._ref_logps.eval, "tokens": self._tokens}

    def restore(self, step: int) -> None:
        # At a sync's own step, the loop computes the new reference's log-probabilities.
        if self._ema and step % (self._precomputer.period or 1) and self._lacks_logps():
            with self._ema.in_the_model():
                self._precomputer.fill(self._runner, self._progress.scoring, step, self._ref_logps)
        if self._doubted is not None and not _agree(self._ref_logps.train, self._doubted):
            self._progress.warn(
                "This trainer makes other tokens of the data than the one that saved the checkpoint. The run goes on "
                "with the new ones, and has scored the reference again. To start afresh, use another destination."
            )


def _agree(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Whether the rows that both have computed are equal, as far as rounding in 16 bits allows."""
    if ours.shape != theirs.shape:
        return False
    return bool((ours.isclose(theirs, rtol=0.02, atol=0.5) | (ours * theirs == 0)).all())
