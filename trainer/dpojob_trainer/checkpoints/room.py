"""Whether host memory has room for a copy of the state, while training goes on beside it."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from dpojob_api.status.status import Activity
from dpojob_trainer.checkpoints import parts
from dpojob_trainer.distributed.coordinator import Coordinator
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.runtime.host_memory import free_memory

_SAMPLE_SECONDS = 0.1
# A later step may take more than any so far, and other programs grow too.
_GROWTH, _USABLE = 1.5, 0.8


class Demand(NamedTuple):
    """The bytes that one rank would take, and those that are free under each of its limits."""

    needed: int
    free: dict[str, int]


class Shortage(NamedTuple):
    """The free bytes that the ranks under one limit would need, and those that they have."""

    needed: int
    free: int


def find_shortage(demands: Sequence[Demand]) -> Shortage | None:
    """The worst shortage under any limit, given every rank's demand."""
    totals: dict[str, Shortage] = {}
    for demand in demands:
        for limit, free in demand.free.items():
            others = totals.get(limit, Shortage(0, free))
            totals[limit] = Shortage(others.needed + round(demand.needed / _USABLE), min(others.free, free))
    worst = max(totals.values(), key=lambda total: total.needed - total.free)
    return worst if worst.needed > worst.free else None


def _may_hold_a_copy() -> bool:
    now = heartbeat.current()
    return bool(now.background) or now.activity in (Activity.CHECKPOINTING, Activity.LOADING)


class Room:
    """Decides whether a copy fits.

    Between two steps, more is free than during one. So a thread samples this process's memory until `close`. The
    kernel's own peak would not do: it includes the loading of the model, and the earlier copies. Make it before the
    rehearsal, which runs the largest pass.
    """

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._process = coordinator, psutil.Process()
        self._peak, self._closed = 0, threading.Event()
        threading.Thread(target=self._sample, daemon=True, name="memory").start()

    def _sample(self) -> None:
        while not self._closed.wait(_SAMPLE_SECONDS):
            before, resident, after = _may_hold_a_copy(), self._process.memory_info().rss, _may_hold_a_copy()
            if not (before or after):
                self._peak = max(self._peak, resident)

    def shortage(self, copy_bytes: int) -> Shortage | None:
        """What keeps each rank from holding a copy of that size, if anything does. Collective."""
        rise = max(0, self._peak - self._process.memory_info().rss)
        # The kernel holds a file's pages until they are on the disk.
        needed = copy_bytes + min(copy_bytes, parts.PART_BYTES) + round(_GROWTH * rise)
        return find_shortage(self._coordinator.all_gather(Demand(needed, free_memory())))

    def close(self) -> None:
        self._closed.set()
