"""A rank's device, its memory, its backend and its default precision."""

import contextlib
import socket
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.status.failures import CARRY_ON, JobError, Reason
from dpojob_trainer.distributed import gpu_support
from dpojob_trainer.distributed.allocator import configure_allocators
from dpojob_trainer.distributed.coordinator import Coordinator
from dpojob_trainer.distributed.threads import keep_openmp_for_this_thread
from dpojob_trainer.runtime import heartbeat

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# A container's own, under cgroup v2 and v1.
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Device:
    """Where a rank computes, and in which precision."""

    where: torch.device
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def is_gpu(self) -> bool:
        return self.where.type == "cuda"

    def on_any_rank(self, *flags: bool) -> list[bool]:
        """For each flag, whether it holds on any rank. Collective."""
        votes = torch.tensor(flags, dtype=torch.float32, device=self.where)
        dist.all_reduce(votes)
        return [count > 0 for count in votes.tolist()]

    def free_bytes(self, ranks_here: int) -> int:
        """What this rank can still take, if the others on its machine take as much."""
        if self.is_gpu:
            return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        free: int = psutil.virtual_memory().available // ranks_here
        for file in _MEMORY_LIMITS:
            with contextlib.suppress(OSError, ValueError):
                free = min(free, int(file.read_text()) // ranks_here - psutil.Process().memory_info().rss)
        return free

    def total_bytes(self, ranks_here: int) -> int:
        """This rank's share of all the memory, which is the same in every attempt."""
        if self.is_gpu:
            return int(torch.cuda.get_device_properties(self.where).total_memory)
        total: int = psutil.virtual_memory().total
        for file in _MEMORY_LIMITS:
            with contextlib.suppress(OSError, ValueError):
                total = min(total, int(file.read_text()))
        return total // ranks_here

    def describe(self) -> str:
        return f"{torch.cuda.get_device_name(self.where) if self.is_gpu else 'CPU'} in {self.precision}"


def precision_of(job: JobConfig, *, has_bf16_gpu: bool) -> str:
    asked = job.spec.training.precision
    return asked if asked != "auto" else "bf16" if has_bf16_gpu else "fp32"


def _claim_gpu(job: JobConfig, local_rank: int) -> Device:
    configure_allocators()
    # Outside Kubernetes, the node is this machine. Whatever fails from here on names it, and the GPU.
    heartbeat.note(node=heartbeat.current().node or socket.gethostname())
    gpu_support.check_driver()
    gpu_support.check_count(job.resolved.processes_per_replica)
    properties = torch.cuda.get_device_properties(local_rank)
    # A container numbers its GPUs from 0, so only the UUID finds this one on the node.
    heartbeat.note(gpu=f"GPU {local_rank} ({properties.name}, GPU-{properties.uuid})")
    gpu_support.check_architecture((properties.major, properties.minor), torch.cuda.get_arch_list())
    torch.cuda.set_device(local_rank)
    # cuDNN's attention plans anew for each length, and every pair has lengths of its own.
    torch.backends.cuda.enable_cudnn_sdp(False)
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    precision = job.spec.training.precision
    if precision == "bf16" and not has_bf16:
        message = "training.precision is bf16, which this GPU does not have. Use fp16 or fp32."
        raise JobError(Reason.BAD_SPEC, f"{message} {CARRY_ON}")
    return Device(torch.device("cuda", local_rank), precision_of(job, has_bf16_gpu=has_bf16))


def _use_cpu(job: JobConfig) -> Device:
    precision = job.spec.training.precision
    if precision == "fp16" and not get_accelerator().is_fp16_supported():
        message = "training.precision is fp16, which this CPU does not have. Use bf16 or fp32."
        raise JobError(Reason.BAD_SPEC, f"{message} {CARRY_ON}")
    keep_openmp_for_this_thread()
    return Device(torch.device("cpu"), precision_of(job, has_bf16_gpu=False))


def claim_device(job: JobConfig, local_rank: int) -> Device:
    """Checks this rank's GPU or CPU, and sets torch up for it."""
    return _claim_gpu(job, local_rank) if job.on_gpus else _use_cpu(job)


def join_process_group(job: JobConfig, coordinator: Coordinator) -> Device:
    """Claims the device, and starts NCCL or gloo on it."""
    device = claim_device(job, coordinator.local_rank)
    backend = "nccl" if device.is_gpu else "gloo"
    timeout = timedelta(seconds=job.spec.timeouts.collective_seconds)
    dist.init_process_group(
        backend,
        store=dist.PrefixStore("groups", coordinator.store),
        rank=coordinator.rank,
        world_size=coordinator.size,
        timeout=timeout,
        device_id=device.where if device.is_gpu else None,
    )
    return device
