"""Runs a pod's ranks, and sees to it that they end."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path

import psutil

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.status.failures import Failure, Reason
from dpojob_trainer.destination import outbox
from dpojob_trainer.launcher import flight_record, torchrun
from dpojob_trainer.runtime.diagnosis import diagnose_exit, diagnose_watchdog
from dpojob_trainer.runtime.output import sanitize
from dpojob_trainer.runtime.workdir import Workdir
from dpojob_trainer.storage import digest

_LINES_KEPT = 300
_STOPPED = Failure(reason=Reason.PREEMPTED, message="The trainer was told to stop before it finished.")
_OUT_OF_TIME = Failure(
    reason=Reason.PREEMPTED,
    message="The trainer was told to stop, and could not checkpoint in time, so the last checkpoint stands. "
    "Raise timeouts.shutdownSeconds.",
)


def kill_children(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()


class Ranks:
    """The pod's launcher process, with the ranks under it."""

    def __init__(self, job: JobConfig, config: Path, workdir: Workdir, index: int) -> None:
        self._job, self._timeouts, self._workdir = job, job.spec.timeouts, workdir
        self.last_lines: deque[bytes] = deque(maxlen=_LINES_KEPT)
        self.outbox = workdir.path / "outbox"
        self.outbox.mkdir(exist_ok=True)
        ours = {outbox.VARIABLE: str(self.outbox)} | digest.leave_for_the_ranks(workdir.path)
        environment = torchrun.environment(job, os.environ | ours)
        if job.on_gpus:
            environment = flight_record.variables(workdir) | environment
        self._records = flight_record.FlightRecords(environment)
        self._device_errors: dict[int, Failure] = {}
        self._agent = subprocess.Popen(
            [sys.executable, "-m", "dpojob_trainer.launcher.agent", str(config), str(workdir.path), str(index)],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._relay = threading.Thread(target=self._print_lines, daemon=True)
        self._relay.start()

    def _print_lines(self) -> None:
        for raw in self._agent.stdout or ():
            line = sanitize(raw.decode(errors="backslashreplace")).encode()
            self.last_lines.append(line)
            if (failure := diagnose_watchdog(line.decode(errors="replace"))) and failure.rank is not None:
                self._device_errors.setdefault(failure.rank, failure)
            with contextlib.suppress(OSError):
                os.write(sys.stdout.fileno(), line)

    def _have_joined_and_run(self) -> bool:
        return any(psutil.pid_exists(heartbeat.pid) for heartbeat in self._workdir.heartbeats())

    def _end(self) -> None:
        self._agent.terminate()
        try:
            self._agent.wait(self._timeouts.kill_seconds + 1)
        except subprocess.TimeoutExpired:
            kill_children(os.getpid())

    def _with_true_cause(self, failure: Failure) -> Failure:
        """The device error behind a failure, if NCCL's watchdog reported one.

        A rank that it aborted looks as if it had crashed, or had lost another.
        """
        for rank, error in list(self._device_errors.items()):
            if failure.reason == Reason.PEER_LOST or (failure.reason == Reason.CRASHED and failure.rank == rank):
                heartbeat = self._workdir.heartbeat_of(rank)
                tokens = heartbeat.tokens if error.reason == Reason.OUT_OF_MEMORY else None
                return heartbeat.locating(error).model_copy(update={"pod": heartbeat.pod, "tokens": tokens})
        return failure

    def _with_flight_records(self, failure: Failure) -> Failure:
        if not self._job.on_gpus:
            return failure
        self._records.keep(self._job, [heartbeat.rank for heartbeat in self._workdir.heartbeats()])
        if failure.reason != Reason.STALLED:
            return failure
        return failure.model_copy(update={"message": f"{failure.message} {flight_record.how_to_read(self._job)}"})

    def wait(self, stop: threading.Event) -> Failure | None:
        """Waits for the ranks, and ends them after a failure or a stop. Returns the failure, if any."""
        end_at, fallback = float("inf"), None
        while self._agent.poll() is None:
            now = time.monotonic()
            if stop.is_set() and fallback is None:
                self._workdir.ask_to_stop()
                # Ranks that have not joined have nothing to save.
                joined = self._have_joined_and_run()
                end_at, fallback = (
                    (min(end_at, now + self._timeouts.shutdown_seconds), _OUT_OF_TIME) if joined else (now, _STOPPED)
                )
            # torchrun waits for a rank that the kernel cannot kill, and at the end for pods that will never come.
            if self._workdir.failure() or (fallback and not self._have_joined_and_run()):
                end_at, fallback = min(end_at, now + 2 * self._timeouts.kill_seconds), fallback and _STOPPED
            if now >= end_at:
                self._end()
                break
            time.sleep(0.1)
        self._relay.join(1)
        if self._agent.returncode == 0:
            return None
        known = self._workdir.failure()
        known = known and self._with_true_cause(known)
        if fallback and (known is None or known.reason == Reason.PEER_LOST):
            return fallback
        return self._with_flight_records(known or diagnose_exit("torchrun", self._agent.returncode or 1))
