"""The thread that writes to the destination while training goes on."""

import contextlib
import functools
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

import torch.distributed as dist

from dpojob_api.status.failures import JobError
from dpojob_trainer.distributed.coordinator import Coordinator
from dpojob_trainer.distributed.meetings import Meetings
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.runtime.diagnosis import diagnose

Work = Callable[[Meetings], object]
"""It meets the other ranks through its argument. It must run no collective, which would get in training's way."""

_POLL_SECONDS = 0.1
# The share of timeouts.stallSeconds for which a failure in training waits. The other ranks are in a collective by
# then, and NCCL would abort them at its time limit.
_WAIT_AFTER_A_FAILURE = 1 / 2
_PREFIX, _CLOSED = "background", "closed"
_AT_WORK = "a file operation"


class _BackgroundMeetings(Meetings):
    """Shows the watchdog which ranks only wait for the others."""

    def barrier(self) -> None:
        heartbeat.tick(None)
        super().barrier()
        heartbeat.tick(_AT_WORK)


class Background:
    """Runs pieces of work one after another. Every rank submits the same ones, and each ends on all ranks together.

    An error in one ends the attempt at once, whatever training is doing.
    """

    def __init__(self, coordinator: Coordinator, stall_seconds: float) -> None:
        self._coordinator, self._stall_seconds = coordinator, stall_seconds
        self._queue = deque[tuple[str, Work]]()
        self._lock, self._idle = threading.Lock(), threading.Event()
        self._idle.set()
        coordinator.before_leaving = self._finish_if_possible

    @functools.cached_property
    def _ranks(self) -> Meetings:
        return _BackgroundMeetings(dist.PrefixStore(_PREFIX, self._coordinator.connect()))

    def submit(self, what: str, work: Work) -> None:
        """`what` is for the message about a stall, as in "It was saving step 4"."""
        with self._lock:
            self._queue.append((what, work))
            if self._idle.is_set():
                self._idle.clear()
                heartbeat.note(background=what)
                threading.Thread(target=self._run, args=(self._ranks,), daemon=True, name="background").start()

    def _next(self) -> Work | None:
        with self._lock:
            if not self._queue:
                heartbeat.note(background=None, background_task=None)
                self._idle.set()
                return None
            what, work = self._queue.popleft()
            heartbeat.note(background=what)
            heartbeat.tick(_AT_WORK)
            return work

    def _run(self, ranks: Meetings) -> None:
        heartbeat.IN_BACKGROUND.set(True)
        try:
            while work := self._next():
                work(ranks)
                ranks.barrier()
        except Exception as error:
            with contextlib.suppress(dist.DistError):
                ranks.store.set(_CLOSED, "")
            self._coordinator.fail(diagnose(error), None if isinstance(error, JobError) else traceback.format_exc())

    def wait(self) -> None:
        """Waits for all that was submitted. Meanwhile its progress counts as training's."""
        seen = None
        while not self._idle.wait(_POLL_SECONDS):
            if (ticks := heartbeat.current().background_ticks) != seen:
                seen = ticks
                heartbeat.tick("a wait for the destination")

    def _finish_if_possible(self, connection: dist.Store) -> None:
        """Lets the work end before a failure ends the process, unless any rank says that it will do no more."""
        deadline = time.monotonic() + _WAIT_AFTER_A_FAILURE * self._stall_seconds
        store = dist.PrefixStore(_PREFIX, connection)
        while not (store.check([_CLOSED]) or self._idle.wait(_POLL_SECONDS) or time.monotonic() > deadline):
            # The failure is known, and must not be taken for a stall.
            heartbeat.tick("a wait for the destination")
        store.set(_CLOSED, "")
