"""The model in `reference.source`."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.schema import Json
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.example import Example
from dpojob_trainer.distributed.device import Device
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.logprobs.choice import choose_computer
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.model.load import check_tokens, load_config, load_model, load_tokenizer
from dpojob_trainer.model.policy import ModelLoader, Policy
from dpojob_trainer.model.source import Source, Sources
from dpojob_trainer.zero.slices import on_host, whole_shape
from dpojob_trainer.zero.weights import Weights, rounded_slice

_log = logging.getLogger(__name__)


class ReferenceModel:
    def __init__(
        self,
        job: JobConfig,
        sources: Sources,
        start: ModelLoader,
        data: Dataset[Any],
        zero_config: Json,
        device: Device,
    ) -> None:
        self._job, self._source = job, Source(sources, "reference.source")
        self._zero_config, self._device = zero_config, device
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

    def _load(self) -> Any:
        return load_model(self._source, self._config, self._zero_config, self._device.dtype)

    def runner(self, probe: Sequence[Example]) -> ModelRunner:
        job = self._job
        engine = Engine(job, self._load(), Weights(), self._zero_config, self._device)
        engine.start([])
        computer, why = choose_computer(engine, probe, packing=job.spec.training.packing)
        if not engine.kernels.active.issuperset(engine.kernels.suitable) and job.spec.training.packing:
            _log.warning("The reference is scored on %s", why)
        return ModelRunner(engine, computer, job.resolved.micro_batch_tokens)

    @contextmanager
    def for_a_while(self, probe: Sequence[Example]) -> Iterator[ModelRunner]:
        """So that it never shares memory with the policy."""
        runner = self.runner(probe)
        runner.engine.stay_gathered_if_there_is_room()
        yield runner
        runner.engine.stop()
        del runner.engine.model, runner.engine.kernels
        gc.collect()

    def keep_weights(self) -> None:
        """For a reference that will be averaged. Call it before the policy is loaded."""
        model = self._load()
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
