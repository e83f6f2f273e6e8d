"""The operator on a real control plane: its latency, its throughput and memory, and what it asks of the API server."""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from datetime import datetime
from pathlib import Path

import psutil
from kubernetes.aio import client, config

from dpojob_api.status.status import now
from dpojob_operator.client import Client, collection, connect
from dpojob_operator.history_store import path_of
from tests.support.kube.audit import is_write, resource
from tests.support.kube.client import CHART
from tests.support.kube.controlplane import ControlPlane
from tests.support.manifests import manifest, overlay
from tests.support.operator_process import Operator
from tests.support.waiting import eventually

LATENCY_SECONDS, RENDER_SECONDS, MEGABYTES = 0.2, 60, 300
IDLE_SECONDS, UPDATES = 10, 3
PROCESSES = ("operator", "kube-apiserver", "etcd", "kube-controller-manager")


async def together(calls):
    slots = asyncio.Semaphore(8)

    async def one(call):
        async with slots:
            await call

    await asyncio.gather(*map(one, calls))


class Bench:
    def __init__(self, plane, operator, api):
        self.plane, self.operator, self.api = plane, operator, api

    def apply(self, namespace, name, **spec):
        return self.api.create(overlay(manifest(name, **spec), {"metadata": {"namespace": namespace}}))

    async def until(self, holds, seconds=600):
        await asyncio.to_thread(eventually, holds, seconds)

    async def made(self, kind, mark, count):
        """When the API server had stored each."""
        times = []

        def enough():
            nonlocal mark
            entries, mark = self.plane.audit.read(mark)
            made = [entry for entry in entries if (entry["verb"], resource(entry)) == ("create", kind)]
            times.extend(entry["stageTimestamp"] for entry in made if entry["responseStatus"]["code"] == 201)
            return len(times) >= count

        await self.until(enough)
        return [datetime.fromisoformat(stamp).timestamp() for stamp in times]

    async def phases(self, **counts):
        def reached():
            time.sleep(0.5)
            return all(self.operator.metric("dpojob_jobs", phase=phase) == count for phase, count in counts.items())

        await self.until(reached)

    async def settle(self):
        """Until the operator has asked nothing for a second, but about its Lease."""

        def quiet():
            mark = self.plane.audit.mark()
            time.sleep(1)
            return all(resource(entry) == "leases" for entry in self.plane.audit.since(mark))

        await self.until(quiet)

    async def latency(self, count):
        seconds = []
        for number in range(count):
            mark, start = self.plane.audit.mark(), time.time()
            await self.apply("few", f"single-{number}")
            seconds.append((await self.made("jobs", mark, 1))[0] - start)
            await asyncio.sleep(0.1)
        return seconds

    async def report(self, pod, phase, state):
        """As a kubelet would."""
        container = {"name": "trainer", "image": "x", "imageID": "x", "ready": True, "restartCount": 0, "state": state}
        path = f"{collection('v1', 'Pod', 'few')}/{pod['metadata']['name']}/status"
        await self.api.patch(path, {"status": {"phase": phase, "containerStatuses": [container]}})

    async def populate(self, running, others):
        """Beside the Pending jobs that `latency` leaves: running, finished and suspended ones."""
        placed = {"podTemplate": {"spec": {"nodeName": "node"}}}
        await together(self.apply("few", f"running-{number}", workers=placed) for number in range(running))
        await together(self.apply("few", f"finished-{number}", workers=placed) for number in range(others))
        await together(
            self.apply("few", f"suspended-{number}", runPolicy={"suspend": True}) for number in range(others)
        )
        await self.phases(Starting=running + others)
        pods = await self.api.items(collection("v1", "Pod", "few"), fieldSelector="spec.nodeName=node")
        await together(self.report(pod, "Running", {"running": {}}) for pod in pods)
        finishing = [pod for pod in pods if pod["metadata"]["name"].startswith("finished")]
        await together(self.report(pod, "Succeeded", {"terminated": {"exitCode": 0}}) for pod in finishing)
        await self.phases(Running=running, Succeeded=others, Suspended=others)
        await self.settle()

    async def progress(self, running):
        """Ends when the operator has seen the last update of every job."""
        for step in range(1, UPDATES + 1):
            training = {"step": step, "heartbeatTime": now().isoformat(), "metrics": {"loss": 1 / step}}
            paths = (f"{path_of('few', f'running-{number}')}/status" for number in range(running))
            await together(self.api.patch(path, {"status": {"training": training}}) for path in paths)
        await self.until(
            lambda: (
                sum(sample.value == UPDATES for sample in self.operator.samples() if sample.name == "dpojob_job_step")
                == running
            )
        )

    async def burst(self, count, namespaces, kind):
        """The seconds until the last has an object of that kind."""
        mark, start = self.plane.audit.mark(), time.time()
        await together(self.apply(f"team-{number % namespaces}", f"job-{number}") for number in range(count))
        return max(await self.made(kind, mark, count)) - start

    def cpu_seconds(self):
        pids = {name: self.plane.process(name).pid for name in PROCESSES}
        return Counter({name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in pids.items()})

    async def requests_during(self, work):
        """What `work` gives, the operator's requests but for its Lease, its renewals, and the CPU seconds spent."""
        mark, before = self.plane.audit.mark(), self.cpu_seconds()
        result = await work
        spent = ", ".join(f"{name} {seconds - before[name]:.1f}" for name, seconds in self.cpu_seconds().items())
        entries = self.plane.audit.since(mark)
        renewals = sum(is_write(entry) for entry in entries if resource(entry) == "leases")
        return result, [entry for entry in entries if resource(entry) != "leases"], renewals, spent

    def peak_megabytes(self):
        lines = Path(f"/proc/{self.operator.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


async def measure(bench, options):
    """Whether every target is met."""
    seconds = await bench.latency(options.singles)
    median = statistics.median(seconds)
    print(f"Apply to Job: {1000 * median:.0f} ms (median of {len(seconds)}), {1000 * max(seconds):.0f} ms at most")

    await bench.populate(options.running, options.singles)
    _, idle, renewals, _ = await bench.requests_during(asyncio.sleep(IDLE_SECONDS))
    print(
        f"{IDLE_SECONDS} s with {options.running} running jobs, and {options.singles} each pending, suspended and "
        f"finished: {sum(map(is_write, idle))} writes in {len(idle)} requests, and {renewals} Lease renewals"
    )
    _, reads, _, cpu = await bench.requests_during(bench.progress(options.running))
    print(f"{UPDATES * options.running} progress updates: {len(reads)} requests of any kind")
    print(f"  CPU seconds: {cpu}")

    # A job's first Event follows its first status.
    kind, what = ("events", "have a status") if options.until_status else ("jobs", "rendered")
    rendered, requests, _, cpu = await bench.requests_during(bench.burst(options.jobs, options.namespaces, kind))
    memory = bench.peak_megabytes()
    print(f"{options.jobs} more DPOJobs: all {what} in {rendered:.1f} s")
    print(f"  peak memory: {memory:.0f} MB")
    print(f"  CPU seconds: {cpu}")
    print(
        f"  by {len(requests)} requests:",
        json.dumps(Counter(f"{request['verb']} {resource(request)}" for request in requests)),
    )
    quiet = not any(map(is_write, idle)) and not reads
    in_time = options.until_status or rendered <= RENDER_SECONDS
    return median < LATENCY_SECONDS and in_time and memory < MEGABYTES and quiet


async def run(plane, operator, options):
    connection = client.Configuration()
    await config.load_kube_config(str(plane.admin.kubeconfig), client_configuration=connection)
    async with connect(connection) as api:
        return await measure(Bench(plane, operator, Client(api)), options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--singles", type=int, default=20, help="DPOJobs applied one at a time")
    parser.add_argument("--running", type=int, default=200, help="DPOJobs that report progress")
    parser.add_argument("--jobs", type=int, default=1000, help="DPOJobs applied at once")
    parser.add_argument("--namespaces", type=int, default=1, help="that those are spread over")
    parser.add_argument("--until-status", action="store_true", help="time those until each has its status too")
    options = parser.parse_args()
    if min(options.singles, options.running, options.jobs, options.namespaces) < 1:
        parser.error("each count must be at least 1")
    with tempfile.TemporaryDirectory(prefix="dpojob-") as name, ControlPlane(Path(name)) as plane:
        kube = plane.admin.new_namespace("dpojob")
        kube.helm("install", "dpojob", CHART, "--set=operator.image=operator,trainer.image=trainer")
        kube("wait", "--for=condition=Established", "crd/dpojobs.dpojob.dev")
        for namespace in ("few", *(f"team-{number}" for number in range(options.namespaces))):
            plane.admin.new_namespace(namespace)
        operator = Operator(plane)
        operator.start()
        eventually(lambda: operator.metric("dpojob_leader") and operator.fetch(f"{operator.health}/healthz"))
        if not asyncio.run(run(plane, operator, options)):
            sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
