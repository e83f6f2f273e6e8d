"""Chooses packed pairs and each fast kernel where they give the model's own result, and the plain way elsewhere."""

from collections.abc import Sequence
from typing import Any

import torch

from dpojob_trainer.data.pair import Pair
from dpojob_trainer.engine import Engine
from dpojob_trainer.kernels import Kernel
from dpojob_trainer.kernels.compare import compare
from dpojob_trainer.kernels.switch import FOR_PACKED_PAIRS
from dpojob_trainer.scoring.packed import PackedPairs
from dpojob_trainer.scoring.plain import PlainRows
from dpojob_trainer.scoring.probe import Probe, shared
from dpojob_trainer.scoring.scorer import Scorer


def known_obstacle(model: Any) -> str | None:
    """What a short probe would miss, or could not run."""
    config = model.config.get_text_config()
    if model.is_remote_code() or not model.is_backend_compatible():
        return "the model's attention cannot be replaced"
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"the model has layers of type {', '.join(sorted(others))}"
    if type(model.get_output_embeddings()) is not torch.nn.Linear:
        return "the output head is not a plain linear layer"
    return None


def _usable(kernels: Sequence[Kernel], *, packed: bool) -> list[Kernel]:
    return [kernel for kernel in kernels if packed or kernel not in FOR_PACKED_PAIRS]


def _device_problems(engine: Engine, kernels: Sequence[Kernel]) -> dict[Kernel, str]:
    """The kernels that are wrong on this hardware, whatever the model."""
    device = engine.device
    found = {kernel: shared(engine, compare(kernel, device.where, device.dtype).problem) for kernel in kernels}
    return {kernel: problem for kernel, problem in found.items() if problem}


def choose_scorer(engine: Engine, data: Sequence[Pair], *, packing: bool) -> tuple[Scorer, str]:
    """Sets the engine's kernels, and returns the scorer with a line for the log. All ranks come to one choice."""
    obstacle = known_obstacle(engine.model) if packing else "training.packing is false"
    probe, packed = Probe(engine, data), obstacle is None
    kernels = _usable(engine.kernels.suitable, packed=packed)
    left_out = _device_problems(engine, kernels)
    kernels = [kernel for kernel in kernels if kernel not in left_out]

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
    probe.set_up(kernels, packed=packed)

    notes = "".join(f"; no fast kernel for {kernel}, because {why}" for kernel, why in left_out.items())
    if packed:
        return PackedPairs(), f"packed pairs, checked against plain rows through the model's own code{notes}"
    if packing:
        return PlainRows(), f"plain rows in place of packed pairs, because {obstacle}{notes}"
    return PlainRows(), f"plain rows, as {obstacle}{notes}"
