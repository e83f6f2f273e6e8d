"""`dpojob run` names each fault, starts again, and ends with the undisturbed run's weights."""

import re
import subprocess

import psutil
import pytest

from tests.support.compare import METHODS, assert_undisturbed
from tests.support.faults import fault_env
from tests.support.manifests import overlay
from tests.support.ranks import train
from tests.support.tracker_files import in_tensorboard
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def write(job, method, *faults, **changes):
    workers = {"replicas": 2, "env": fault_env(*faults)}
    spec = overlay(METHODS[method], {"workers": workers, "checkpoint": {"everySteps": 2}})
    return job.write(**overlay(spec, changes))


def causes(output):
    return re.findall(r"^Attempt \d+, after (.*)$", output, re.MULTILINE)


@pytest.mark.one_method("lisa")
def test_stuck_and_stopped_ranks_are_named_with_their_stacks(job, work, tmp_path, method):
    result = write(job, method, ["hang", 3, 1], ["freeze", 5, 0], timeouts={"stallSeconds": 12}).run()

    stuck, stopped = causes(result.stdout)
    assert re.match(r"Stalled: No progress for 12 s. Rank 1 is behind.* Training step 3, in a backward pass", stuck)
    assert re.match(r"Stalled: .* Rank 0 has no heartbeat", stopped)
    for text in (result.stdout, "".join(file.read_text() for file in job.out.glob("logs/attempt-1-*-stacks.txt"))):
        assert "Stack of rank 0:" in text and re.search(r'sitecustomize.py", line \d+ in hang', text)
    assert (result.returncode, job.status()["phase"], job.status()["restarts"]) == (0, "Succeeded", 2)
    assert_undisturbed(job.out, train(work, tmp_path / "calm", **METHODS[method]))


def test_write_that_hangs_is_named_though_training_goes_on(job):
    changes = {"timeouts": {"stallSeconds": 8}, "runPolicy": {"maxRestarts": 0}, "training": {"maxSteps": 100_000}}
    changes["checkpoint"] = {"everySteps": None, "everySeconds": 1}
    assert write(job, "lora", ["hang_while_saving", None, 1], **changes).run().returncode == 1

    failure = job.status()["lastFailure"]
    assert (failure["reason"], failure["rank"]) == ("Stalled", 1)
    found = re.search(r"no answer from output.destination.* saving step (\d+) in the background", failure["message"])
    assert job.status()["training"]["step"] > int(found[1]) + 1 and "checkpoint" not in job.status()["training"]


@pytest.mark.one_method("tr-dpo")
def test_out_of_memory_halves_the_budget_and_sigterm_to_one_pod_loses_no_step(job, work, tmp_path, method):
    more = {"runPolicy": {"maxRestarts": 1}, "training": {"reportTo": ["tensorboard"]}}
    write(job, method, ["run_out_of_memory", 2, 1], ["hold", 3, 1], **more)
    log = tmp_path / "log"
    with log.open("w") as file, subprocess.Popen(job.command(), stdout=file, stderr=file) as process:
        try:
            eventually(lambda: ": hold" in log.read_text(), 240, what=log.read_text)
            (second,) = (child for child in psutil.Process(process.pid).children() if "--index=1" in child.cmdline())
            second.terminate()
            assert process.wait(240) == 0, log.read_text()
        finally:
            process.terminate()

    memory, preempted = causes(log.read_text())
    assert re.match(r"OutOfMemory: .* The next attempt has microBatchTokens 2\d, and the same global batch", memory)
    assert preempted.startswith("Preempted") and "Resuming from step 3" in log.read_text()
    assert job.status()["restarts"] == 1 and job.status()["resolved"]["microBatchTokens"] <= 24
    assert [step for step, _ in in_tensorboard(job.out)["train/loss"]] == [1, 2, 3, 4, 5, 6]
    assert_undisturbed(job.out, train(work, tmp_path / "calm", **METHODS[method]), tolerance=1e-5)


def test_slow_work_that_moves_bytes_is_no_stall(job):
    result = write(job, "lora", ["dawdle", 1, 1], timeouts={"stallSeconds": 8}, runPolicy={"maxRestarts": 0}).run()
    assert result.returncode == 0 and ": dawdle" in result.stdout


def test_deadline_fails_the_job_and_a_step_that_outlasts_the_shutdown_time_is_cut_off(job):
    limits = {"timeouts": {"shutdownSeconds": 1}, "runPolicy": {"activeDeadlineSeconds": 25}}
    result = write(job, "lora", ["hang", 3, 0], workers={"replicas": 1}, **limits).run()
    assert result.returncode == 1 and result.stderr.startswith("Failed (DeadlineExceeded)")
    assert (job.status()["phase"], job.status()["restarts"]) == ("Failed", 0)
