"""Measures how much of what the model learned is still there once the export has been rounded."""

import itertools

import torch

from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.schedule import Schedule
from dpojob_trainer.device import DTYPES
from dpojob_trainer.loss import gap
from dpojob_trainer.model.policy import Policy
from dpojob_trainer.passes import Passes
from dpojob_trainer.sharded.export import Exporter
from dpojob_trainer.sharded.merge import become_export

_PAIRS = 32
_ENOUGH = 0.75


def rounds(policy: Policy, exporter: Exporter) -> bool:
    """Whether the exported model is a rounded form of the one that was evaluated."""
    narrow = bool(exporter.model_dtypes()) and exporter.dtype != torch.float32
    return narrow and (policy.adapter is not None or exporter.dtype != policy.dtype)


class RoundingCheck:
    """Make it before training: margins are taken against the starting model, on the run's first pairs."""

    def __init__(self, passes: Passes, data: Dataset, schedule: Schedule) -> None:
        rows = itertools.chain(*schedule.once(range(1, min(schedule.steps, -(-_PAIRS // schedule.batch_size)) + 1)))
        self._passes, self._pairs = passes, [data.train[row] for row in itertools.islice(rows, _PAIRS)]
        self._start = self._preference()

    def _preference(self) -> float:
        return float(gap(self._passes.score(self._pairs, [list(range(len(self._pairs)))])).mean())

    def warning(self, policy: Policy, exporter: Exporter, beta: float) -> str | None:
        """This spends the model, so it comes last."""
        learned = beta * (self._preference() - self._start)
        self._passes.engine.release()
        become_export(policy.base, policy.weights, exporter.model_dtypes())
        kept = beta * (self._preference() - self._start)
        if learned <= 0 or kept >= _ENOUGH * learned:
            return None
        # A bf16 model cannot hold the finer values of an fp16 export, so there the measure errs on the low side.
        coarser = (policy.dtype, exporter.dtype) == (torch.bfloat16, torch.float16)
        name = next(name for name, it in DTYPES.items() if it == exporter.dtype)
        remedy = "Load adapter/ on the base model without merging, or set" if policy.adapter else "Set"
        return (
            f"Rounding model/ to {name} loses {'up to ' * coarser}{min(1, 1 - kept / learned):.0%} of the learned "
            f"reward margin ({learned:.3g} before, {kept:.3g} after, on {len(self._pairs)} pairs). "
            f"{remedy} output.dtype: fp32."
        )
