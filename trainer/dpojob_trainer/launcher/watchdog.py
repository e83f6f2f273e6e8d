"""The stall watchdog. It runs beside torchrun and not in a rank, which may be stopped or hold the GIL.

Each pod puts its ranks' heartbeats in the store. Pod 0 checks them, and the others check that its store answers.
"""

import contextlib
import os
import signal
import threading
import time
from datetime import timedelta

import psutil
import torch.distributed as dist
from pydantic import TypeAdapter

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.status.failures import Failure, Reason
from dpojob_trainer.destination.logs import keep_log
from dpojob_trainer.launcher.flight_record import FlightRecords
from dpojob_trainer.launcher.stall import StallDetector
from dpojob_trainer.runtime.heartbeat import BEAT_SECONDS, Heartbeat
from dpojob_trainer.runtime.workdir import Workdir

_HEARTBEATS = TypeAdapter(list[Heartbeat])
_STACK_SECONDS, _FAREWELL_SECONDS, _RECORD_SECONDS = 2, 4, 6


def _nap() -> float:
    """Sleeps for one heartbeat. Returns the seconds that passed, less any in which this process was frozen too."""
    start = time.monotonic()
    time.sleep(BEAT_SECONDS)
    return min(time.monotonic() - start, 4 * BEAT_SECONDS)


class Watchdog:
    """Ends this pod's ranks on a stall, once it has saved their stacks and flight records."""

    def __init__(self, job: JobConfig, workdir: Workdir, index: int) -> None:
        self._job, self._workdir, self._index = job, workdir, index
        self._parent = os.getppid()
        self._unheard = 0.0
        self.verdict: Failure | None = None
        for task in (self._exchange, self._act):
            threading.Thread(target=task, daemon=True).start()

    def _exchange(self) -> None:
        """Shares the heartbeats through the store until there is a verdict.

        It has a thread of its own, because with pod 0 frozen any call to the store may never return.
        """
        job = self._job
        while not self._workdir.heartbeats():
            self._unheard = 0
            _nap()
        keys = [str(index) for index in range(job.spec.workers.replicas)]
        detector = StallDetector(len(keys) * job.resolved.processes_per_replica, job.spec.timeouts.stall_seconds)
        # A store that has closed is the ranks' to report.
        with contextlib.suppress(dist.DistError):
            patience = timedelta(seconds=job.spec.timeouts.collective_seconds)
            store = dist.PrefixStore(
                "watchdog", dist.TCPStore(job.master_for(self._index), job.master_port, timeout=patience)
            )
            for key in keys if self._index == 0 else ():
                store.compare_set(key, "", "[]")
            while not store.check(["verdict"]):
                self._unheard, seconds = 0, _nap()
                store.set(str(self._index), _HEARTBEATS.dump_json(self._workdir.heartbeats()).decode())
                if self._index == 0:
                    heartbeats = [
                        heartbeat for text in store.multi_get(keys) for heartbeat in _HEARTBEATS.validate_json(text)
                    ]
                    if verdict := detector.see(heartbeats, seconds):
                        store.set("verdict", verdict.model_dump_json())
            self.verdict = Failure.model_validate_json(store.get("verdict"))

    def _ranks(self) -> dict[int, psutil.Process]:
        children = {child.pid: child for child in psutil.Process().children()}
        return {
            heartbeat.rank: children[heartbeat.pid]
            for heartbeat in self._workdir.heartbeats()
            if heartbeat.pid in children
        }

    def _signal(self, number: signal.Signals) -> None:
        for process in self._ranks().values():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def _act(self) -> None:
        """Waits for a verdict, and then ends the ranks."""
        while self.verdict is None:
            seconds = _nap()
            self._unheard += seconds
            if os.getppid() != self._parent:
                # The supervisor was killed, and nobody else would end the ranks.
                os.kill(os.getpid(), signal.SIGTERM)
                return
            if self._index and self._unheard > self._job.spec.timeouts.silence_seconds:
                self.verdict = self._first_pod_is_silent()
        self._workdir.write_failure(self.verdict)
        # Pod 0 holds the store, from which the others have yet to learn the verdict.
        start, records = time.monotonic(), FlightRecords(os.environ)
        end_at = start + _FAREWELL_SECONDS * (self._job.spec.workers.replicas > 1)
        asked = records.request(self._ranks())
        self._show_stacks()
        # A rank that is stopped, or that holds the GIL, writes none.
        while not records.are_written(asked) and time.monotonic() < start + _RECORD_SECONDS:
            time.sleep(0.1)
        time.sleep(max(0, end_at - time.monotonic()))
        self._signal(signal.SIGKILL)

    def _first_pod_is_silent(self) -> Failure:
        host = self._job.master_host.partition(".")[0] if self._job.namespace else None
        message = (
            f"No word from the first pod{f' ({host})' if host else ''}, which has rank 0, for timeouts.stallSeconds. "
            "It is frozen or cut off: check its node and the network."
        )
        return Failure(reason=Reason.STALLED, message=message, rank=0, pod=host)

    def _show_stacks(self) -> None:
        self._signal(signal.SIGUSR1)
        files = {rank: self._workdir.stack_file(rank) for rank in self._ranks()}
        end_at = time.monotonic() + _STACK_SECONDS
        while not all(file.stat().st_size for file in files.values()) and time.monotonic() < end_at:
            time.sleep(0.1)
        # A stack is written line by line.
        time.sleep(BEAT_SECONDS)
        stacks = ""
        for rank, file in files.items():
            stack = file.read_text(errors="replace") or "None: the process does not run.\n"
            stacks += f"Stack of rank {rank}:\n{stack}"
        print(stacks, end="", flush=True)
        keep_log(self._job, f"pod-{self._index}-stacks.txt", stacks)
