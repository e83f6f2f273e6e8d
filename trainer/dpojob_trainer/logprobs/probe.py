"""A short pass, forward and backward, that compares packing and the fast kernels with the model's own code."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.data.example import Example
from dpojob_trainer.distributed.parallel_dims import ParallelDims
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.kernels import Kernel, attention
from dpojob_trainer.logprobs.packed import PackedPairs
from dpojob_trainer.logprobs.padded import PlainRows
from dpojob_trainer.logprobs.rope import RopeScaling
from dpojob_trainer.model.refusals import USE_A_DECODER
from dpojob_trainer.runtime.diagnosis import diagnose

_log = logging.getLogger(__name__)

# The relative error that rounding explains, in the log-probabilities and in the gradient. In bf16, sound kernels move
# those of SmolLM2 by up to 1% and 12%. A leak between completions is caught exactly, at any precision.
TOLERANCE = {"fp32": (1e-3, 1e-3), "fp16": (0.02, 0.1), "bf16": (0.1, 0.4)}
# The share of a gradient that may come from a token that no scored one may see. A causal model has none at all.
_FROM_AHEAD = 1e-4
_SEES_AHEAD = "in a trial pass, its prediction of a token saw that token"
# Hidden states are made this much larger, so that the logits reach whatever cap the model puts on them.
_MAGNIFIED = 16


def _shortened(example: Example, lead: Sequence[int]) -> Example:
    """A short copy with no masks, whose prompt begins as `lead` does.

    It is never longer than the example, because the model may have no more positions.
    """
    start = lead[: min(3, len(example.prompt) - 1)]
    *others, last = example.completions
    return Example.of([*start, *example.prompt[len(start) :][-9:]], *(other[:8] for other in others), last[:10])


@contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    dropouts = torch.nn.ModuleList(
        module for module in model.modules() if isinstance(module, torch.nn.Dropout) and module.training
    )
    dropouts.eval()
    try:
        yield
    finally:
        dropouts.train()


class Probe:
    """Compares a choice of packing and kernels with the model's own code, on two short examples.

    Every method is collective. No weight receives a gradient.
    """

    def __init__(self, engine: Engine, data: Sequence[Example]) -> None:
        self._engine = engine
        self._examples = [_shortened(example, data[0].prompt) for example in (data[0], data[-1])]
        self._packed = PackedPairs(RopeScaling.of(engine.model))
        self._expected: tuple[torch.Tensor, torch.Tensor] | None = None

    def set_up(self, kernels: Sequence[Kernel], *, packed: bool) -> None:
        """Activates exactly these kernels, and the attention for packed or padded rows."""
        self._engine.kernels.use(kernels)
        self._engine.attention.use(attention.NAME if packed else None)

    def _run(
        self, kernels: Sequence[Kernel], *, packed: bool, dims: ParallelDims | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The log-probabilities, and the gradient of the last one at each input position."""
        engine, embedded = self._engine, list[torch.Tensor]()

        def capture(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        self.set_up(kernels, packed=packed)
        hook = engine.model.get_input_embeddings().register_forward_hook(capture)
        computer = replace(self._packed, dims=dims or ParallelDims()) if packed else PlainRows()
        with hook, engine.no_grad_sync(), _without_dropout(engine.model):
            logps = computer.get_logprobs(engine, self._examples).logps
            (gradient,) = torch.autograd.grad(logps[-1], embedded[0])
        return logps.detach(), gradient.float()

    def _own_result(self) -> tuple[torch.Tensor, torch.Tensor]:
        self._expected = self._expected or self._run([], packed=False)
        return self._expected

    def _surviving(self, check: Callable[[], str | None]) -> str | None:
        """What the check finds, or that the model fails in it."""
        try:
            return check()
        except Exception as error:
            if diagnose(error).reason != Reason.CRASHED:
                raise
            who = "the model fails that way" if self._expected else "the model's own code fails in the probe"
            problem = f"{who} ({type(error).__name__}: {str(error)[:200]})"
            if rank := dist.get_rank():
                # If only this rank failed, the others now wait inside their pass, and no vote will report it.
                _log.error("Rank %d, in the start-up probe: %s", rank, problem)
            return problem

    def _look_ahead(self) -> str | None:
        last, (_, gradient) = self._examples[-1], self._own_result()
        ahead = gradient[-1, len(last.prompt) + len(last.completions[-1]) - 1 :]
        return _SEES_AHEAD if ahead.norm() > _FROM_AHEAD * gradient.norm() else None

    def check_causal(self) -> None:
        """Refuses a model in which a token's probability depends on the token itself, whatever its config says."""
        if self._engine.device.on_any_rank(self._surviving(self._look_ahead) == _SEES_AHEAD)[0]:
            kind = type(self._engine.model).__name__
            raise JobError(Reason.BAD_MODEL, f"This {kind} is not causal: {_SEES_AHEAD}. {USE_A_DECODER}")

    def _head_difference(self, kernels: Sequence[Kernel]) -> str | None:
        """Compares the fused head, which knows only some families' scales and caps of logits, with the model's own."""
        engine, results = self._engine, []

        def magnify(_module: Any, _inputs: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state * _MAGNIFIED

        plain, _ = self._own_result()
        hook = engine.model.get_decoder().register_forward_hook(magnify)
        with hook, torch.no_grad(), _without_dropout(engine.model):
            for computer in (PlainRows(), self._packed):
                self.set_up(kernels, packed=computer is self._packed)
                with engine.no_grad_sync():
                    results.append(computer.get_logprobs(engine, self._examples).logps)
        theirs, ours = results
        # Magnified, a likely token's log-probability is zero, and its rounding error is not.
        size = max(theirs.norm(), _MAGNIFIED * plain.norm())
        is_close = (ours - theirs).norm() <= TOLERANCE[engine.device.precision][0] * size
        return None if is_close else "the model changes its logits in a way of its own"

    def head_problem(self, kernels: Sequence[Kernel]) -> str | None:
        """Why packed rows would give other probabilities where the logits are large, or None."""
        return shared(self._engine, self._surviving(lambda: self._head_difference(kernels)))

    def _difference(self, kernels: Sequence[Kernel], *, packed: bool) -> str | None:
        expected, (logps, gradient) = self._own_result(), self._run(kernels, packed=packed)
        own = gradient[-1]
        if packed:
            paths = self._packed.layout(self._examples).paths
            parts = {segment: gradient[0, segment.start : segment.stop] for path in paths for segment in path.own}
            own = torch.cat([parts.pop(segment) for segment in paths[-1].segments])
            if any(unseen.any() for unseen in parts.values()):
                return "one answer would see another"
        both = (logps, expected[0]), (own, expected[1][-1, : len(own)])
        for (ours, theirs), tolerance in zip(both, TOLERANCE[self._engine.device.precision], strict=True):
            if not (ours - theirs).norm() <= tolerance * theirs.norm():
                return "the model's result would change"
        return None

    def problem(self, kernels: Sequence[Kernel], *, packed: bool) -> str | None:
        """Why the model cannot run this way, or None if it can on every rank."""
        return shared(self._engine, self._surviving(lambda: self._difference(kernels, packed=packed)))

    def _sharing_difference(self, kernels: Sequence[Kernel], dims: ParallelDims) -> str | None:
        (expected, whole), (logps, gradient) = (self._run(kernels, packed=True, dims=each) for each in (None, dims))
        own = whole[0, dims.sp_rank :: dims.sp_size]
        errors = (logps - expected).norm() / expected.norm(), (gradient[0, : len(own)] - own).norm() / whole.norm()
        limits = TOLERANCE[self._engine.device.precision]
        is_close = all(error <= limit for error, limit in zip(errors, limits, strict=True))
        return None if is_close else "its result would change"

    def sharing_problem(self, kernels: Sequence[Kernel], dims: ParallelDims) -> str | None:
        """Why a packed row that these ranks share does not give what it gives on one rank, or None."""
        return shared(self._engine, self._surviving(lambda: self._sharing_difference(kernels, dims)))


def shared(engine: Engine, problem: str | None) -> str | None:
    """This rank's problem or, if only another rank has one, a note of that. It is collective."""
    if engine.device.on_any_rank(problem is not None)[0]:
        return problem or "another rank saw a difference"
    return None
