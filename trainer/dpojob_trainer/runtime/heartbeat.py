"""A rank's signs of life and of progress. A thread writes them to the workdir, for the stall watchdog."""

import contextlib
import os
import re
import resource
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import psutil

from dpojob_api.schema import Record
from dpojob_api.status.failures import Failure
from dpojob_api.status.status import Activity

BEAT_SECONDS = 0.5
# Libraries download, load and save without telling anyone, so there the kernel's counters stand for progress.
_IN_LIBRARIES = (Activity.LOADING, Activity.REHEARSING, Activity.CHECKPOINTING, Activity.EXPORTING)
_CHUNK_BYTES = 256 * 1024


class Heartbeat(Record):
    """What a rank last said of itself."""

    rank: int = 0
    pid: int = 0
    pod: str | None = None
    node: str | None = None
    gpu: str | None = None
    """Its number, name and UUID."""
    beats: int = 0
    """Rises for as long as the process runs and nothing holds the GIL."""
    ticks: int = 0
    """Rises with each piece of work."""
    collectives: int = 0
    """The collectives and barriers that it has entered. On GPUs, ticks run ahead of the work, and this does not."""
    activity: Activity = Activity.LOADING
    step: int = 0
    task: str | None = None
    tokens: int | None = None
    """As in `Failure`."""
    background: str | None = None
    """What the rank is doing at the destination beside training, such as "saving step 4"."""
    background_ticks: int = 0
    background_task: str | None = None
    """None while that work waits for another rank's."""

    def locating(self, failure: Failure) -> Failure:
        """The failure with this rank's GPU and node added, for one that may be the hardware's."""
        place = " of ".join(filter(None, [self.gpu, self.node and f"node {self.node}"]))
        message = f"{failure.message} Rank {self.rank} ran on {place}." if place else failure.message
        return failure.model_copy(update={"message": message})


_state: dict[str, Any] = Heartbeat().model_dump()
IN_BACKGROUND = ContextVar("in_background", default=False)
"""Work beside training counts its ticks apart, so that neither hides a stall of the other.

A thread that does a part of such work must run in a copy of its caller's context.
"""


def tick(task: str | None = None) -> None:
    """Records that some work is done, and that `task` comes next."""
    prefix = "background_" * IN_BACKGROUND.get()
    _state[f"{prefix}ticks"] += 1
    _state[f"{prefix}task"] = task


def note(**facts: Any) -> None:
    """Sets fields of this process's heartbeat."""
    _state.update(facts)


def current() -> Heartbeat:
    return Heartbeat(**_state)


def _bytes_moved() -> int:
    """The bytes read, written or paged in by every thread but this one. A compiler's processor time counts too."""
    total = 0.0
    for sign, scope, name in (
        (1, resource.RUSAGE_SELF, "self"),
        (-1, getattr(resource, "RUSAGE_THREAD", None), "thread-self"),
    ):
        if scope is not None:
            usage = resource.getrusage(scope)
            total += sign * (usage.ru_minflt + usage.ru_majflt) * resource.getpagesize()
        with contextlib.suppress(OSError):
            total += sign * sum(map(int, re.findall(r"[rw]char: (\d+)", Path(f"/proc/{name}/io").read_text())))
    with contextlib.suppress(psutil.Error):
        total += _CHUNK_BYTES * sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))
    return int(total)


def identify(rank: int) -> None:
    note(rank=rank, pid=os.getpid(), pod=os.environ.get("DPOJOB_POD_NAME"), node=os.environ.get("DPOJOB_NODE_NAME"))


def start(collectives: Callable[[], int], write: Callable[[Heartbeat], None]) -> None:
    """Starts the thread that gives `write` a heartbeat every BEAT_SECONDS."""
    write(current())

    def beat() -> None:
        moved = 0
        while True:
            time.sleep(BEAT_SECONDS)
            if _state["activity"] in _IN_LIBRARIES and abs((now := _bytes_moved()) - moved) >= _CHUNK_BYTES:
                moved = now
                tick(_state["task"])
            note(beats=_state["beats"] + 1, collectives=collectives())
            # With the pod's disk full, the rank's own error says more than a stall would.
            with contextlib.suppress(OSError):
                write(current())

    threading.Thread(target=beat, daemon=True, name="heartbeat").start()
