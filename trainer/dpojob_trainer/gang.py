"""How ranks wait for each other and share errors.

Both go through torchrun's store and never through a collective: a collective's timeout knows nothing of another
rank's progress, and its error says only that a connection closed.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from dpojob_api.failures import Failure, JobError, Reason
from dpojob_trainer.diagnosis import diagnose
from dpojob_trainer.workdir import Workdir

_WATCH_SECONDS = 0.25
_FAREWELL_SECONDS = 3.0


class Gang:
    def __init__(self, workdir: Workdir, startup_seconds: int) -> None:
        self.rank = int(os.environ["RANK"])
        self.size = int(os.environ["WORLD_SIZE"])
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.node = int(os.environ["GROUP_RANK"])
        self._workdir = workdir
        self._startup_seconds = startup_seconds
        self._meetings = 0
        self._leaving = threading.Lock()
        self.store = self._connect()
        # A connection serves one call at a time, and failures must get through while the other one waits.
        self._alarm = self._connect()
        threading.Thread(target=self._watch, daemon=True).start()

    def _connect(self) -> dist.Store:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=self._startup_seconds))
        return dist.PrefixStore("dpojob", store)

    def join(self) -> None:
        if not self._meet(self._startup_seconds):
            raise JobError(Reason.STARTUP_TIMEOUT, "Not every rank joined in time. Raise timeouts.startupSeconds.")

    def wait_for_all(self) -> None:
        """A barrier with no time limit, for after work such as a download or a save."""
        self._meet(float("inf"))

    def share(self, name: str, produce: Callable[[], str], *, leader: bool) -> str:
        """Runs `produce` on the leader, for as long as it takes, and gives its result to all who ask for `name`."""
        if leader:
            self.store.set(name, produce())
        self.wait_for_all()
        return self.store.get(name).decode()

    def _meet(self, seconds: float) -> bool:
        self._meetings += 1
        return self._count(self.store, f"meeting/{self._meetings}", seconds)

    def _count(self, store: dist.Store, key: str, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        store.add(key, 1)
        while store.add(key, 0) < self.size:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def _watch(self) -> None:
        try:
            while not self._alarm.check(["failure"]):
                time.sleep(_WATCH_SECONDS)
            self._leave(Failure.model_validate_json(self._alarm.get("failure")))
        except dist.DistError as error:
            self._leave(diagnose(error))

    def fail(self, failure: Failure, details: str | None) -> NoReturn:
        """Ends every rank with the first failure. Only the rank that it came from prints its details."""
        mine = failure.model_copy(update={"rank": self.rank, "pod": os.environ.get("DPOJOB_POD_NAME")}).brief()
        if mine.is_echo:
            time.sleep(_FAREWELL_SECONDS)  # The watcher leaves first if the cause turns up.
            self._leave(mine)
        first = mine
        with contextlib.suppress(dist.DistError):
            first = Failure.model_validate_json(self._alarm.compare_set("failure", "", mine.model_dump_json()))
        if details and first == mine:
            print(details, end="", flush=True)
        self._leave(first)

    def _leave(self, failure: Failure) -> NoReturn:
        self._leaving.acquire()
        try:
            self._workdir.write_failure(failure)
            # The first exit takes down its whole pod, and pod 0 holds the store: let everyone read the cause first.
            if not failure.is_echo:
                self._count(self._alarm, "failure/heard", _FAREWELL_SECONDS)
        finally:
            # The main thread may be inside a collective that will never return.
            os._exit(1)
