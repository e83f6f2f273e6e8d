"""Runs a job on real ranks, forked from a process that has already imported the libraries.

That saves ten seconds a run. The supervisor and torchrun, which it stands in for, are tested in `tests/cli`.
"""

import json
import multiprocessing
import multiprocessing.connection
import os
import secrets
import signal
import threading
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
from safetensors.torch import load_file

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.lifecycle.restart import begin_attempt, new_history
from dpojob_api.spec.manifest import parse
from dpojob_api.status.failures import Failure
from dpojob_api.status.status import now
from dpojob_trainer.destination import outbox
from dpojob_trainer.destination.guard import Guard
from dpojob_trainer.runtime.workdir import Workdir
from dpojob_trainer.storage import digest
from dpojob_trainer.supervisor.start_recorder import StartRecorder
from tests.support.manifests import manifest, overlay, read_metrics
from tests.support.unit_tier import skip_in_unit_tier

SHARD_EVERYTHING = {"zero_optimization": {"stage3_param_persistence_threshold": 0}}

# A benchmark changes this.
PATIENCE_SECONDS = 240
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.support.warm"])


def job_config(work, destination, **spec):
    """The first attempt of a new job."""
    parsed = parse(overlay(manifest(**spec), {"spec": {"output": {"destination": str(destination)}}})).spec
    return JobConfig(
        name="job",
        spec=parsed,
        history=begin_attempt(new_history(parsed, now(), secrets.token_hex()), parsed, now()),
        master_host="127.0.0.1",
        master_port=0,
        volumes={"work": str(work)},
        base=str(work),
    )


def _note_what_is_held(folder):
    """Before the export, writes down how much of the weights and of the optimizer's state this rank holds."""
    from dpojob_trainer.training.loop import Loop

    run = Loop.run

    def noting_run(loop):
        run(loop)
        engine = loop.runner.engine
        engine.release()
        held = {
            "weights": sum(
                param.numel() + (param.ds_tensor.numel() if hasattr(param, "ds_id") else 0)
                for param in engine.model.parameters()
            ),
            "adam": sum(
                state["exp_avg"].numel() for state in engine.optimizer.inner.state.values() if "exp_avg" in state
            ),
        }
        (folder / "held.json").write_text(json.dumps(held))

    Loop.run = noting_run


def _storage_env():
    """A fork has the environment of the first test that ran any ranks, so these are handed over."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("AWS_", "BOTO_", "DPOJOB_CACHE", "no_proxy"))
    }


def _rank(config, rank, size, ranks_in_pod, port, env, tamper):
    from dpojob_trainer.training import rank as this_rank

    folder = config / str(rank)
    pod, local_rank = divmod(rank, ranks_in_pod)
    place = {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": size, "GROUP_RANK": pod, "MASTER_PORT": port}
    for name in _storage_env():
        del os.environ[name]
    os.environ |= env | {outbox.VARIABLE: str(folder / "outbox")}
    os.environ |= {key: str(value) for key, value in place.items()} | {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    _note_what_is_held(folder)
    if tamper:
        tamper(rank)
    this_rank.main(config, Workdir(folder))


@dataclass
class Run:
    out: Path
    folders: list[Path]
    failures: list[Failure | None]
    killed: list[bool] | None = None

    def metrics(self, split):
        return read_metrics(self.out, split)

    def weights(self, part="model"):
        return {
            name: tensor for file in (self.out / part).glob("*.safetensors") for name, tensor in load_file(file).items()
        }

    def contents(self):
        """The names in the destination, without the answers and those that the supervisor writes first."""
        return sorted({path.name for path in self.out.iterdir()} - {".lock", "run.json", "answers.jsonl"})

    def progress(self):
        return Workdir(self.folders[0]).progress()

    def log(self, rank=0):
        return (self.folders[rank] / "log").read_text()

    def held(self, what):
        return [json.loads((folder / "held.json").read_text())[what] for folder in self.folders]


def attempt(work, folder, ranks=2, tamper=None, *, again=None, **spec):
    """`tamper`, a function at the top of a module, runs in each rank before it starts. Call it again to resume.

    Each call is a new job, unless `again` is the job to start once more. Its starts are then recorded.
    """
    skip_in_unit_tier()
    out, ranks_in_pod = folder / "out", ranks // spec.get("workers", {}).get("replicas", 1)
    destination = spec.get("output", {}).get("destination", out)
    job = again or job_config(work, destination, **overlay(spec, {"workers": {"processesPerReplica": ranks_in_pod}}))
    guard, folder = Guard(job, threading.Event()), folder / f"attempt-{len(list(folder.glob('attempt-*')))}"
    folders = [folder / str(rank) for rank in range(ranks)]
    for path in folders:
        path.mkdir(parents=True)
    for name, text in job.files().items():
        (folder / name).write_text(text)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env = _storage_env() | guard.job.learned_variables() | digest.leave_for_the_ranks(folder)
    arguments = (ranks, ranks_in_pod, store.port, env, tamper)
    recorder = again and StartRecorder(guard.job, guard.run, Workdir(folders[0]), threading.Event())
    processes = [PROCESSES.Process(target=_rank, args=(folder, rank, *arguments)) for rank in range(ranks)]
    try:
        if recorder and recorder.verdict:
            return Run(out, folders, [recorder.verdict] * ranks)
        for process in processes:
            process.start()
        # As torchrun would, end the others when one is killed.
        running = list(processes)
        while running and multiprocessing.connection.wait([child.sentinel for child in running], PATIENCE_SECONDS):
            running = [child for child in running if child.is_alive()]
            for process in running if any(child.exitcode == -signal.SIGKILL for child in processes) else ():
                process.kill()
        run = Run(out, folders, [Workdir(path).failure() for path in folders])
        print(*map(run.log, range(ranks)), sep="\n")
        for process, failure in zip(processes, run.failures, strict=True):
            assert process.exitcode in (int(failure is not None), -signal.SIGKILL)
        run.killed = [child.exitcode != 0 and child.exitcode != 1 for child in processes]
    finally:
        if recorder:
            recorder.finish(has_succeeded=False)
        guard.close()
        for process in processes:
            if process.is_alive():
                process.kill()
    return run


def train(work, folder, ranks=2, **spec):
    run = attempt(work, folder, ranks, **spec)
    assert run.failures == [None] * ranks and not any(run.killed)
    # A job that leaves out a fast kernel still trains correctly, so nothing else would show it.
    assert spec.get("tamper") or "no fast kernel" not in run.log()
    return run


def the_failure(run):
    assert run.failures[0] is not None and run.failures.count(run.failures[0]) == len(run.failures), run.failures
    assert not (run.out / "model").exists()
    return run.failures[0]
