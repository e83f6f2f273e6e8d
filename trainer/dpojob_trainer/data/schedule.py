"""Which pairs make up each step. It follows from the seed and the step's number, never from the ranks."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dpojob_api.spec.spec import Training
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.destination.identity import Origin


def stable_hash(*key: object) -> bytes:
    """A pseudo-random 16-byte hash of the key, which no library's version can change."""
    return hashlib.blake2b(repr(key).encode(), digest_size=16).digest()


def as_sortable(sort_keys: bytearray) -> NDArray[np.bytes_]:
    """Views concatenated hashes as an array that sorts as their bytes do."""
    return np.frombuffer(sort_keys, "S16")


def in_chunks(rows: Sequence[int], size: int) -> list[list[int]]:
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


class Schedule:
    """The run's steps: how many there are, the rows of each, and which ones evaluate."""

    def __init__(self, pairs: int, training: Training, epochs: int | None, origin: Origin | None = None) -> None:
        self._pairs, self._training, self._seed = pairs, training, training.seed
        self.batch_size = training.global_batch_size
        self.first = origin.step if origin else 0
        """The step that the run starts from."""
        self._epochs_start = origin.epochs_start if origin else 0
        self._steps_per_epoch = math.ceil(pairs / self.batch_size)
        self.steps = training.max_steps or self._epochs_start + self._steps_per_epoch * (epochs or 1)
        self._eval_every = training.eval_every_steps
        self._epoch = -1
        self._order = np.empty(0, np.intp)

    def check(self) -> None:
        """Refuses a run that would have no step at its full learning rate."""
        more = f"training.{'maxSteps' if self._training.max_steps else 'epochs'}"
        if self.steps <= self.first:
            message = f"training.resumeFrom is at step {self.first}, and the job ends at step {self.steps}."
            raise JobError(Reason.BAD_SPEC, f"{message} Raise {more}, which counts the steps that are already done.")
        if (warmup := self._training.warmup_steps) >= self.steps:
            message = f"training.warmupSteps is {warmup}, and the run ends at step {self.steps}, within its warm-up."
            raise JobError(Reason.BAD_SPEC, f"{message} Lower it to {self.steps - 1} or less, or raise {more}.")

    def rows(self, step: int) -> list[int]:
        """The pairs of a step, counted from 1. An epoch's last step takes what is left."""
        epoch, index = divmod(step - 1 - self._epochs_start, self._steps_per_epoch)
        if epoch != self._epoch:
            sort_keys = bytearray()
            for row in range(self._pairs):
                sort_keys += stable_hash(self._seed, epoch, row)
            self._epoch, self._order = epoch, as_sortable(sort_keys).argsort(kind="stable")
        rows: list[int] = self._order[index * self.batch_size : (index + 1) * self.batch_size].tolist()
        return rows

    def once(self, steps: range) -> list[list[int]]:
        """The rows of each of these steps, less those that an earlier one of them has. Empty steps are left out."""
        seen, left = bytearray(self._pairs), self._pairs
        batches = []
        for step in steps:
            if not left:
                break
            if new := [row for row in self.rows(step) if not seen[row]]:
                batches.append(new)
                left -= len(new)
                for row in new:
                    seen[row] = True
        return batches

    def evaluates(self, step: int) -> bool:
        """Whether an evaluation follows this step."""
        return step in (self.first, self.steps) or bool(self._eval_every and step % self._eval_every == 0)
