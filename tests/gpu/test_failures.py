"""What a job on GPUs says when a device fails, or a rank hangs."""

import pickle
import re
import shlex
import socket
import subprocess
import sys

import torch

from tests.gpu import launch
from tests.support.manifests import overlay

ONE_ATTEMPT = {"lora": {}, "zero": {"stage": 2}, "training": {"microBatchTokens": 256}, "runPolicy": {"maxRestarts": 0}}


def assert_names_the_gpu_of_rank_1(failure, node):
    number = 0 if launch.SHARED else 1
    gpu = rf"GPU {number} \({re.escape(torch.cuda.get_device_name())}, GPU-[0-9a-f-]{{36}}\)"
    assert failure["rank"] == 1 and re.search(rf"Rank 1 ran on {gpu} of node {re.escape(node)}\.", failure["message"])


def test_cuda_error_that_aborts_a_rank_is_a_device_error_that_names_its_node(work, tmp_path):
    spec = overlay(ONE_ATTEMPT, {"workers": {"env": [{"name": "DPOJOB_NODE_NAME", "value": "gpu-node-7"}]}})
    job, result = launch.dpojob_run(work, tmp_path, spec, faults=[["fail_an_assert_on_the_gpu", 1, 1]])

    failure = job.status()["lastFailure"]
    assert (result.returncode, failure["reason"]) == (1, "DeviceError")
    assert "device-side assert triggered" in failure["message"]
    assert_names_the_gpu_of_rank_1(failure, "gpu-node-7")


def test_stall_keeps_each_ranks_flight_record_and_its_command_reads_them(work, tmp_path):
    spec = overlay(ONE_ATTEMPT, {"timeouts": {"stallSeconds": 20}})
    job, result = launch.dpojob_run(work, tmp_path, spec, faults=[["hang", 2, 1]])

    failure = job.status()["lastFailure"]
    assert (result.returncode, failure["reason"]) == (1, "Stalled") and "Rank 1 is behind" in failure["message"]
    assert_names_the_gpu_of_rank_1(failure, socket.gethostname())
    waiting, stuck = (
        pickle.loads((job.out / "logs" / f"attempt-1-nccl-rank-{rank}").read_bytes())["entries"] for rank in range(2)
    )
    assert len(waiting) > len(stuck) > 0

    arguments = shlex.split(failure["message"].partition("torchfrtrace ")[2])
    command = [sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace", *arguments]
    analysis = subprocess.run(command, cwd=job.out, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(analysis.stdout)
    assert analysis.returncode == 0 and re.search(r"missing ranks: \{1\}", analysis.stdout)
