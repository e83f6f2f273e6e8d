"""How ranks wait for each other, share errors, and learn that they are to stop.

These go through torchrun's store, and are no collectives: a collective's timeout knows nothing of another rank's
progress, and its error says only that a connection closed.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from dpojob_api.status.failures import Failure, JobError, Reason
from dpojob_trainer.distributed.meetings import Meetings
from dpojob_trainer.distributed.torch_patches import collectives_entered
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.runtime.diagnosis import diagnose
from dpojob_trainer.runtime.workdir import Workdir

_WATCH_SECONDS = 0.25
_FAREWELL_SECONDS = 3.0
_STOPPED = Failure(reason=Reason.PREEMPTED, message="The trainer was told to stop. No finished step was left unsaved.")
_CUT_OFF = Failure(
    reason=Reason.PREEMPTED,
    message="The trainer was told to stop, and a pod ended before the checkpoint did, so the last one stands.",
)


class Coordinator(Meetings):
    """One rank's link to the others. A thread of its own ends the process when any rank fails."""

    def __init__(self, workdir: Workdir, startup_seconds: int) -> None:
        self._startup_seconds = startup_seconds
        super().__init__(self.connect())
        heartbeat.identify(self.rank)
        self.has_unsaved_work = False
        self.before_leaving: Callable[[dist.Store], None] = lambda _: None
        """Runs after a failure that has left every rank alive, and before the supervisor hears of it.

        It is given a connection to the store that is not busy.
        """
        self._workdir = workdir
        self._stopping_pod: str | None = None
        self._leaving = threading.Lock()
        # A connection serves one call at a time, and failures must get through while the other one waits.
        self._alarm = self.connect()
        threading.Thread(target=self._watch, daemon=True, name="coordinator").start()

    def connect(self) -> dist.Store:
        """A new connection to the store."""
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=self._startup_seconds))
        return dist.PrefixStore("dpojob", store)

    def join(self) -> None:
        """Waits for all the ranks to start, and starts the heartbeat. From here on, the watchdog bounds every wait."""
        if not self._meet(self._startup_seconds):
            raise JobError(Reason.STARTUP_TIMEOUT, "Not every rank joined in time. Raise timeouts.startupSeconds.")
        # An error here fails the attempt with its cause. In the heartbeat's thread it would read as a stall.
        heartbeat.note(collectives=self._collectives())
        heartbeat.start(self._collectives, self._workdir.write_heartbeat)

    def _collectives(self) -> int:
        return self._meetings + collectives_entered()

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank.

        The store would keep each value for ever, so only the wait goes through it, and the values go by a collective.
        """
        self.barrier()
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def is_told_to_stop(self) -> bool:
        """Whether this rank's own pod has been told to stop."""
        return self._workdir.is_asked_to_stop()

    def save_after(self) -> float | None:
        """The seconds after which this rank's own pod wants the first checkpoint, because earlier starts lost work."""
        return self._workdir.save_after()

    def is_any_pod_told_to_stop(self) -> bool:
        return self._stopping_pod is not None

    def _hear_of_a_stop(self) -> None:
        if self.is_told_to_stop():
            self._alarm.compare_set("stop", "", json.dumps(os.environ.get("DPOJOB_POD_NAME", "")))
        if self._alarm.check(["stop"]):
            self._stopping_pod = json.loads(self._alarm.get("stop"))

    def _watch(self) -> None:
        try:
            while not self._alarm.check(["failure"]):
                self._hear_of_a_stop()
                if self.is_told_to_stop() and not self.has_unsaved_work:
                    self.fail(_STOPPED, None)
                time.sleep(_WATCH_SECONDS)
            self._leave(Failure.model_validate_json(self._alarm.get("failure")))
        except dist.DistError as error:
            self._leave(diagnose(error))

    def _signed(self, failure: Failure) -> Failure:
        """The failure, with the rank and the pod that it came from."""
        if failure.reason == Reason.PREEMPTED:
            self._hear_of_a_stop()
            return failure.model_copy(update={"pod": self._stopping_pod or None})
        if failure.reason in (Reason.DEVICE_ERROR, Reason.OUT_OF_MEMORY):
            failure = heartbeat.current().locating(failure)
        tokens = heartbeat.current().tokens if failure.reason == Reason.OUT_OF_MEMORY else None
        return failure.model_copy(
            update={"rank": self.rank, "pod": os.environ.get("DPOJOB_POD_NAME"), "tokens": tokens}
        )

    def fail(self, failure: Failure, details: str | None) -> NoReturn:
        """Ends every rank with the first failure. Only the rank that it came from prints its details."""
        if failure.reason == Reason.PEER_LOST:
            time.sleep(_FAREWELL_SECONDS)  # The watcher leaves first if the cause turns up.
            self._leave(self._signed(failure))
        first = mine = failure
        with contextlib.suppress(dist.DistError):
            first = mine = self._signed(failure).brief()
            first = Failure.model_validate_json(self._alarm.compare_set("failure", "", mine.model_dump_json()))
        if details and first == mine:
            print(details, end="", flush=True)
        self._leave(first)

    def _leave(self, failure: Failure) -> NoReturn:
        self._leaving.acquire()
        try:
            cut_off = failure.reason == Reason.PEER_LOST
            # A stop has already waited for all that it needs.
            if not cut_off and failure.reason != Reason.PREEMPTED:
                with contextlib.suppress(dist.DistError):
                    self.before_leaving(self._alarm)
            self._workdir.write_failure(_CUT_OFF if cut_off and self._stopping_pod is not None else failure)
            # The first exit takes down its whole pod, and pod 0 holds the store: let everyone read the cause first.
            if not cut_off:
                self._count(self._alarm, "failure/heard", _FAREWELL_SECONDS)
        finally:
            # The main thread may be inside a collective that will never return.
            os._exit(1)
