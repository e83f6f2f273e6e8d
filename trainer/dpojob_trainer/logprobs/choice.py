"""Chooses packing and each fast kernel where they give the model's own result, and the model's code elsewhere."""

from collections.abc import Container, Sequence

from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.data.example import Example
from dpojob_trainer.distributed.parallel_dims import ParallelDims
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.kernels import Kernel
from dpojob_trainer.kernels.compare import TRLS_HEAD, compare
from dpojob_trainer.kernels.switch import FOR_PACKED_PAIRS
from dpojob_trainer.logprobs.base import LogprobsComputer
from dpojob_trainer.logprobs.obstacles import WITHOUT_SHARING, known_obstacle
from dpojob_trainer.logprobs.packed import PackedPairs
from dpojob_trainer.logprobs.padded import PlainRows
from dpojob_trainer.logprobs.probe import Probe, shared
from dpojob_trainer.logprobs.rope import RopeScaling
from dpojob_trainer.zero.units import has_experts


def _usable(kernels: Sequence[Kernel], *, packed: bool) -> list[Kernel]:
    return [kernel for kernel in kernels if packed or kernel not in FOR_PACKED_PAIRS]


def _device_problem(engine: Engine, name: str) -> str | None:
    """What is wrong with a kernel on the hardware of any rank, whatever the model."""
    return shared(engine, compare(name, engine.device.where, engine.device.dtype).problem)


def _head_obstacle(engine: Engine, left_out: Container[Kernel]) -> str | None:
    """What is wrong with TRL's head, if packed rows need it: they do if ours is left out, or if the head trains."""
    needs_trls = Kernel.LM_HEAD in left_out or engine.model.get_output_embeddings().weight.requires_grad
    problem = _device_problem(engine, TRLS_HEAD) if needs_trls else None
    return problem and f"they need {TRLS_HEAD}, and {problem}"


def choose_computer(
    engine: Engine, data: Sequence[Example], dims: ParallelDims, *, packing: bool, recomputes: bool = False
) -> tuple[LogprobsComputer, str]:
    """Chooses packed or padded rows, and sets the engine's kernels. All ranks come to the same choice.

    Returns the computer, and a line for the log. With `recomputes`, it may leave the engine recomputing activations.
    """
    if recomputes and has_experts(engine.model):
        # However short the pass, each layer would keep a whole copy of its experts for backward, on every rank.
        engine.recompute_activations()
    obstacle = known_obstacle(engine.model) if packing else "training.packing is false"
    kernels = _usable(engine.kernels.suitable, packed=obstacle is None)
    left_out = {kernel: problem for kernel in kernels if (problem := _device_problem(engine, kernel))}
    obstacle = obstacle or _head_obstacle(engine, left_out)
    probe, packed = Probe(engine, data), obstacle is None
    probe.check_causal()
    kernels = _usable([kernel for kernel in kernels if kernel not in left_out], packed=packed)

    if (packed or kernels) and probe.problem(kernels, packed=packed):
        # Something differs. To find out what, start from the model's own code and add one thing at a time.
        obstacle = obstacle or probe.problem([], packed=True)
        packed = obstacle is None
        candidates, kernels = _usable(kernels, packed=packed), []
        for kernel in candidates:
            if problem := probe.problem([*kernels, kernel], packed=packed):
                left_out[kernel] = problem
            else:
                kernels.append(kernel)
    if packed and (obstacle := probe.head_problem(kernels)):
        kernels, packed = _usable(kernels, packed=False), False
    if dims.sp_size > 1 and (why := obstacle or probe.sharing_problem(kernels, dims)):
        message = f"This {type(engine.model).__name__} cannot share a row between ranks, because {why}."
        raise JobError(Reason.BAD_SPEC, f"{message} {WITHOUT_SHARING}")
    probe.set_up(kernels, packed=packed)

    notes = "".join(f"; no fast kernel for {kernel}, because {why}" for kernel, why in left_out.items())
    if packed:
        computer = PackedPairs(RopeScaling.of(engine.model), dims)
        sharing = f", each row shared by {dims.sp_size} ranks" * (dims.sp_size > 1)
        return computer, f"packed pairs{sharing}, checked against plain rows through the model's own code{notes}"
    if packing:
        return PlainRows(), f"plain rows in place of packed pairs, because {obstacle}{notes}"
    return PlainRows(), f"plain rows, as {obstacle}{notes}"
