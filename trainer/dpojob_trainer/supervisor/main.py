"""Starts torchrun, publishes progress, and leaves the cause of a failure where the operator reads it."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from dpojob_api.failures import Failure, JobError, Reason
from dpojob_api.handoff import Handoff, read_handoff
from dpojob_api.history import Attempt, History
from dpojob_api.status import TrainingStatus, now
from dpojob_trainer.diagnosis import diagnose, diagnose_exit
from dpojob_trainer.supervisor import torchrun
from dpojob_trainer.supervisor.cluster import patch_training_status
from dpojob_trainer.supervisor.destination import Destination
from dpojob_trainer.supervisor.publisher import Publisher
from dpojob_trainer.workdir import Workdir

_STOPPED = Failure(
    reason=Reason.PREEMPTED, message="The trainer was told to stop before it finished. Run the job again."
)


def _run_ranks(job: Handoff, config: Path, workdir: Workdir, index: int, stop: threading.Event) -> Failure | None:
    parent = os.getppid()
    agent = subprocess.Popen(torchrun.command(job, config, workdir, index), env=torchrun.environment(job, os.environ))
    while agent.poll() is None:
        # A new parent means that `dpojob run` was killed, and nobody else would end the ranks.
        if stop.wait(0.1) or os.getppid() != parent:
            earlier = workdir.failure()
            agent.terminate()
            agent.wait()
            return earlier if earlier and not earlier.is_echo else _STOPPED
    if agent.returncode == 0:
        return None
    return workdir.failure() or diagnose_exit("torchrun", agent.returncode)


def _lead(job: Handoff, config: Path, account: Path, workdir: Workdir, stop: threading.Event) -> Failure | None:
    """Pod 0 also guards the destination and publishes the status."""
    destination = Destination(job)
    start = now()
    history = History(resolved=job.resolved, attempts=[Attempt(start_time=start, running_time=start)])

    def write_file(progress: TrainingStatus | None) -> None:
        destination.write_status(history.status().model_copy(update={"training": progress}))

    write_file(None)
    file = Publisher("status.json", workdir.progress, write_file)
    api = job.owner and Publisher(
        "the DPOJob's status", workdir.progress, partial(patch_training_status, account, job.name, job.owner)
    )
    failure = _run_ranks(job, config, workdir, 0, stop)
    file.stop()
    history = history.noting(end_time=now(), failure=failure)
    try:
        write_file(workdir.progress())
    except OSError as error:
        print(f"Warning: cannot write status.json ({error}).", flush=True)
    if api:
        # After a failure, hurry: the Job controller deletes the pods that are still running, and their logs.
        api.finish(patience=1 if failure else 60)
    return failure


@contextlib.contextmanager
def _workdir(path: Path | None) -> Iterator[Workdir]:
    with contextlib.nullcontext(path) if path else tempfile.TemporaryDirectory(prefix="dpojob-") as folder:
        yield Workdir(Path(folder))


def main() -> int:
    parser = argparse.ArgumentParser(description="Supervise one pod of a DPOJob.")
    parser.add_argument("config", type=Path, help="the folder that holds job.json and deepspeed.json")
    parser.add_argument("--index", type=int, default=os.environ.get("JOB_COMPLETION_INDEX", "0"))
    parser.add_argument("--workdir", type=Path, help="an empty folder for progress; default: a temporary one")
    parser.add_argument("--termination-log", type=Path, default=Path("/dev/termination-log"))
    parser.add_argument("--service-account", type=Path, default=Path("/var/run/secrets/kubernetes.io/serviceaccount"))
    parser.add_argument("--quiet", action="store_true", help="do not print the failure")
    options = parser.parse_args()
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())

    try:
        job = read_handoff(options.config)
        with _workdir(options.workdir) as workdir:
            if options.index == 0:
                failure = _lead(job, options.config, options.service_account, workdir, stop)
            else:
                failure = _run_ranks(job, options.config, workdir, options.index, stop)
    except (JobError, OSError) as error:
        failure = diagnose(error)
    if failure is None:
        return 0
    options.termination_log.write_text(failure.brief().model_dump_json(exclude_none=True), encoding="utf-8")
    if not options.quiet:
        print(f"Failed ({failure.reason}): {failure.message}", file=sys.stderr, flush=True)
    return 1
