"""The steps of a check that are the same on this machine and on a cluster."""

import argparse
import signal
import time
from pathlib import Path
from typing import Protocol

from dpojob_api import API_VERSION, KIND
from dpojob_api.schema import Json
from dpojob_api.spec.manifest import ManifestError, parse
from dpojob_api.spec.resource import DPOJob
from dpojob_cli.assignments import load_job
from dpojob_cli.check.monitor import CheckMonitor
from dpojob_cli.check.text import describe
from dpojob_cli.check.verdict import judge
from dpojob_cli.terminal import note, show, show_json
from dpojob_trainer.preflight.report import NO_DESTINATION


class Place(Protocol):
    """Where the ranks run."""

    def default_workers(self, replicas: int, gpus_per_replica: int | None) -> Json:
        """`spec.workers` for a check without a FILE."""

    def run(self, job: DPOJob, base: Path, monitor: CheckMonitor) -> None:
        """Runs the ranks and passes their lines to the monitor, until the check is over. Leaves nothing behind."""


def _without_a_file(workers: Json) -> Json:
    spec = {
        "model": {"source": "unused"},
        "data": {"train": {"source": "unused.jsonl"}},
        "workers": workers,
        "output": {"destination": NO_DESTINATION},
    }
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "dpojob"}, "spec": spec}


def _job_to_check(options: argparse.Namespace, place: Place) -> DPOJob:
    if options.file:
        document = load_job(options.file, options.set).model_dump(mode="json", by_alias=True, exclude_unset=True)
    elif options.set:
        raise ManifestError("--set changes the spec in FILE. Give a FILE, or leave --set out")
    else:
        document = _without_a_file(place.default_workers(options.replicas or 1, options.gpus_per_replica))
    spec, flags = document["spec"], {"replicas": options.replicas, "gpusPerReplica": options.gpus_per_replica}
    spec["workers"] |= {field: value for field, value in flags.items() if value is not None}
    # The check shares no rows, and may have another number of ranks than the job.
    (spec.get("training") or {}).pop("sequenceParallel", None)
    # The ranks' own time limits follow from this one.
    spec["timeouts"] = spec.get("timeouts", {}) | {"stallSeconds": options.timeout}
    return parse(document)


def check(options: argparse.Namespace, place: Place) -> int:
    """Runs a check, prints its report, and returns the exit code."""
    start = time.monotonic()
    endings = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in endings:
            signal.signal(number, signal.default_int_handler)
        job = _job_to_check(options, place)
        monitor = CheckMonitor(job.spec)
        place.run(job, options.file.absolute().parent if options.file else Path.cwd(), monitor)
    except ManifestError as error:
        for line in error.lines(options.file or "error"):
            note(line)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        for number in endings:
            signal.signal(number, signal.SIG_DFL)
    report = judge(job.spec, monitor.reports, monitor.findings(), seconds=time.monotonic() - start)
    if options.json:
        show_json(report.to_json())
    else:
        show(describe(report))
    return 0 if report.ok else 1
