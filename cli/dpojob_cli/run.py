"""`dpojob run`: the supervisors of a job's pods, as processes on this machine."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from dpojob_api.failures import Failure, Reason, root_cause
from dpojob_api.handoff import Handoff
from dpojob_api.history import Attempt, History
from dpojob_api.manifest import ManifestError
from dpojob_api.resolved import resolve
from dpojob_api.resource import DPOJob
from dpojob_api.status import now
from dpojob_api.workers import Workers
from dpojob_cli.console import Console
from dpojob_trainer.diagnosis import diagnose_exit
from dpojob_trainer.supervisor.destination import write_status
from dpojob_trainer.workdir import Workdir

# How long the other supervisors get to report, once one has failed.
_SETTLE_SECONDS = 5


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _cluster_only(workers: Workers) -> list[str]:
    fields = ("gpuResource", "image", "resources", "envFrom", "serviceAccountName", "podTemplate")
    given = workers.model_dump(by_alias=True, exclude_defaults=True)
    references = [f"the valueFrom of {it.name}" for it in workers.env or () if it.value_from]
    return [f"workers.{name}" for name in fields if name in given] + references


def _environment(workers: Workers, index: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    loopback = "lo" if sys.platform == "linux" else "lo0"
    env = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, **os.environ}
    env["DPOJOB_CPUS"] = str(cores // workers.replicas)
    if count := workers.gpus_per_replica:
        everything = ",".join(map(str, range(count * workers.replicas)))
        visible = env.get("CUDA_VISIBLE_DEVICES", everything).split(",")
        env["CUDA_VISIBLE_DEVICES"] = ",".join(visible[index * count : (index + 1) * count])
    return env | {it.name: it.value or "" for it in workers.env or () if it.value_from is None}


class _Replica:
    def __init__(self, workers: Workers, config: Path, index: int, output: int) -> None:
        self.workdir = Workdir(config / str(index))
        self.workdir.path.mkdir()
        self._report = self.workdir.path / "termination-log"
        options = [f"--index={index}", f"--workdir={self.workdir.path}", f"--termination-log={self._report}", "--quiet"]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "dpojob_trainer.supervisor", str(config), *options],
            env=_environment(workers, index),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # Ctrl-C comes here first, and goes down the chain as one SIGTERM.
            start_new_session=True,
        )

    def failure(self) -> Failure | None:
        if self._report.exists():
            return Failure.model_validate_json(self._report.read_bytes())
        return diagnose_exit("A supervisor", self.process.returncode) if self.process.returncode else None


def _wait(replicas: list[_Replica], console: Console) -> None:
    """Returns when all have ended. As in a Job, one's failure stops the rest."""
    stop_at = float("inf")

    def interrupt(*_: object) -> None:
        nonlocal stop_at
        stop_at = 0

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    while None in (codes := [it.process.poll() for it in replicas]):
        console.show(replicas[0].workdir.progress())
        if any(codes):
            stop_at = min(stop_at, time.monotonic() + _SETTLE_SECONDS)
        if time.monotonic() > stop_at:
            for replica in replicas:
                replica.process.terminate()
        time.sleep(0.1)
    console.show(replicas[0].workdir.progress())


def run(job: DPOJob, base: Path, volumes: dict[str, str]) -> int:
    spec, start = job.spec, now()
    if missing := [claim for claim in spec.claims() if claim not in volumes]:
        raise ManifestError("\n".join(f"pvc://{it} needs a folder here: add --volume {it}=DIR" for it in missing))
    if not all(map(find_spec, ("torch", "deepspeed", "transformers", "trl", "peft"))):
        print('dpojob run needs the trainer extra. In a checkout: pip install ".[trainer]"', file=sys.stderr)
        return 1
    if unused := _cluster_only(spec.workers):
        print(f"These apply only on a cluster: {', '.join(unused)}", file=sys.stderr)
    handoff = Handoff(
        name=job.metadata.name,
        attempt=1,
        spec=spec,
        resolved=resolve(spec),
        master_host="127.0.0.1",
        master_port=_free_port(),
        volumes=volumes,
        base=str(base),
    )

    with tempfile.TemporaryDirectory(prefix="dpojob-") as folder, Console() as console:
        for name, text in handoff.files().items():
            Path(folder, name).write_text(text)
        replicas = [_Replica(spec.workers, Path(folder), it, console.input) for it in range(spec.workers.replicas)]
        _wait(replicas, console)
        failures = [it.failure() for it in replicas]
        progress = replicas[0].workdir.progress()

    failure = root_cause(filter(None, failures))
    if failure is None:
        return 0
    # The first supervisor keeps status.json, and may have seen only the effect of another's failure.
    if failures[0] is None or failures[0].is_echo:
        attempt = Attempt(start_time=start, running_time=start, end_time=now(), failure=failure)
        status = History(resolved=handoff.resolved, attempts=[attempt]).status()
        write_status(handoff.destination, status.model_copy(update={"training": progress}))
    print(f"Failed ({failure.reason}): {failure.message}", file=sys.stderr)
    return 2 if failure.reason == Reason.BAD_SPEC else 1
