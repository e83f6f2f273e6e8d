"""Checks, on the job's own pairs, that the model has learned and that its export is the model that was evaluated."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from dpojob_api.spec.spec import Spec
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.data.example import Example
from dpojob_trainer.destination.fingerprint import digest
from dpojob_trainer.distributed.device import DTYPES
from dpojob_trainer.export.exporter import Exporter
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.model.policy import Policy
from dpojob_trainer.reporting.progress import Progress

_PAIRS = 32
# An export may be off by this share of what was learned, and by this many times the model's own rounding noise.
_SHARE, _NOISES = 0.15, 3
# In nats. Sums in another order move a margin by less than this.
_FLOOR = 1e-3
# Noise moves an export away from the starting model too. So one that is this much nearer to the starting model than to
# the trained one has lost the update, however small that was. On fewer pairs, chance could put it there.
_NEARER, _ENOUGH_PAIRS = 0.25, 8


def pairs_to_check(spec: Spec) -> int:
    """Under QLoRA every pass of the export merges the whole model anew, so it takes only as many as it must."""
    return _ENOUGH_PAIRS if spec.model.quantization else _PAIRS


def _rms(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt())


class ExportCheck:
    """Compares the starting model, the trained model and the export.

    Make it while the model has its starting weights. Every method is collective.
    """

    def __init__(self, policy: Policy, exporter: Exporter, runner: ModelRunner, pairs: Sequence[Example]) -> None:
        self._policy, self._exporter, self._runner, self._pairs = policy, exporter, runner, pairs
        self._first_digest = self.digest_of_weights()
        # Only a merge or a conversion needs comparing, and the model cannot hold an export finer than itself.
        is_converted = policy.adapter is not None or exporter.dtype != policy.dtype
        is_finer = exporter.dtype.itemsize > policy.dtype.itemsize
        self._first_logps = self._logps() if is_converted and not is_finer else None

    def digest_of_weights(self) -> str:
        """A digest of the weights that train. It sums their bit patterns, so it is the same on any number of ranks."""
        sums = []
        for parameter in self._policy.trainable.values():
            part = self._policy.weights.read(parameter).to("cpu", self._exporter.read_as(parameter))
            sums.append(int(part.view(torch.int16).numpy().sum(dtype="int64")))
        total = torch.tensor(sums, device=self._runner.engine.device.where)
        dist.all_reduce(total)
        return digest(total.tolist())

    def _logps(self) -> torch.Tensor:
        return self._runner.get_logprobs(self._pairs, [list(range(len(self._pairs)))])

    def _gain(self, changes: torch.Tensor) -> torch.Tensor:
        """What each example gains by these changes of its log-probabilities: a pair's margin, or an answer's own."""
        signs = changes.new_tensor([1 if example.is_desirable else -1 for example in self._pairs])
        return signs * changes[:, 0] - changes[:, 1:].sum(1)

    def _noise(self, logps: torch.Tensor) -> float:
        """How far the pairs' margins move when the embeddings move by one rounding step, and nothing else does."""
        step = max(torch.finfo(dtype).eps for dtype in (self._policy.dtype, self._exporter.dtype))

        def nudge(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
            signs = 1 - 2 * (torch.arange(output.shape[-1], device=output.device) % 2)
            return (output * (1 + step * signs)).to(output.dtype)

        with self._policy.base.get_input_embeddings().register_forward_hook(nudge):
            return _rms(self._gain(self._logps() - logps)) + step

    def before_export(self, resumed_from: str | None) -> None:
        """Refuses a model that has not changed, or whose log-probabilities are not finite.

        `resumed_from` is the digest of the weights in `training.resumeFrom`.
        """
        if self.digest_of_weights() in (self._first_digest, resumed_from):
            raise JobError(
                Reason.NOTHING_LEARNED,
                "Training changed no weight, so the export would be the model that the run began with. "
                "Raise training.learningRate or train for more steps, in a new output.destination.",
            )
        self._last_logps = self._logps()
        if not self._last_logps.isfinite().all():
            message = "After the last step, the model's log-probabilities are not finite. Lower training.learningRate."
            raise JobError(Reason.NON_FINITE_LOSS, message)
        self._runner.engine.release()

    def before_publishing(self, progress: Progress, beta: float) -> None:
        """Refuses an export that has lost what was learned.

        The model takes the exported values, and cannot train afterwards.
        """
        if (first := self._first_logps) is None:
            return
        noise = self._noise(last := self._last_logps)
        self._runner.engine.release()
        self._exporter.put_in_the_model()
        exported = self._logps()

        learned, kept = self._gain(last - first), self._gain(exported - first)
        name = next(name for name, dtype in DTYPES.items() if dtype == self._exporter.dtype)
        noun, what, beta = ("pair", "reward margin", beta) if first.shape[1] > 1 else ("row", "gain in nats", 1)
        figures = (
            f"on {len(learned)} of the job's {noun}s, its {what} over the starting model is "
            f"{beta * kept.mean():+.3g}, and the trained model's is {beta * learned.mean():+.3g}"
        )
        error, nearer = _rms(kept - learned), _NEARER if len(learned) >= _ENOUGH_PAIRS else 0
        is_lost = name != "fp32" and error > 0 and _rms(kept) <= nearer * error
        if is_lost or not error <= _SHARE * _rms(learned) + _NOISES * noise + _FLOOR:
            merges = self._policy.adapter and self._exporter.writes_model
            remedies = ["output.mergeAdapter: false"] * bool(merges) + ["output.dtype: fp32"] * (name != "fp32")
            raise JobError(
                Reason.BAD_EXPORT,
                f"The export in {name} is not the model that was trained: {figures}. A {noun}'s differs by "
                f"{beta * error:.3g}. Set {' or '.join(remedies) or 'another output.dtype'}, and run "
                "the job again. It trains no step again.",
            )
        progress.say(f"Checked the export: {figures}")
