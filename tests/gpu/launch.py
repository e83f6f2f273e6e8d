"""Runs a job on two ranks. They have a GPU each or, on a machine with only one, share it."""

import functools
import inspect
import os
import subprocess
import sys

import torch

from tests.support import ranks
from tests.support.command import Job
from tests.support.faults import fault_env
from tests.support.manifests import overlay

SHARED = torch.cuda.device_count() == 1
# Ranks that share a GPU are replicas, so that each is its own pod's first. Each takes the whole memory to be its own,
# so a job of any size must set `training.microBatchTokens`.
ON_GPUS = {"workers": {"replicas": 2, "gpusPerReplica": 1} if SHARED else {"gpusPerReplica": 2}}


def _prepare(shared, tamper, rank):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if shared:
        os.environ["NCCL_HOSTID"] = f"host-{rank}"
    if tamper:
        tamper(rank)


def attempt(work, folder, spec, tamper=None):
    """On forked ranks, as `tests.support.ranks.attempt`. Call it again to resume."""
    return ranks.attempt(work, folder, 2, functools.partial(_prepare, SHARED, tamper), **overlay(spec, ON_GPUS))


def train(work, folder, spec, tamper=None):
    run = attempt(work, folder, spec, tamper)
    assert run.failures == [None, None] and not any(run.killed)
    return run


def dpojob_run(work, folder, spec, faults=(), tamper=None):
    """The whole command. Returns the job and what the command printed. `faults` are as for `fault_env`."""
    workers = {"workers": {"env": [*fault_env(*faults), *spec.get("workers", {}).get("env", [])]}}
    job, env = Job(work, folder).write(**overlay(overlay(spec, ON_GPUS), workers)), dict(os.environ)
    if tamper:
        env["TEST_TAMPER"] = f"{inspect.getfile(tamper)}:{tamper.__name__}"
    if SHARED:
        # The command gives each replica the next entry of this list.
        env |= {"CUDA_VISIBLE_DEVICES": ",".join([env.get("CUDA_VISIBLE_DEVICES", "0")] * 2), "TEST_SHARED_GPU": "1"}
    command = [sys.executable, "-m", "dpojob_cli", *job.command()[1:]]
    result = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600)
    print(result.stdout)
    return job, result
