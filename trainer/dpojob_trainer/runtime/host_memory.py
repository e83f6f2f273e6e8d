"""The host memory that a process can still take, under each limit that it shares with others."""

import contextlib
import socket
from pathlib import Path, PurePosixPath

import psutil

# By the controller's name, which is empty in cgroup v2: the limits, the usage, and the prefix of the statistics.
_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


def _free_in(cgroup: Path, controller: str) -> int | None:
    """None if the cgroup has no limit. Cached files count as free, because the kernel drops them on demand."""
    limit_files, usage_file, prefix = _FILES[controller]
    with contextlib.suppress(OSError, ValueError):
        limits = [(cgroup / name).read_text().strip() for name in limit_files if (cgroup / name).exists()]
        limit = min(int(text) for text in limits if text != "max")
        free = limit - int((cgroup / usage_file).read_text())
        with contextlib.suppress(OSError, KeyError, ValueError):
            statistics = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
            free += int(statistics[f"{prefix}active_file"]) + int(statistics[f"{prefix}inactive_file"])
        return free
    return None


def free_memory(root: Path = Path("/")) -> dict[str, int]:
    """The free bytes of the machine, and of each cgroup around this process that has a limit.

    Processes that share one of those get the same key for it, even from different containers.
    """
    machine, lines = socket.gethostname(), []
    with contextlib.suppress(OSError):
        machine = (root / "proc/sys/kernel/random/boot_id").read_text().strip()
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    found = {machine: int(psutil.virtual_memory().available)}
    for _, controller, path in (line.split(":", 2) for line in lines):
        # Inside a container, its own cgroup may be mounted as the root.
        own = PurePosixPath(path.lstrip("/"))
        for folder in (own, *own.parents) if controller in _FILES else ():
            cgroup = root / "sys/fs/cgroup" / controller / folder
            if (free := _free_in(cgroup, controller)) is not None:
                found[f"{machine}/{cgroup.stat().st_ino}"] = free
    return found
