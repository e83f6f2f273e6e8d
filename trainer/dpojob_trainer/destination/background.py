"""Writes that training need not wait for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_trainer.runtime import heartbeat

# The share of timeouts.stallSeconds for which training waits all the same.
_WAIT = 1 / 30
POLL_SECONDS = 0.5


class BackgroundWriter:
    """Makes one write at a time, and leaves one that an outage holds up to a thread.

    While one rank writes, the others wait in a collective, whose time limit is shorter than an outage may be.
    """

    def __init__(self, job: JobConfig) -> None:
        self._seconds = job.spec.timeouts.stall_seconds * _WAIT
        self._pending: Future[None] | None = None

    def finish(self) -> None:
        """Waits for the last write, and raises its error."""
        pending, self._pending = self._pending, None
        if pending:
            # The write's own retries set the limit, and do not count as this thread's progress.
            while not wait([pending], POLL_SECONDS).done:
                heartbeat.tick("the object store")
            pending.result()

    def write(self, write: Callable[[], None]) -> None:
        """Skips this write if the last one is still under way. Raises the error of either."""
        if (last := self._pending) and not last.done():
            return
        self.finish()
        self._pending = pending = Future[None]()

        def run() -> None:
            try:
                write()
                pending.set_result(None)
            except Exception as error:
                pending.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        if wait([pending], self._seconds).done:
            self.finish()
