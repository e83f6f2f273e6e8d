"""The inputs are the words of torch, CUDA and NCCL, from their source and from public bug reports."""

import os
import pickle
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from dpojob_api.status.failures import JobError
from dpojob_trainer.destination.guard import Guard
from dpojob_trainer.distributed import gpu_support
from dpojob_trainer.launcher import flight_record
from dpojob_trainer.runtime.diagnosis import diagnose, diagnose_watchdog
from dpojob_trainer.runtime.workdir import Workdir
from tests.support.ranks import job_config

OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver by downloading "
    "and installing a new version from the URL: http://www.nvidia.com/Download/index.aspx"
)
ADVICE = (
    "\nCUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be "
    "incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\nCompile with `TORCH_USE_CUDA_DSA` to enable"
)
NCCL = (
    "NCCL error in: NCCLUtils.cpp:94, unhandled {} error (run with NCCL_DEBUG=INFO for details), NCCL version 2.27.5\n"
)
NCCL_CUDA = NCCL.format("cuda") + "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
NCCL_SYSTEM = NCCL.format("system") + "ncclSystemError: System call (e.g. socket, malloc) failed.\nLast error:\n"
OLDER_IMAGE = "BASE=nvidia/cuda:12.6.3-base"
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.mark.parametrize(
    ("said", "reason", "remedy"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "OutOfMemory", "Lower"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "OutOfMemory", "Lower"),
        ("CUDA error: out of memory" + ADVICE, "OutOfMemory", "Lower"),
        ("Triton Error [CUDA]: out of memory", "OutOfMemory", "Lower"),
        (NCCL_CUDA + "Failed to CUDA calloc 10485760 bytes", "OutOfMemory", "Lower"),
        (NCCL_CUDA + "Cuda failure 2 'out of memory'", "OutOfMemory", "Lower"),
        (
            'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":1150',
            "OutOfMemory",
            "Lower",
        ),
        (OLD_DRIVER, "DeviceError", OLDER_IMAGE),
        (
            NCCL_CUDA + "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'",
            "DeviceError",
            "580",
        ),
        ("Error 804: forward compatibility was attempted on non supported HW", "DeviceError", "580"),
        ("CUDA error: no kernel image is available for execution on the device" + ADVICE, "DeviceError", OLDER_IMAGE),
        ("CUDA error: device-side assert triggered" + ADVICE, "DeviceError", "CUDA_LAUNCH_BLOCKING=1 in workers.env"),
        ("Triton Error [CUDA]: an illegal memory access was encountered", "DeviceError", "another GPU"),
        ("CUDA error: uncorrectable ECC error encountered" + ADVICE, "DeviceError", "the node's GPUs"),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`", "DeviceError", "the node's GPUs"),
        ("CUDA driver initialization failed, you might not have a CUDA gpu.", "DeviceError", "the node's GPUs"),
        (NCCL_CUDA + "Cuda failure 1 'invalid argument'", "DeviceError", "NCCL_DEBUG"),
        (
            NCCL_SYSTEM + "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
            "DeviceError",
            "NCCL_DEBUG",
        ),
        (NCCL_SYSTEM + "socketProgress: Connection closed by remote peer node-2<41274>", "PeerLost", "other pods"),
        # The start-up probe falls back from a kernel that fails this way, and from no device error.
        ("Triton Error [CUDA]: device kernel image is invalid", "Crashed", "traceback"),
    ],
)
def test_error_gets_its_reason_and_our_remedy_in_place_of_torchs(said, reason, remedy):
    failure = diagnose(RuntimeError(said))
    assert failure.reason == reason and remedy in failure.message
    assert said[:25] in failure.message and "TORCH_USE_CUDA_DSA" not in failure.message


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        ("CUDA error: an illegal memory access was encountered", "DeviceError"),
        ("CUDA error: out of memory", "OutOfMemory"),
        ("NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO for details), NCCL version 2.21.5", "DeviceError"),
        ("NCCL error: remote process exited or there was a network error, NCCL version 2.21.5", None),
        ("NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details), NCCL version 2.21.5", None),
    ],
)
def test_watchdogs_line_counts_only_where_the_ranks_own_gpu_failed(said, reason):
    start = "[rank2]:[E117 11:40:54.259889664 ProcessGroupNCCL.cpp:1595] [PG ID 0 PG GUID 0(default_pg) Rank 2] "
    failure = diagnose_watchdog(f"{start}Process group watchdog thread terminated with exception: {said}\n")
    assert (failure and (failure.reason, failure.rank)) == (reason and (reason, 2))


def start_cuda(monkeypatch, said):
    def refuse():
        raise RuntimeError(said)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", refuse)
    gpu_support.check_driver()


def test_old_driver_is_named_with_both_versions_and_a_missing_one_is_left_to_the_count(monkeypatch):
    with pytest.raises(JobError, match=rf"cannot start CUDA 13\.0.*found version 12040.*580.*{OLDER_IMAGE}") as error:
        start_cuda(monkeypatch, OLD_DRIVER)
    assert error.value.failure.reason == "DeviceError"

    start_cuda(monkeypatch, "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(JobError, match="sees 0 of the 1 needed"):
        gpu_support.check_count(1)


def test_job_that_asks_for_gpus_does_not_train_on_deepspeeds_cpu_accelerator(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(gpu_support, "get_accelerator", lambda: SimpleNamespace(device_name=lambda: "cpu"))
    with pytest.raises(JobError, match="DS_ACCELERATOR keeps DeepSpeed on cpu"):
        gpu_support.check_count(1)


@pytest.mark.parametrize(
    ("capability", "built_for", "remedy"),
    [
        ((7, 5), CUDA_13, None),
        ((8, 9), CUDA_13, None),
        ((10, 3), CUDA_13, None),
        ((9, 0), ["sm_90a"], None),
        ((12, 0), ["sm_90", "compute_90"], None),
        ((9, 4), ["gfx942"], None),
        ((7, 0), [*CUDA_13, "compute_120"], OLDER_IMAGE),
        ((12, 0), ["sm_70", "sm_90"], "a later CUDA"),
    ],
)
def test_gpu_is_refused_only_if_torch_has_no_kernels_for_it(capability, built_for, remedy):
    if remedy is None:
        assert gpu_support.check_architecture(capability, built_for) is None
    else:
        with pytest.raises(JobError, match=rf"capability {capability[0]}\.{capability[1]}.*{remedy}"):
            gpu_support.check_architecture(capability, built_for)


def test_flight_records_are_asked_of_live_ranks_only_and_kept_only_when_whole(work, tmp_path):
    job, variables = job_config(work, tmp_path / "out"), flight_record.variables(Workdir(tmp_path))
    pipes, files = variables["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"], variables["TORCH_FR_DUMP_TEMP_FILE"]
    # Rank 0 listens as torch does, rank 1 has died, and rank 2 has made no pipe.
    for rank in range(2):
        os.mkfifo(f"{pipes}{rank}.pipe")
    records, record = flight_record.FlightRecords(variables), pickle.dumps({"entries": [1]})
    with os.fdopen(os.open(f"{pipes}0.pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as listener:
        assert records.request(range(3)) == [0] and listener.read()

    for rank, content in enumerate((record, record[:-3])):
        (tmp_path / f"{files}{rank}").write_bytes(content)
    assert records.are_written([0]) and not records.are_written([0, 1])
    with closing(Guard(job, threading.Event())):
        records.keep(job, range(3))
    assert {file.name: file.read_bytes() for file in (tmp_path / "out/logs").iterdir()} == {
        "attempt-1-nccl-rank-0": record
    }
