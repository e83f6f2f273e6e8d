"""How soon a stall is named, what a graceful preemption loses, and how soon the operator starts the next attempt."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import kubelet, tiny
from tests.support.command import Job
from tests.support.faults import fault_env
from tests.support.kube.client import CHART
from tests.support.kube.controlplane import ControlPlane
from tests.support.manifests import manifest, read_metrics
from tests.support.operator_process import Operator
from tests.support.waiting import eventually

STALL_SECONDS = 15
SLACK_SECONDS, RESTART_SECONDS = 15, 2


def new_job(work, fault=None):
    workers = {"replicas": 2, "env": fault_env(*filter(None, [fault]))}
    limits = {"timeouts": {"stallSeconds": STALL_SECONDS, "shutdownSeconds": 10}, "runPolicy": {"maxRestarts": 0}}
    return Job(work, Path(tempfile.mkdtemp(dir=work))).write(workers=workers, training={"maxSteps": 200}, **limits)


def seconds_to_name_a_stall(work, fault):
    """From the fault until status.json has the rank, less stallSeconds."""
    job = new_job(work, [fault, 3, 1])
    with subprocess.Popen(job.command(), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        since = float(next(found for line in process.stdout if (found := re.match(r"Fault at ([\d.]+)", line)))[1])
        failure = eventually(lambda: job.status().get("lastFailure"), 120)
        late = time.time() - since - STALL_SECONDS
        process.communicate()
    assert (failure["reason"], failure["rank"]) == ("Stalled", 1), failure
    return late


def steps_lost_to_sigterm(work):
    """The steps that the log shows twice, when the second of two pods gets SIGTERM at step 50."""
    job, steps = new_job(work), []
    with subprocess.Popen(job.command(), stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if found := re.match(r"step +(\d+)/", line):
                steps.append(int(found[1]))
                if len(steps) == 50:
                    next(
                        child for child in psutil.Process(process.pid).children() if "--index=1" in child.cmdline()
                    ).terminate()
    status = job.status()
    assert (status["phase"], status["training"]["attempt"], len(read_metrics(job.out, "train"))) == (
        "Succeeded",
        2,
        200,
    )
    return len(steps) - 200


def seconds_to_the_next_attempt(kube, rounds):
    """From just before the last pod is removed until a watch shows the next Job. kubectl's own start is included."""
    kube.apply(manifest(workers={"replicas": 2}))
    seconds = []
    with subprocess.Popen(
        kube.command("get", "jobs", "--watch", "-o", "name"), stdout=subprocess.PIPE, text=True
    ) as watch:
        for attempt in range(1, rounds + 1):
            first, last = kubelet.start_all(kube, "job", 2, attempt)
            kube("delete", "pod", first, "--wait=false")
            kubelet.remove(kube, first)
            kubelet.await_deletion(kube, last)
            start = time.monotonic()
            kube("delete", "pod", last, "--force", "--grace-period=0")
            next(line for line in watch.stdout if line.strip().endswith(f"/job-{attempt + 1}"))
            seconds.append(time.monotonic() - start)
        watch.terminate()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="restarts by the operator")
    options = parser.parse_args()
    os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory(prefix="dpojob-") as name:
        work = Path(name)
        tiny.save_model(work / "model")
        tiny.write_rows(work / "train.jsonl", tiny.text_rows(22))
        stalls = {fault: seconds_to_name_a_stall(work, fault) for fault in ("hang", "freeze")}
        lost = steps_lost_to_sigterm(work)
        (work / "plane").mkdir()
        with ControlPlane(work / "plane") as plane:
            kube = plane.admin.new_namespace("dpojob")
            kube.helm("install", "dpojob", CHART, "--set=operator.image=operator,trainer.image=trainer")
            kube("wait", "--for=condition=Established", "crd/dpojobs.dpojob.dev")
            Operator(plane).start()
            restarts = seconds_to_the_next_attempt(plane.admin.new_namespace("bench"), options.rounds)

    print(f"A rank stuck in backward is named after stallSeconds + {stalls['hang']:.1f} s")
    print(f"A rank under SIGSTOP is named after stallSeconds + {stalls['freeze']:.1f} s")
    print(f"SIGTERM to one pod loses {lost} finished steps")
    print(f"The next Job comes {statistics.median(restarts):.2f} s later (median), {max(restarts):.2f} s at most")
    if max(stalls.values()) > SLACK_SECONDS or lost or max(restarts) > RESTART_SECONDS:
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
