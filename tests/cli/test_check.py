"""`dpojob check` on this machine's CPUs, with real ranks. test_check_verdict.py has the cases that need none."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import psutil
import pytest

from dpojob_api.status.failures import JobError
from dpojob_cli.main import main
from dpojob_trainer.preflight.destination import time_destination
from tests.support.command import DPOJOB
from tests.support.ranks import job_config
from tests.support.waiting import eventually


def files_in(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def rank_process(command, rank):
    for child in psutil.Process(command.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "dpojob_trainer.preflight.rank" in child.cmdline() and child.environ()["RANK"] == str(rank):
                return child
    return None


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


@pytest.mark.slow
def test_three_healthy_pods_pass_and_leave_the_run_at_the_destination_as_it_was(job):
    job.write(workers={"replicas": 3})
    (job.out / "checkpoints").mkdir(parents=True)
    for name in (".lock", "status.json", "checkpoints/.step-1.partial"):
        (job.out / name).write_text("a running job's")
    before = files_in(job.out)

    result = subprocess.run([DPOJOB, "check", job.file, "--json"], stdout=subprocess.PIPE, timeout=600)

    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["problems"], report["warnings"]) == (0, True, [], [])
    assert files_in(job.out) == before
    assert [rank["link"]["toRank"] for rank in report["ranks"]] == [1, 2, 0]
    for rank in report["ranks"]:
        assert (rank["stage"], rank["node"], rank["transport"]["backend"]) == ("done", socket.gethostname(), "gloo")
        assert rank["kernels"] and all(kernel["error"] < 1e-4 for kernel in rank["kernels"])
        assert [collective["name"] for collective in rank["collectives"]] == [
            "all-gather",
            "reduce-scatter",
            "all-reduce",
        ]
        assert rank["sharedMemory"]["freeBytes"] == pytest.approx(psutil.disk_usage("/dev/shm").free, rel=0.5)
        assert min(rank["matmul"]["tflops"], rank["destination"]["writeMegabytesPerSecond"]) > 0


def test_rank_that_is_killed_is_named_and_its_peer_is_not_kept_waiting():
    command = [DPOJOB, "check", "--gpus-per-replica=0", "--timeout=86400"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            survivor, victim = (eventually(lambda rank=rank: rank_process(process, rank)) for rank in (0, 1))
            victim.kill()
            printed = process.communicate(timeout=600)[0]
        finally:
            process.kill()

    (problem,) = [line for line in printed.splitlines() if line.startswith("Problem:")]
    assert problem.startswith(f"Problem: Rank 1 on node {socket.gethostname()}: Failed while starting.")
    assert "signal 9" in problem and "Destination: not tried" in printed and process.returncode == 1
    assert have_ended([survivor])


def test_ranks_end_when_the_command_is_killed():
    with subprocess.Popen([DPOJOB, "check", "--gpus-per-replica=0", "--replicas=1"]) as process:
        try:
            eventually(lambda: rank_process(process, 1))
            started = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    eventually(lambda: have_ended(started))


def test_destination_that_does_not_exist_yet_is_not_created_and_one_under_a_file_is_refused(tmp_path):
    assert time_destination(job_config(tmp_path, "pvc://work/new/run")).read_megabytes_per_second > 0
    assert not any(tmp_path.iterdir())

    (tmp_path / "file").touch()
    with pytest.raises(JobError, match="pvc://work/file/run cannot be written: Not a directory"):
        time_destination(job_config(tmp_path, "pvc://work/file/run"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["job.yaml"], "job.yaml: pvc://work needs a folder here: add --volume work=DIR"),
        (["job.yaml", "--replicas=0"], "spec.workers.replicas: Input should be greater than or equal to 1"),
        (["--gpus-per-replica=-1"], "error: spec.workers.gpusPerReplica: Input should be greater than or equal to 0"),
        (["absent.yaml"], "absent.yaml: cannot be read"),
        (["--context=any", "--volume=work=."], "--volume does not apply on a cluster"),
    ],
)
def test_bad_arguments_exit_2_and_start_nothing(job, monkeypatch, capsys, arguments, words):
    job.write(output={"destination": "pvc://work/out"})
    monkeypatch.chdir(job.file.parent)
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    monkeypatch.setattr(sys, "argv", ["dpojob", "check", *arguments])
    assert main() == 2
    assert words in capsys.readouterr().err
