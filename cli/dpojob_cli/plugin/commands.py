"""The plugin's part of the command line."""

import argparse
import os
import re
import sys
from typing import Any

from dpojob_cli.terminal import note

COMMANDS = {
    "status": "show a job's progress, curves, attempts and last failure",
    "logs": "print a job's log",
    "suspend": "have a job checkpoint and let its pods go",
    "resume": "let a suspended job go on",
}
_FLAGS = {
    "namespace": (["-n"], "the job's namespace; default: the context's"),
    "context": ([], "the kubeconfig context; default: the current one"),
    "kubeconfig": ([], "the kubeconfig file; default: $KUBECONFIG, or ~/.kube/config"),
}
_UNTIL_THE_END = "until the job ends; exit 0 if it succeeded, and 1 if it failed"


def _name(text: str) -> str:
    if not (match := re.fullmatch(r"(?:dpo(?:jobs?)?(?:\.dpojob\.dev)?/)?([a-z][-a-z0-9]*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of a DPOJob")
    return match[1]


def _rank(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return int(text)


def add_to(parser: argparse.ArgumentParser, commands: Any, check: argparse.ArgumentParser) -> None:
    """Adds the cluster's commands and flags to the parser."""
    added = {
        name: commands.add_parser(name, help=text, description=f"{text.capitalize()}.")
        for name, text in COMMANDS.items()
    }
    for command in added.values():
        command.add_argument("name", type=_name, metavar="NAME", help="a DPOJob on the cluster")
    added["status"].add_argument("-w", "--watch", action="store_true", help=f"keep it up to date {_UNTIL_THE_END}")
    added["logs"].add_argument("-f", "--follow", action="store_true", help=f"follow across restarts {_UNTIL_THE_END}")
    added["logs"].add_argument("--rank", type=_rank, default=0, help="read the pod that runs this rank; default: 0")
    # As with kubectl, these may come before the command or after it.
    for taker in (parser, check, *added.values()):
        for name, (short, text) in _FLAGS.items():
            shown = argparse.SUPPRESS if taker is parser else text
            taker.add_argument(*short, f"--{name}", default=argparse.SUPPRESS, help=shown)


def is_for_a_cluster(options: argparse.Namespace) -> bool:
    return options.command in COMMANDS or any(name in options for name in _FLAGS)


def run(options: argparse.Namespace) -> int:
    flags = {name: getattr(options, name) for name in _FLAGS if name in options}
    if options.command not in (*COMMANDS, "check"):
        note(f"error: {options.command} uses no cluster, so it takes no --{next(iter(flags))}")
        return 2
    if options.command == "check" and options.volume:
        note("error: pods mount the claims themselves, so --volume does not apply on a cluster")
        return 2
    from dpojob_cli.plugin import logs, status, suspension
    from dpojob_cli.plugin.cluster import Cluster, ClusterError

    try:
        cluster = Cluster(**flags)
        if options.command == "check":
            from dpojob_cli.check.command import check
            from dpojob_cli.plugin.check import Pods

            return check(options, Pods(cluster, flags.get("namespace")))
        if options.command == "status":
            return status.show(cluster, options.name, watch=options.watch)
        if options.command == "logs":
            return logs.show(cluster, options.name, options.rank, follow=options.follow)
        return suspension.change(cluster, options.name, suspend=options.command == "suspend")
    except ClusterError as error:
        note(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
