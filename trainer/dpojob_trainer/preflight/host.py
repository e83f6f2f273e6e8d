"""What a rank can learn of its machine without torch."""

import contextlib
import os
import platform
import resource
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from dpojob_trainer.preflight.report import Rdma, Storage

SHARED_MEMORY = Path("/dev/shm")
_PACKAGES = ("dpojob", "deepspeed", "transformers", "triton")
_FOR_TCP = {"NCCL_IB_DISABLE": "1", "NCCL_NET": "socket", "FI_PROVIDER": "tcp"}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def driver_version() -> str | None:
    """The NVIDIA driver's version, from nvidia-smi, which comes with the driver into containers too."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.partition("\n")[0]
    return None


def shared_memory() -> Storage:
    """The free space in /dev/shm. Raises if that cannot be written."""
    with tempfile.TemporaryFile(dir=SHARED_MEMORY, buffering=0) as file:
        file.write(bytes(4096))
    return Storage(free_bytes=shutil.disk_usage(SHARED_MEMORY).free)


def rdma(root: Path = Path("/")) -> Rdma:
    """The state of RDMA on this node and in this pod.

    InfiniBand, RoCE and EFA all show in /sys and /dev. Under /sys, a pod sees the node's adapters.
    """
    active = set()
    for state in root.glob("sys/class/infiniband/*/ports/*/state"):
        with contextlib.suppress(OSError):
            if state.read_text().split()[-1:] == ["ACTIVE"]:
                active.add(state.parents[2].name)
    settings = (
        f"{name}={os.environ[name]}" for name, value in _FOR_TCP.items() if os.getenv(name, "").lower() == value
    )
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return Rdma(
        on_node=sorted(active),
        in_pod=any(root.glob("dev/infiniband/uverbs*")),
        turned_off_by=next(settings, None),
        locked_memory_bytes=None if limit == resource.RLIM_INFINITY else limit,
    )
