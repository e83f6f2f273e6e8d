"""From the ranks' measurements to problems and warnings. No I/O."""

import json
import re
from collections import Counter
from collections.abc import Iterator

from dpojob_api.schema import Json, Record
from dpojob_api.spec.spec import Spec
from dpojob_cli.check.finding import Finding, grouped
from dpojob_trainer.preflight.report import NO_DESTINATION, RankReport, Stage, Transport, slow_below

_Remark = tuple[bool, RankReport, str, str]
"""Whether it is a problem or only a warning, the rank, the check and the message."""
_PROBLEM, _WARNING = True, False

_LEAST_SHARED_MEMORY = 256 * 2**20
_LEAST_LOCKED_MEMORY = 2**30
_SLOW_LINK = 1 / 3
_SLOW_MEGABYTES_PER_SECOND = 50
_RDMA_RESOURCE = re.compile(r"rdma|infiniband|roce|mlnx|mellanox|/efa$|/ib\b", re.IGNORECASE)


class Report(Record):
    """The outcome of a check, as `--json` prints it."""

    ok: bool
    seconds: float
    destination: str | None
    problems: list[Finding]
    warnings: list[Finding]
    ranks: list[RankReport]

    def to_json(self) -> Json:
        """The report without the counters by which the ranks show progress."""
        counters = {"ranks": {"__all__": {"step", "beat", "modules", "lost_a_peer"}}}
        # Through text, which turns a kernel's error of NaN into null.
        report: Json = json.loads(self.model_dump_json(by_alias=True, exclude_none=True, exclude=counters))
        return report


def _errors(reports: list[RankReport]) -> Iterator[_Remark]:
    for report in reports:
        yield from ((_PROBLEM, report, stage, message) for stage, message in report.errors.items())
        for kernel in report.kernels:
            if kernel.problem:
                yield _PROBLEM, report, Stage.KERNELS, f"The kernel for {kernel.name} failed: {kernel.problem}"
        if report.failure and report.transport and report.transport.complaints:
            yield _WARNING, report, "transport", f"NCCL's log says: {'; '.join(report.transport.complaints)}."


def _versions(reports: list[RankReport]) -> Iterator[_Remark]:
    """Ranks whose versions differ. Drivers may, but different libraries mean that one tag stands for two images."""
    for name in dict.fromkeys(name for report in reports for name in report.versions):
        usual = Counter(report.versions[name] for report in reports if name in report.versions).most_common(1)[0][0]
        remedy = "" if name == "driver" else " Name the image by its digest, so that every node runs the same one."
        for report in reports:
            if (own := report.versions.get(name, usual)) != usual:
                yield name != "driver", report, "versions", f"Has {name} {own}, while others have {usual}.{remedy}"


def _matmul(spec: Spec, reports: list[RankReport]) -> Iterator[_Remark]:
    on_gpus = spec.workers.gpus_per_replica > 0
    fastest = max((report.matmul.tflops for report in reports if report.matmul), default=0)
    cause = "Check the GPU's model, clocks, power limit and temperature" if on_gpus else "Check its CPU limit"
    for report in reports:
        if not report.matmul:
            continue
        if (rate := max(report.matmul.tflops, report.matmul.tflops_on_retry or 0)) < slow_below(
            fastest, on_gpus=on_gpus
        ):
            message = f"Slow: its matmuls run at {rate / fastest:.0%} of the fastest rank's rate, and every step would "
            yield _PROBLEM, report, Stage.MATMUL, f"{message}wait for it. {cause}, and what else runs on the node."


def _links(reports: list[RankReport]) -> Iterator[_Remark]:
    """Slow links between nodes. A rank with both of its links slow is the cause, and its neighbours are not."""
    nodes = {report.rank: report.node for report in reports}
    rates = {
        (report.rank, report.link.to_rank): report.link.gigabytes_per_second
        for report in reports
        if report.link and nodes.get(report.link.to_rank) != report.node
    }
    # One bad node in three slows two links in three.
    usual = sorted(rates.values())[len(rates) * 2 // 3] if rates else 0
    slow = {ends: rate for ends, rate in rates.items() if rate < usual * _SLOW_LINK}
    causes = {rank for rank, count in Counter(rank for ends in slow for rank in ends).items() if count == 2}
    for report in reports:
        own = {ends: rate for ends, rate in slow.items() if report.rank in ends}
        if report.rank in causes:
            message = f"Slow: its links to other nodes run at {max(own.values()) / usual:.0%} of the usual bandwidth."
            yield _PROBLEM, report, Stage.LINKS, f"{message} Check the node's network adapter and its cable."
        elif own and causes.isdisjoint(ends := next(iter(own))) and ends[0] == report.rank:
            message = f"Its link to node {nodes.get(ends[1])} runs at {own[ends] / usual:.0%} of the usual bandwidth."
            yield _WARNING, report, Stage.LINKS, f"{message} Check that the two are in one zone."


def _uses_tcp(transport: Transport) -> bool:
    """Whether NCCL uses TCP. libfabric keeps its name in the routes even when it has fallen back to TCP."""
    on_libfabric = any("libfabric" in route.lower() for route in transport.routes)
    return any(route.startswith("NET/Socket") for route in transport.routes) or (
        on_libfabric and (transport.provider or "").lower() in ("tcp", "sockets")
    )


def _transport(spec: Spec, report: RankReport) -> Iterator[_Remark]:
    transport, rdma = report.transport, report.rdma
    if not (transport and rdma):
        return
    if rdma.in_pod and spec.workers.replicas > 1 and (rdma.locked_memory_bytes or 2**63) < _LEAST_LOCKED_MEMORY:
        message = f"Locked memory is limited to {(rdma.locked_memory_bytes or 0) >> 10:,} KiB, and RDMA needs far more."
        yield _WARNING, report, "transport", f"{message} Set LimitMEMLOCK=infinity for the container runtime."
    if report.collectives and not transport.routes:
        yield _WARNING, report, "transport", "NCCL's log names no route, so a fallback to TCP would not show."
    if not _uses_tcp(transport):
        return
    resources = spec.workers.resources.to_json() if spec.workers.resources else {}
    asked_for = any(_RDMA_RESOURCE.search(name) for amounts in resources.values() for name in amounts)
    if rdma.turned_off_by:
        yield _WARNING, report, "transport", f"NCCL uses TCP between nodes, because {rdma.turned_off_by} is set."
    elif asked_for or (rdma.in_pod and rdma.on_node):
        said = f" Its log says: {'; '.join(transport.complaints)}." * bool(transport.complaints)
        remedy = "Check the adapter's port, and that the image has libibverbs, or for EFA libfabric and aws-ofi-nccl."
        yield _PROBLEM, report, "transport", f"NCCL fell back from InfiniBand or EFA to TCP.{said} {remedy}"
    elif rdma.on_node:
        message = f"NCCL uses TCP, though the node has InfiniBand or EFA ({', '.join(rdma.on_node)})."
        yield _WARNING, report, "transport", f"{message} Ask for its device plugin's resource in workers.resources."
    else:
        message = "NCCL uses TCP between nodes, as there is no InfiniBand or EFA. Sharding across them will be slow."
        yield _WARNING, report, "transport", message


def _storage(spec: Spec, report: RankReport) -> Iterator[_Remark]:
    """A small /dev/shm or a slow destination.

    These matter for GPUs only: gloo does not use /dev/shm, and a model for CPUs has small checkpoints.
    """
    free = report.shared_memory.free_bytes if report.shared_memory else None
    if free is not None and free < _LEAST_SHARED_MEMORY:
        message = f"/dev/shm has {free >> 20} MiB free, too little for NCCL between the GPUs of one node."
        remedy = "Mount no smaller one with workers.podTemplate, and give Docker --shm-size=8g."
        is_needed = (spec.workers.processes_per_replica or spec.workers.gpus_per_replica) > 1
        yield is_needed, report, Stage.SHARED_MEMORY, f"{message} {remedy}"
    rate = report.destination.write_megabytes_per_second if report.destination else None
    if rate and rate < _SLOW_MEGABYTES_PER_SECOND:
        message = f"The destination takes {rate:.1f} MB/s, so each 10 GB of a checkpoint take {1e4 / rate:,.0f} s."
        yield _WARNING, report, Stage.DESTINATION, f"{message} Use faster storage, or raise timeouts.shutdownSeconds."


def judge(spec: Spec, reports: list[RankReport], failures: list[Finding], *, seconds: float) -> Report:
    """The report that follows from the ranks' measurements and the monitor's `failures`."""
    remarks = [*_errors(reports), *_versions(reports), *_matmul(spec, reports), *_links(reports)]
    for report in reports if spec.workers.gpus_per_replica else ():
        remarks += [*_transport(spec, report), *_storage(spec, report)]
    problems = [*failures, *grouped(remark[1:] for remark in remarks if remark[0])]
    return Report(
        ok=not problems,
        seconds=round(seconds, 1),
        destination=None if spec.output.destination == NO_DESTINATION else spec.output.destination,
        problems=problems,
        warnings=grouped(remark[1:] for remark in remarks if not remark[0]),
        ranks=reports,
    )
