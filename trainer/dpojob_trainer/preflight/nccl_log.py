"""Reads from NCCL's own log which way its data went. NCCL has no call that tells."""

import os
import re
from pathlib import Path

from dpojob_trainer.preflight.report import Transport

_ROUTE = re.compile(r"NCCL INFO Channel .* via (?:(NET/[^/\n]+)/\d+(?:\(\d+\))?(/GDRDMA)?|(P2P|SHM|COLLNET)\b)")
_VERSION = re.compile(r"NCCL version (\S+)")
_PROVIDER = re.compile(r"NET/OFI Selected provider is (\w+)", re.IGNORECASE)
_COMPLAINT = re.compile(
    r"NCCL WARN (.+)|NCCL INFO (NET/IB : No device found|Failed to open libibverbs.*|NET/OFI No eligible providers.*)"
)
_COMPLAINTS_KEPT = 3


def variables(file: Path) -> dict[str, str]:
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": str(file)}


def parse(log: str) -> Transport:
    """The transport that a log shows.

    Routes come from the channels, because NCCL also names a network on one node, where nothing travels over it.
    """
    routes = {"".join(parts) for parts in _ROUTE.findall(log)}
    complaints = dict.fromkeys("".join(parts).strip(" .")[:200] for parts in _COMPLAINT.findall(log))
    provider, version = _PROVIDER.search(log), _VERSION.search(log)
    return Transport(
        backend="nccl",
        version=version[1] if version else None,
        routes=sorted(routes),
        provider=provider[1] if provider else None,
        complaints=list(complaints)[-_COMPLAINTS_KEPT:],
    )


def read() -> Transport:
    """The transport that this process's log shows so far."""
    file = Path(os.environ["NCCL_DEBUG_FILE"])
    return parse(file.read_text(errors="replace") if file.exists() else "")
