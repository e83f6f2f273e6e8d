"""The weights that the model has outside a training pass: the policy's or the reference's, whole or sharded."""

import resource
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import psutil
import torch

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.reference.snapshot import Snapshot
from dpojob_trainer.runtime.diagnosis import diagnose
from dpojob_trainer.zero.gathered import gathered
from dpojob_trainer.zero.resident import SHARE_OF_FREE_MEMORY
from dpojob_trainer.zero.slices import whole_bytes

# The share of free memory that gathered weights may take. The rest is for the cache and the activations.
_SHARE_FOR_WEIGHTS = 0.6
_WHILE_GATHERED = "While the weights were gathered for generation:"


def ran_out_while_gathered(job: JobConfig) -> bool:
    """Whether an earlier attempt may have run out of memory with the weights gathered.

    A rank that the kernel killed has not said where it was, so that counts too.
    """
    return any(
        shortage.tokens is None or shortage.message.startswith(_WHILE_GATHERED) for shortage in job.history.shortages
    )


class GenerationWeights:
    """Gathers ZeRO-3's weights for generation where they fit, and swaps the reference's in and out."""

    def __init__(self, job: JobConfig, engine: Engine, trainable: dict[str, torch.Tensor]) -> None:
        self._job, self.engine, self.trainable = job, engine, dict.fromkeys(trainable.values())
        self.in_step = job.spec.zero.stage == 3
        """Whether the weights stay sharded, so that every pass is collective."""
        self._gathers = False

    def anywhere(self, flag: bool) -> bool:
        """Whether the flag holds on any rank. Collective."""
        return self.engine.device.on_any_rank(flag)[0]

    def _obstacle(self, asked: bool | None) -> str | None:
        if asked is not None:
            return None if asked else "online.gatherWeights is false"
        if self.engine.stays_gathered:
            return None
        if ran_out_while_gathered(self._job):
            return "an earlier attempt ran out of memory"
        size = whole_bytes(self.engine.model.parameters())
        free = self.engine.device.free_bytes(self._job.resolved.processes_per_replica)
        too_large = self.anywhere(size > _SHARE_FOR_WEIGHTS * free)
        return f"all {size / 2**30:,.1f} GiB of them do not fit on a rank" if too_large else None

    def choose(self, asked: bool | None) -> str:
        """Decides whether to gather, and returns a line for the log. Call it once training has taken its memory."""
        if not self.in_step:
            return f"Generating with the whole weights of ZeRO-{self._job.spec.zero.stage}"
        if obstacle := self._obstacle(asked):
            return f"Generating with sharded weights, because {obstacle}"
        self._gathers, self.in_step = True, False
        return "Generating with gathered weights"

    def room_for_copies(self) -> float:
        """The bytes that copies of weights may take for good in host memory, once the training pass has been rehearsed.

        It is 0 once an attempt has run out of memory.
        """
        # Each step takes again what the rehearsed pass has given back. A higher peak in loading errs on the safe side.
        rise = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - psutil.Process().memory_info().rss
        free: int = self.engine.device.free_bytes(self._job.resolved.processes_per_replica) - max(0, rise)
        return 0 if self._job.history.shortages else SHARE_OF_FREE_MEMORY * free

    def _gather(self, *, trainable: bool) -> AbstractContextManager[None]:
        parameters = (param for param in self.engine.model.parameters() if (param in self.trainable) == trainable)
        return self.engine.gathered(parameters) if self._gathers else nullcontext()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Makes the frozen weights ready. Enter it around `policy` and `reference`, which share them."""
        try:
            with nullcontext() if self.in_step else self.engine.no_hooks(), self._gather(trainable=False):
                yield
        except Exception as error:
            if self._gathers and (failure := diagnose(error)).reason == Reason.OUT_OF_MEMORY:
                raise JobError(Reason.OUT_OF_MEMORY, f"{_WHILE_GATHERED} {failure.message}") from error
            raise

    def policy(self) -> AbstractContextManager[None]:
        """Makes the policy's trainable weights ready."""
        return self._gather(trainable=True)

    def reference(self, snapshot: Snapshot) -> AbstractContextManager[None]:
        """Puts the reference's values in the place of the trainable weights."""
        return gathered(snapshot.slices()) if self._gathers else snapshot.in_the_model()
