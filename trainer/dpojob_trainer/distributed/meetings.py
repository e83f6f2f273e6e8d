"""Barriers and small exchanges through torchrun's store."""

import json
import os
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist


class Meetings:
    """One sequence of meetings, for one thread of each rank. Every rank must make the same calls, in the same order."""

    def __init__(self, store: dist.Store) -> None:
        self.rank = int(os.environ["RANK"])
        self.size = int(os.environ["WORLD_SIZE"])
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.node = int(os.environ["GROUP_RANK"])
        self.store = store
        self._meetings = 0

    def barrier(self) -> None:
        """A barrier with no time limit of its own, for after work such as a download or a save."""
        self._meet(float("inf"))

    def run_on_leader(self, produce: Callable[[], Any], *, group: int | None = None) -> Any:
        """Runs `produce` on rank 0 or, given a pod's index, on its first rank. All there get the result, as JSON."""
        key = f"announced/{self._meetings}/{group}"
        if (self.rank if group is None else self.local_rank) == 0:
            self.store.set(key, json.dumps(produce()))
        self.barrier()
        return json.loads(self.store.get(key))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, as JSON, on rank 0. The others get nothing."""
        keys = [f"gathered/{self._meetings}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        self.barrier()
        return [json.loads(stored) for stored in self.store.multi_get(keys)] if self.rank == 0 else []

    def _meet(self, seconds: float) -> bool:
        self._meetings += 1
        return self._count(self.store, f"meeting/{self._meetings}", seconds)

    def _count(self, store: dist.Store, key: str, seconds: float) -> bool:
        """Adds this rank to a counter, and returns whether all the ranks did so in time."""
        deadline, pause = time.monotonic() + seconds, 0.001
        store.add(key, 1)
        while store.add(key, 0) < self.size:
            if time.monotonic() > deadline:
                return False
            time.sleep(pause := min(2 * pause, 0.05))
        return True
