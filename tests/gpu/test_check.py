"""`dpojob check` on GPUs."""

import json
import os
import subprocess
import sys

import torch

from dpojob_trainer.kernels import Kernel
from tests.gpu.launch import ON_GPUS, SHARED
from tests.support import simulated_gpu
from tests.support.faults import fault_env
from tests.support.manifests import manifest, overlay

FIRST_GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


def check(*arguments, **env):
    command = [sys.executable, "-m", "dpojob_cli", "check", *arguments]
    result = subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE, text=True, timeout=600)
    print(result.stdout)
    return result


def test_check_without_a_file_finds_the_gpu_and_passes():
    result = check(CUDA_VISIBLE_DEVICES=FIRST_GPU)

    assert result.returncode == 0 and torch.cuda.get_device_name() in result.stdout
    assert "TFLOP/s" in result.stdout and ("cuda " in result.stdout) != simulated_gpu.is_active()
    assert all(f"{kernel}: within" in result.stdout for kernel in Kernel)


def test_two_ranks_time_their_collectives_and_read_the_transport_from_nccl(tmp_path):
    # Ranks that share a card talk over the loopback interface, whatever adapters the machine has.
    over_tcp = {"CUDA_VISIBLE_DEVICES": f"{FIRST_GPU},{FIRST_GPU}", "TEST_SHARED_GPU": "1", "NCCL_NET": "Socket"}
    spec = overlay(ON_GPUS, {"workers": {"env": fault_env()}, "output": {"destination": "out"}})
    (tmp_path / "job.yaml").write_text(json.dumps(manifest(**spec)))

    report = json.loads(check(tmp_path / "job.yaml", "--json", **over_tcp if SHARED else {}).stdout)

    # Ranks have even shares neither of one card, nor of the cores that simulate two.
    uneven = SHARED or simulated_gpu.is_active()
    assert [
        problem for problem in report["problems"] if not (uneven and problem["message"].startswith("Slow: its matmuls"))
    ] == []
    assert [path.name for path in tmp_path.iterdir()] == ["job.yaml"]
    assert [rank["stage"] for rank in report["ranks"]] == ["done", "done"]
    for rank in report["ranks"]:
        assert rank["transport"]["backend"] == "nccl" and len(rank["collectives"]) == 3
        assert rank["device"]["memoryBytes"] == torch.cuda.get_device_properties(0).total_memory
        # The simulated device has no driver, and its collectives write no log.
        if not simulated_gpu.is_active():
            assert rank["transport"]["version"] and rank["versions"]["driver"]
            assert rank["transport"]["routes"] == ["NET/Socket"] if SHARED else rank["transport"]["routes"]
    if SHARED and not simulated_gpu.is_active():
        assert any("NCCL uses TCP" in warning["message"] for warning in report["warnings"])
