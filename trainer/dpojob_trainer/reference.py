"""The reference's log-probabilities. Only these numbers are needed, so no second model is kept."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from dpojob_api.handoff import Handoff
from dpojob_api.schema import Json
from dpojob_trainer.checkpoints.first_scores import FirstScores
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.schedule import Schedule, in_chunks
from dpojob_trainer.device import Device
from dpojob_trainer.engine import Engine
from dpojob_trainer.model.load import check_tokens, load_config, load_model, load_tokenizer
from dpojob_trainer.model.policy import Policy, Start
from dpojob_trainer.model.source import Source, Sources
from dpojob_trainer.passes import Passes
from dpojob_trainer.progress import Progress
from dpojob_trainer.scoring.choice import choose_scorer
from dpojob_trainer.scoring.scores import Scores
from dpojob_trainer.sharded.slices import on_host, whole_shape
from dpojob_trainer.sharded.weights import Weights, rounded_slice

Pace = Callable[[str, list[list[int]]], Iterator[list[int]]]


@dataclass(frozen=True)
class Lookahead:
    """Scores what the loop will need of the reference."""

    data: Dataset
    schedule: Schedule
    period: int | None
    """The steps between changes of the reference, if it changes."""
    first: FirstScores

    def score(self, passes: Passes, pace: Pace, done: int) -> Scores:
        """All that is needed from step `done` until the reference next changes.

        The batches are those of the steps: against its own scores, a first step has margins of exactly zero.
        """
        data, schedule = self.data, self.schedule
        change = min(done + self.period, schedule.steps + 1) if self.period else schedule.steps + 1
        steps = range(done + 1, min(change, schedule.steps) + 1)
        # As in TRL, an evaluation comes after its step's sync.
        evaluates = any(map(schedule.evaluates, range(done, change)))
        held_out = in_chunks(range(len(data.eval) if evaluates else 0), schedule.batch_size)
        scores = Scores.none(len(data.train), len(data.eval))
        if done == 0:
            self.first.fill(scores)
        for what, pairs, into, chunks in (
            ("training", data.train, scores.train, schedule.once(steps)),
            ("held-out", data.eval, scores.eval, held_out),
        ):
            left = pace(f"{what} pairs with the reference", [it for it in chunks if not into[it].any()])
            passes.score(pairs, self.first.keeping(scores, left) if done == 0 else left, into)
        return scores


class Separate:
    """The model in `reference.source`. It is loaded and let go before the policy, so the two never share memory."""

    def __init__(self, job: Handoff, sources: Sources, start: Start, data: Dataset) -> None:
        self._job, self._source = job, Source(sources, "reference.source")
        self._config = load_config(self._source)
        ours, theirs = start.tokenizer.get_vocab(), load_tokenizer(self._source, self._config).get_vocab()
        if differing := {token for token, _ in ours.items() ^ theirs.items()}:
            raise self._source.error(
                f"has another vocabulary than the model: {len(differing):,} tokens differ, such as {min(differing)!r}. "
                "Use a reference with the same tokenizer."
            )
        check_tokens(self._source, self._config, data)
        self._shapes: dict[str, torch.Size] = {}
        self._slices: dict[str, torch.Tensor] = {}

    def prepare(self, config: Json, device: Device, ahead: Lookahead, progress: Progress) -> Scores:
        """The scores of a reference that stays as it is. Of one that will be averaged, the weights are kept instead."""
        job = self._job
        if job.spec.sync:
            self._keep_weights(config, device)
            return Scores.none()
        engine = Engine(job, load_model(self._source, self._config, config, device.dtype), Weights(), config, device)
        engine.start([])
        scorer, _ = choose_scorer(engine, ahead.data.train, packing=job.spec.training.packing)
        scores = ahead.score(Passes(engine, scorer, job.resolved.micro_batch_tokens), progress.scoring, 0)
        engine.stop()
        del engine
        gc.collect()
        return scores

    def _keep_weights(self, config: Json, device: Device) -> None:
        model = load_model(self._source, self._config, config, device.dtype)
        self._shapes = {name: whole_shape(it) for name, it in model.named_parameters()}
        self._slices = {name: on_host(rounded_slice(it)) for name, it in model.named_parameters()}
        del model
        gc.collect()

    def weights_for(self, policy: Policy) -> dict[str, torch.Tensor]:
        shapes = {name: whole_shape(it) for name, it in policy.base.named_parameters()}
        if differing := {name for name, _ in shapes.items() ^ self._shapes.items()}:
            message = f"cannot be averaged with the model: they differ in {min(differing)}. Remove reference.sync."
            raise self._source.error(message)
        return self._slices
