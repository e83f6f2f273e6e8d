"""Which rows make up each step. It follows from the seed and the step's number, never from the ranks."""

import math
from collections.abc import Sequence

import numpy as np

from dpojob_api.spec.spec import Training
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.data.order import Order, Share
from dpojob_trainer.destination.identity import Origin


def in_chunks(rows: Sequence[int], size: int) -> list[list[int]]:
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


class Schedule:
    """The run's steps: how many there are, the rows of each, and which ones evaluate."""

    def __init__(
        self, order: Order | int, training: Training, epochs: int | None, origin: Origin | None = None
    ) -> None:
        """A number in place of the order stands for that many rows of one source, with no trees."""
        self._order = Order([Share(order, order)]) if isinstance(order, int) else order
        self._training, self._seed = training, training.seed
        self.batch_size = training.global_batch_size
        self.first = origin.step if origin else 0
        """The step that the run starts from."""
        self._epochs_start = origin.epochs_start if origin else 0
        self._steps_per_epoch = math.ceil(self._order.per_epoch / self.batch_size)
        self.steps = training.max_steps or self._epochs_start + self._steps_per_epoch * (epochs or 1)
        self._eval_every = training.eval_every_steps
        self._epoch = -1
        self._rows = self._edges = np.empty(0, np.int64)

    def check(self) -> None:
        """Refuses a run that would have no step at its full learning rate."""
        more = f"training.{'maxSteps' if self._training.max_steps else 'epochs'}"
        if self.steps <= self.first:
            message = f"training.resumeFrom is at step {self.first}, and the job ends at step {self.steps}."
            raise JobError(Reason.BAD_SPEC, f"{message} Raise {more}, which counts the steps that are already done.")
        if (warmup := self._training.warmup_steps) >= self.steps:
            message = f"training.warmupSteps is {warmup}, and the run ends at step {self.steps}, within its warm-up."
            raise JobError(Reason.BAD_SPEC, f"{message} Lower it to {self.steps - 1} or less, or raise {more}.")

    def _start(self, index: int) -> int:
        """Where in its epoch a step begins. It takes the whole of a tree that it would cut, if a step can hold that."""
        if (place := index * self.batch_size) >= len(self._rows):
            return len(self._rows)
        start, end = self._edges[int(self._edges.searchsorted(place, "right")) - 1 :][:2]
        return int(start) if end - start <= self.batch_size else place

    def rows(self, step: int) -> list[int]:
        """The rows of a step, counted from 1. An epoch's last step takes what is left."""
        epoch, index = divmod(step - 1 - self._epochs_start, self._steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, (self._rows, self._edges) = epoch, self._order.of_epoch(self._seed, epoch)
        rows: list[int] = self._rows[self._start(index) : self._start(index + 1)].tolist()
        return rows

    def once(self, steps: range) -> list[list[int]]:
        """The rows of each of these steps, less those that an earlier one of them has. Empty steps are left out."""
        seen, left = bytearray(self._order.rows), self._order.rows
        batches = []
        for step in steps:
            if not left:
                break
            if new := [row for row in dict.fromkeys(self.rows(step)) if not seen[row]]:
                batches.append(new)
                left -= len(new)
                for row in new:
                    seen[row] = True
        return batches

    def evaluates(self, step: int) -> bool:
        """Whether an evaluation follows this step."""
        return step in (self.first, self.steps) or bool(self._eval_every and step % self._eval_every == 0)
