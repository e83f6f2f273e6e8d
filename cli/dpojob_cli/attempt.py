"""One attempt of `dpojob run`: the supervisors of a job's pods, as processes on this machine."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.spec.workers import Workers
from dpojob_api.status.failures import Failure, Reason, root_cause
from dpojob_api.status.status import TrainingStatus
from dpojob_cli.console import Console
from dpojob_trainer.launcher.rendezvous import INTERFACE_VARIABLES
from dpojob_trainer.runtime.diagnosis import diagnose_exit
from dpojob_trainer.runtime.workdir import Workdir
from dpojob_trainer.supervisor.ranks import kill_children


def replica_environment(workers: Workers, index: int) -> dict[str, str]:
    """The environment of the process that stands for one pod, with its share of the cores and GPUs."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    env = os.environ | {"DPOJOB_CPUS": str(cores // workers.replicas)}
    if count := workers.gpus_per_replica:
        everything = ",".join(map(str, range(count * workers.replicas)))
        visible = env.get("CUDA_VISIBLE_DEVICES", everything).split(",")
        env["CUDA_VISIBLE_DEVICES"] = ",".join(visible[index * count : (index + 1) * count])
    # Ranks do not authenticate, and an interface that was named for a cluster would open them to the network.
    return env | workers.literal_env() | dict.fromkeys(INTERFACE_VARIABLES, "lo" if sys.platform == "linux" else "lo0")


class _Replica:
    def __init__(self, workers: Workers, config: Path, index: int, output: int) -> None:
        self.workdir = Workdir(config / str(index))
        self.workdir.path.mkdir()
        self._report = self.workdir.path / "termination-log"
        options = [f"--index={index}", f"--workdir={self.workdir.path}", f"--termination-log={self._report}", "--quiet"]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "dpojob_trainer.supervisor", str(config), *options],
            env=replica_environment(workers, index),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # Ctrl-C comes here first, and goes down the chain as one SIGTERM.
            start_new_session=True,
        )

    def failure(self) -> Failure | None:
        if self._report.exists():
            return Failure.model_validate_json(self._report.read_bytes())
        # A supervisor handles the signal only once Python has loaded it.
        if self.process.returncode == -signal.SIGTERM:
            return Failure(reason=Reason.PREEMPTED, message="The trainer was told to stop before it began.")
        return diagnose_exit("A supervisor", self.process.returncode) if self.process.returncode else None


def _wait(replicas: list[_Replica], console: Console, grace: int, should_stop: Callable[[], bool]) -> list[_Replica]:
    """Waits for the replicas, and stops the rest when one fails, as a Job does.

    Returns those that did not have to be killed, in the order in which they ended.
    """
    ended: list[_Replica] = []
    kill_at: float | None = None
    while running := [replica for replica in replicas if replica not in ended]:
        console.show(replicas[0].workdir.progress())
        if kill_at is None and (should_stop() or any(replica.process.returncode for replica in ended)):
            kill_at = time.monotonic() + grace
            for replica in running:
                replica.process.terminate()
        if kill_at and time.monotonic() > kill_at:
            for replica in running:
                kill_children(replica.process.pid)
                replica.process.kill()
                replica.process.wait()
            break
        time.sleep(0.1)
        ended += [replica for replica in running if replica.process.poll() is not None]
    console.show(replicas[0].workdir.progress())
    return ended


def run_attempt(
    job: JobConfig, console: Console, should_stop: Callable[[], bool]
) -> tuple[Failure | None, TrainingStatus | None]:
    """Runs one attempt to its end. Returns its failure, if any, and its last progress."""
    workers = job.spec.workers
    with tempfile.TemporaryDirectory(prefix="dpojob-", ignore_cleanup_errors=True) as folder:
        for name, text in job.files().items():
            Path(folder, name).write_text(text)
        replicas = [_Replica(workers, Path(folder), index, console.input) for index in range(workers.replicas)]
        ended = _wait(replicas, console, job.spec.timeouts.grace_seconds, should_stop)
        failures = [replica.failure() for replica in ended]
        if len(ended) < len(replicas):
            failures.append(Failure(reason=Reason.PREEMPTED, message="A supervisor did not stop, and was killed."))
        return root_cause(filter(None, failures)), replicas[0].workdir.progress()
