"""The reference's log-probabilities. Only these numbers are needed, so no second model is kept."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from dpojob_api.handoff import Handoff
from dpojob_api.schema import Json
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
from dpojob_trainer.sharded.slices import on_host, whole_shape
from dpojob_trainer.sharded.weights import Weights, rounded_slice


@dataclass(frozen=True)
class Scores:
    """By row. Those that will not be needed are zero."""

    train: torch.Tensor
    eval: torch.Tensor


NO_SCORES = Scores(torch.zeros(0, 2), torch.zeros(0, 2))
Pace = Callable[[str, list[list[int]]], Iterator[list[int]]]


def score_ahead(passes: Passes, data: Dataset, schedule: Schedule, pace: Pace, done: int, period: int | None) -> Scores:
    """All that is needed from step `done` until the reference next changes, which is `period` steps later or never.

    The batches are those of the steps: against its own scores, a first step has margins of exactly zero.
    """
    change = min(done + period, schedule.steps + 1) if period else schedule.steps + 1
    steps = range(done + 1, min(change, schedule.steps) + 1)
    # As in TRL, an evaluation comes after its step's sync.
    evaluates = any(map(schedule.evaluates, range(done, change)))
    held_out = in_chunks(range(len(data.eval) if evaluates else 0), schedule.batch_size)
    return Scores(
        passes.score(data.train, pace("training pairs with the reference", schedule.once(steps))),
        passes.score(data.eval, pace("held-out pairs with the reference", held_out)),
    )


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

    def prepare(self, config: Json, device: Device, data: Dataset, schedule: Schedule, progress: Progress) -> Scores:
        """The scores of a reference that stays as it is. Of one that will be averaged, the weights are kept instead."""
        job = self._job
        if job.spec.sync:
            self._keep_weights(config, device)
            return NO_SCORES
        engine = Engine(job, load_model(self._source, self._config, config, device.dtype), Weights(), config, device)
        engine.start([])
        scorer, _ = choose_scorer(engine, data.train, packing=job.spec.training.packing)
        scores = score_ahead(
            Passes(engine, scorer, job.resolved.micro_batch_tokens), data, schedule, progress.scoring, 0, None
        )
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
