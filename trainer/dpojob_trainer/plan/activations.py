"""The memory of one pass, found by running the trainer's own code on tensors that have no storage."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.spec.zero import Zero
from dpojob_trainer.data.example import Example
from dpojob_trainer.distributed.device import Device
from dpojob_trainer.distributed.parallel_dims import ParallelDims
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.engine.recompute import Recomputation
from dpojob_trainer.kernels import attention
from dpojob_trainer.logprobs.base import LogprobsComputer
from dpojob_trainer.logprobs.obstacles import known_obstacle
from dpojob_trainer.logprobs.packed import PackedPairs
from dpojob_trainer.logprobs.padded import PlainRows
from dpojob_trainer.logprobs.rope import RopeScaling
from dpojob_trainer.model.lisa import find_layers
from dpojob_trainer.plan.gpu_branches import gpu_branches
from dpojob_trainer.plan.memory import Pass, PassSettings
from dpojob_trainer.plan.rough import Rough
from dpojob_trainer.plan.tracing import Tally, Tracer
from dpojob_trainer.zero.weights import Weights

_PROBE = [Example([0] * 4, ([0] * 4, [0] * 4))]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silences logging. The libraries log what a fake tensor cannot do, and then raise it too."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


class _WithoutPeers(ParallelDims):
    """The first rank of a group. Its collectives allocate what real ones do."""

    def all_to_all(self, parts: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(parts.contiguous())

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Does nothing."""


class Activations:
    """Traces a model's passes to find their memory. The model is of no other use afterwards.

    Layers of one kind keep equally much, so it runs only up to the last new kind.
    """

    def __init__(
        self, job: JobConfig, model: Any, device: Device, longest: int = 0, *, recomputes: bool = False
    ) -> None:
        self._job, self._model, self._device = job, model, Device(torch.device("cpu"), device.precision)
        self._gpu = device.where if device.is_gpu else None
        self._longest, self._recomputes = longest, recomputes
        self._known: dict[Any, Pass] = {}
        self._layers = find_layers(model) or torch.nn.ModuleList()
        self.rough = Rough(model, self._device.dtype.itemsize, recomputes=recomputes)
        types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(self._layers)
        # The first is a kind of its own, because its input may need no gradient.
        kinds = [
            (number == 0, kind, [(param.shape, param.requires_grad) for param in layer.parameters()])
            for number, (layer, kind) in enumerate(zip(self._layers, types, strict=False))
        ]
        alike = [kinds.index(kind) for kind in kinds]
        self._left_out = alike[max(alike, default=0) + 1 :]
        self._packs = job.spec.training.packing and known_obstacle(model) is None
        self.is_rough = False
        """Whether the model could not be traced, because its shapes depend on its values."""

    @cached_property
    def _tracer(self) -> Tracer:
        del self._layers[len(self._layers) - len(self._left_out) :]
        tracer = Tracer(self._model, self._device.dtype)
        for parameter in self._model.parameters():
            if parameter.requires_grad:
                # From here on a gradient is ZeRO's, and is counted there.
                parameter.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
        return tracer

    @cached_property
    def _engine(self) -> Engine:
        unsharded = self._job.spec.model_copy(update={"zero": Zero(stage=0)})
        job = self._job.model_copy(update={"spec": unsharded})
        engine = Engine(job, self._model, Weights(), {}, self._device, self._longest)
        if self._recomputes:
            engine.recompute_activations()
        return engine

    @cached_property
    def computer(self) -> LogprobsComputer:
        """The computer that the trainer will choose, as far as that can be told without weights."""
        with contextlib.suppress(Exception):
            if self._packs:
                packed = PackedPairs(RopeScaling.of(self._model))
                self._trace(lambda: self._logps(packed, _PROBE), self._engine, backward=False)
                return packed
        return PlainRows()

    def _logps(self, computer: LogprobsComputer, examples: Sequence[Example]) -> torch.Tensor:
        self._engine.attention.use(attention.NAME if isinstance(computer, PackedPairs) else None)
        return computer.get_logprobs(self._engine, examples).logps

    def _trace(self, forward: Callable[[], Any], engine: Engine, *, backward: bool, offloads: bool = False) -> Pass:
        tracer, after_layers, inputs = self._tracer, list[int](), list[int]()
        tally: Tally

        def note(_module: Any, given: Any, _output: Any) -> None:
            after_layers.append(tally.now)
            inputs.extend(hidden.nbytes for hidden in given[:1])

        engine.model.train(backward)
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.register_forward_hook(note))
            stack.enter_context(_quietly())
            if self._gpu:
                stack.enter_context(gpu_branches(self._gpu))
            stack.enter_context(torch.set_grad_enabled(backward))
            tally = stack.enter_context(tracer.counting())
            result = forward()
            if backward:
                result.sum().backward()
        if offloads and self._gpu:
            # A layer's input is gone once the next has begun.
            return Pass(tally.peak, 0, offloaded=max(inputs, default=0) * (len(self._layers) + len(self._left_out)))
        each = [0, *(after - before for before, after in itertools.pairwise(after_layers[: len(self._layers)]))]
        more = sum(each[layer] for layer in self._left_out)
        kept = more + sum(each) + max(each[1:2], default=0)
        return Pass(tally.peak + more, kept, max(each))

    def _measured(
        self, key: Any, forward: Callable[[], Any], tokens: int, *, backward: bool, offloads: bool = False
    ) -> Pass:
        if key not in self._known:
            engine = self._engine
            try:
                self._known[key] = self._trace(forward, engine, backward=backward, offloads=offloads)
            except Exception:  # A model's code can raise anything at a tensor without values.
                self._known[key], self.is_rough = self.rough.of_tokens(tokens, backward=backward), True
        return self._known[key]

    def of_examples(self, examples: Sequence[Example], settings: PassSettings, *, backward: bool) -> Pass:
        computer = self.computer
        if isinstance(computer, PackedPairs):
            computer = replace(computer, dims=_WithoutPeers(settings.sp_size))
        if self._recomputes:
            self._engine.recompute_activations(Recomputation(offloads=settings.offloads, tiles=settings.tiles))
        else:
            self._engine.tile_mlps(settings.tiles)
        # A shared lead and masks both save memory, and a step may have neither.
        unlike = [
            Example([number % 2] * len(example.prompt), example.completions, shared=example.shared)
            for number, example in enumerate(examples)
        ]
        shapes = ((len(example.prompt), *map(len, example.completions), example.shared) for example in examples)
        key, tokens = (backward, settings, *shapes), computer.cost(examples) // settings.sp_size
        return self._measured(
            key, lambda: self._logps(computer, unlike), tokens, backward=backward, offloads=settings.offloads
        )

    def of_rows(self, rows: int, length: int, *, cached: bool) -> Pass:
        def forward() -> Any:
            self._engine.attention.use(None)
            ids = torch.zeros(rows, length, dtype=torch.long)
            cache = {"use_cache": True} if cached else {}
            return self._model.base_model(input_ids=ids, attention_mask=torch.ones_like(ids), **cache)

        return self._measured((rows, length, cached), forward, rows * length, backward=False)
