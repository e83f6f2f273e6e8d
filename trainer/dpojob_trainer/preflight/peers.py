"""The ranks of a check, and the store through which they meet."""

import json
import os
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from dpojob_trainer.launcher.rendezvous import private_listener


class Peers:
    """This rank's connection to the others.

    `note_step` is called before and after each wait, so that the reports show who waits for whom.
    """

    def __init__(self, master_host: str, seconds: int, note_step: Callable[[], None]) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.per_pod = int(os.environ["LOCAL_WORLD_SIZE"])
        self._note_step, self._meetings = note_step, 0
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        listener = private_listener(master_host, address[1]) if self.rank == 0 else None
        self.store = dist.TCPStore(
            *address,
            is_master=self.rank == 0,
            timeout=timedelta(seconds=seconds),
            wait_for_workers=False,
            master_listen_fd=listener,
        )

    def share(self, value: float = 0) -> list[float]:
        """Waits for every rank, and returns their values in no particular order."""
        self._meetings += 1
        key = f"meeting/{self._meetings}"
        self.store.append(key, f"{json.dumps(value)} ")  # type: ignore[attr-defined]
        if self.store.add(f"{key}/count", 1) == self.size:
            self.store.set(f"{key}/full", "")
        self._note_step()
        self.store.wait([f"{key}/full"])
        values = [json.loads(text) for text in self.store.get(key).split()]
        self._note_step()
        return values

    def leave(self) -> None:
        """Ends this rank's use of the store. Rank 0 holds it, and so waits for the others."""
        if self.store.add("left", 1) == self.size:
            self.store.set("all-left", "")
        if self.rank == 0:
            self.store.wait(["all-left"])


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
