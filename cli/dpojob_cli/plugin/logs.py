"""`kubectl dpo logs`: one rank's pod in each attempt, in order. The log goes to stdout, and all else to stderr."""

import time
from functools import partial

from dpojob_api.schema import Json
from dpojob_cli.plugin.cluster import Cluster, ClusterError
from dpojob_cli.plugin.job import POLL_SECONDS, Job, patiently
from dpojob_cli.plugin.pod_log import PodLog
from dpojob_cli.terminal import note, say
from dpojob_operator.names import ATTEMPT_LABEL, CONTAINER, UID_LABEL

INDEX_LABEL = "batch.kubernetes.io/job-completion-index"
_LAST_TRIES = 3


def _index(job: Job, rank: int) -> int:
    workers = job.spec["workers"]
    each: int = workers.get("processesPerReplica") or workers["gpusPerReplica"] or 1
    if rank >= (ranks := each * workers["replicas"]):
        raise ClusterError(f'The DPOJob "{job.name}" has no rank {rank}. Its last is {ranks - 1}.')
    return rank // each


def _state(pod: Json) -> Json:
    containers = pod.get("status", {}).get("containerStatuses", ())
    return next((container.get("state", {}) for container in containers if container["name"] == CONTAINER), {})


def _started_pods(cluster: Cluster, job: Job, index: int) -> dict[int, Json]:
    """The pods with this index that have a log, by attempt."""
    found = cluster.pods({UID_LABEL: job.metadata["uid"], INDEX_LABEL: str(index)})
    started = (pod for pod in found if _state(pod).keys() & {"running", "terminated"})
    return {int(pod["metadata"]["labels"][ATTEMPT_LABEL]): pod for pod in started}


def _kept(job: Job) -> str:
    return f"An attempt that did not finish leaves its last lines in {job.spec['output']['destination']}/logs."


def _is_left_behind(job: Job, attempt: int) -> bool:
    return job.is_over or bool(job.history and job.history.attempts and job.history.attempt.number > attempt)


def _print(cluster: Cluster, job: Job, rank: int) -> int:
    pods, code = _started_pods(cluster, job, _index(job, rank)), 0
    if not pods:
        ran = job.history and any(attempt.running_time for attempt in job.history.attempts)
        advice = [_kept(job)] * bool(ran) + ["Add -f to wait for one."] * (not job.is_over)
        phase = job.status.phase or "new"
        raise ClusterError(
            " ".join([f'The DPOJob "{job.name}" is {phase}, and no pod has a log of rank {rank}.', *advice])
        )
    for attempt, pod in sorted(pods.items()):
        log = PodLog(cluster, _announce(attempt, pod))
        try:
            for line in log.read(follow=False):
                say(line)
        except ClusterError as error:
            note(f"error: {error}")
            code = 1
        for line in log.rest():
            say(line)
    return code


def _announce(attempt: int, pod: Json) -> str:
    note(f"--- Attempt {attempt}, pod {pod['metadata']['name']}")
    return str(pod["metadata"]["name"])


def _follow_pod(cluster: Cluster, job: Job, index: int, attempt: int, first: Json) -> None:
    """Prints one pod's log until the pod has ended.

    A connection can end at any time, so the log is whole only after a read that began once the pod had ended.
    """
    pod: Json | None = first
    log, tries, complained = PodLog(cluster, _announce(attempt, first)), 0, False
    while pod:
        # A pod on a dead node never ends.
        is_last = "terminated" in _state(pod) or _is_left_behind(job, attempt)
        try:
            for line in log.read(follow=True):
                say(line)
            if is_last:
                break
        except ClusterError as error:
            if error.code in (401, 403):
                raise
            # A timeout may only mean that the pod is quiet, and a pod that is being deleted loses its log first.
            expected = error.code is None or (log.has_begun and "deletionTimestamp" in pod["metadata"])
            tries += is_last
            if tries == _LAST_TRIES:
                note(f"--- The rest of this log cannot be read. {error}. {_kept(job)}")
                break
            if not (expected or complained or error.code == 404):
                note(f"--- {error}. Trying again.")
                complained = True
        time.sleep(POLL_SECONDS)
        job = job.again(cluster)
        pod = patiently(partial(_started_pods, cluster, job, index)).get(attempt)
    for line in log.rest():
        say(line)


def _follow(cluster: Cluster, job: Job, rank: int) -> int:
    done, said = 0, None
    while True:
        # The job is read before its pods, so that a job that is over has no pod still to come.
        index = _index(job, rank)
        pods = patiently(partial(_started_pods, cluster, job, index))
        attempt = min((number for number in pods if number > done), default=None)
        for earlier in job.history.attempts if job.history else ():
            if (
                earlier.running_time
                and (attempt or earlier.end_time)
                and done < earlier.number < (attempt or earlier.number + 1)
            ):
                note(f"--- Attempt {earlier.number} has no pod of rank {rank} any more. {_kept(job)}")
                done = earlier.number
        if attempt:
            _follow_pod(cluster, job, index, attempt, pods[attempt])
            done = attempt
        else:
            state = f"{job.status.phase}: {job.status.message}" if job.status.phase else "Waiting for the operator."
            if state != said and job.status.phase != "Running":
                note(f"--- {state}")
            if job.is_over:
                return job.exit_code
            said = state
            time.sleep(POLL_SECONDS)
        job = job.again(cluster)


def show(cluster: Cluster, name: str, rank: int, *, follow: bool) -> int:
    return (_follow if follow else _print)(cluster, Job.of(cluster.job(name)), rank)
