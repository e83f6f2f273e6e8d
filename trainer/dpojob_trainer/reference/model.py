"""The model in `reference.source`."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.example import Example
from dpojob_trainer.distributed.context import RankContext
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.logprobs.choice import choose_computer
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.model.loader import REFERENCE, ModelLoader
from dpojob_trainer.model.policy import Policy
from dpojob_trainer.model.source import Sources
from dpojob_trainer.reference.check import ReferenceCheck, check_can_be_averaged
from dpojob_trainer.zero.slices import on_host, whole_shape
from dpojob_trainer.zero.weights import Weights, rounded_slice

_log = logging.getLogger(__name__)


def frozen_runner(context: RankContext, model: Any, probe: Sequence[Example], name: str) -> ModelRunner:
    """Runs a model that does not train, with no optimizer. `probe` has pairs on which to try the fast kernels."""
    job = context.job
    engine = Engine(job, model, Weights(), context.deepspeed_config, context.device, context.budget.longest)
    engine.start([])
    recomputes = engine.model.supports_gradient_checkpointing
    computer, why = choose_computer(
        engine, probe, context.dims, packing=job.spec.training.packing, recomputes=recomputes
    )
    engine.tile_mlps(engine.has_long_rows)
    if not engine.kernels.active.issuperset(engine.kernels.suitable) and job.spec.training.packing:
        _log.warning("%s is scored on %s", name, why)
    return ModelRunner(engine, computer, context.budget.micro_batch_tokens)


@contextmanager
def freed_afterwards(runner: ModelRunner) -> Iterator[ModelRunner]:
    """Uses a frozen runner, and then frees its model to make room for the next."""
    runner.engine.stay_gathered_if_there_is_room()
    yield runner
    runner.engine.free()


class ReferenceModel:
    """A reference that is another model than the policy. Making one checks it, and loads no weight."""

    def __init__(self, context: RankContext, sources: Sources, policy: ModelLoader, data: Dataset[Any]) -> None:
        self._context, self._loader = context, ModelLoader(context.job, sources, REFERENCE, lazy=True)
        check = ReferenceCheck(self._loader, policy)
        check.check_data(data)
        self.never_generated = check.never_generated
        self._shapes: dict[str, torch.Size] = {}
        self._slices: dict[str, torch.Tensor] = {}

    def _load(self) -> Any:
        return self._loader.load(self._context.deepspeed_config, self._context.device.dtype)

    def runner(self, probe: Sequence[Example]) -> ModelRunner:
        """Loads the model into an engine of its own. `probe` has pairs on which to try the fast kernels."""
        return frozen_runner(self._context, self._load(), probe, "The reference")

    def temporary_runner(self, probe: Sequence[Example]) -> AbstractContextManager[ModelRunner]:
        """A runner whose model is freed afterwards, so that it and the policy are never in memory together."""
        return freed_afterwards(self.runner(probe))

    def keep_weights(self) -> None:
        """Copies this rank's slices to the host, to start TR-DPO's average. Call it before the policy is loaded."""
        model = self._load()
        self._shapes = {name: whole_shape(param) for name, param in model.named_parameters()}
        self._slices = {name: on_host(rounded_slice(param)) for name, param in model.named_parameters()}
        del model
        gc.collect()

    def weights_for(self, policy: Policy) -> dict[str, torch.Tensor]:
        """The slices from `keep_weights`, if they have the policy's names and shapes."""
        shapes = {name: whole_shape(param) for name, param in policy.base.named_parameters()}
        check_can_be_averaged(self._loader, self._shapes, shapes)
        return self._slices
