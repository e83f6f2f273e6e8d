"""Copies the latest progress somewhere, on a thread of its own, so that a slow or absent reader delays nothing."""

import threading
from collections.abc import Callable

from dpojob_api.status.status import TrainingStatus
from dpojob_trainer.runtime.warning_log import warn

INTERVAL_SECONDS = 5.0


class Publisher:
    """Writes each new status to one target, at most once in `interval` seconds, and retries when that fails."""

    def __init__(
        self,
        target: str,
        read: Callable[[], TrainingStatus | None],
        write: Callable[[TrainingStatus], None],
        interval: float = INTERVAL_SECONDS,
    ) -> None:
        self._target, self._read, self._write, self._interval = target, read, write, interval
        self._finishing, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        written, failing = None, False
        while not self._stopped.is_set():
            finishing, latest = self._finishing.is_set(), self._read()
            if latest is None or latest == written:
                if finishing:
                    return
                self._stopped.wait(0.1)
                continue
            try:
                self._write(latest)
            except Exception as error:
                if not failing:
                    warn(f"cannot update {self._target} ({error}). Training goes on.")
                failing = True
            else:
                if failing:
                    print(f"Updating {self._target} again.", flush=True)
                written, failing = latest, False
                if finishing:
                    return
            self._stopped.wait(self._interval)

    def finish(self, patience: float) -> None:
        """Waits up to `patience` seconds for the last progress to be written."""
        self._finishing.set()
        self._thread.join(patience)

    def stop(self) -> None:
        """Stops publishing, and returns once nothing more will be written."""
        self._stopped.set()
        self._thread.join()
