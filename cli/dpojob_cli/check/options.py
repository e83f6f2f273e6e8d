"""The command line of `check`. It imports nothing slow."""

import argparse
from pathlib import Path
from typing import Any

_LEAST_SECONDS, _MOST_SECONDS = 10, 86400


def _seconds(text: str) -> int:
    if not (text.isdecimal() and _LEAST_SECONDS <= int(text) <= _MOST_SECONDS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from {_LEAST_SECONDS} to {_MOST_SECONDS}")
    return int(text)


def add_check(commands: Any) -> argparse.ArgumentParser:
    check: argparse.ArgumentParser = commands.add_parser(
        "check",
        help="try this machine, or a set of pods, before a job runs there",
        description="Try the devices, the kernels, the network and the destination, and name a slow or failing rank. "
        "dpojob check tries this machine. kubectl dpo check, or any of the cluster's flags, tries pods. "
        "Exits 0 if it finds no problem, 1 if it does, and 2 for a bad spec.",
    )
    add = check.add_argument
    add("file", type=Path, nargs="?", metavar="FILE", help="a DPOJob in YAML, whose workers and destination to try")
    add("--replicas", type=int, metavar="N", help="the number of pods; default: FILE's, or 1")
    add(
        "--gpus-per-replica",
        type=int,
        metavar="N",
        help="GPUs in each pod, or 0 for CPUs; default: FILE's, or all of this machine's, or 1 on a cluster",
    )
    add(
        "--timeout",
        type=_seconds,
        default=120,
        metavar="SECONDS",
        help="how long to wait for a rank that makes no progress, or a pod that cannot start; default: 120",
    )
    add("--json", action="store_true", help="print the report as JSON")
    return check
