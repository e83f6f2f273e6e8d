"""From what was observed of an open attempt to how it stands. No I/O."""

from dataclasses import dataclass, field
from datetime import datetime

from dpojob_api.lifecycle.history import Attempt, Waiting
from dpojob_api.schema import Json
from dpojob_api.spec.spec import Spec
from dpojob_api.status.failures import Failure, Reason, root_cause
from dpojob_api.status.status import Phase
from dpojob_operator import pods


@dataclass(frozen=True)
class Observed:
    job: Json | None = None
    pods: list[Json] = field(default_factory=list)
    """Of the open attempt or, where none is, of all."""
    obstacle: Waiting | None = None
    """What only the API server's answer or an Event tells."""
    failure: Failure | None = None
    """Why the attempt's objects can never be created."""
    heartbeat: datetime | None = None
    """What the trainer says. It can only keep a pod from being taken for frozen."""
    is_outdated: bool = False
    """The spec has changed since the open attempt began."""
    default_image: str | None = None
    """The trainer image that a new job would get."""


@dataclass(frozen=True)
class Ending:
    failure: Failure | None
    abandoned: bool = False


def _preempted(message: str, pod: Json | None = None) -> Failure:
    return Failure(reason=Reason.PREEMPTED, message=message, pod=pod["metadata"]["name"] if pod else None)


def _seconds_since(time: datetime, now: datetime) -> float:
    return (now - time).total_seconds()


def patience(spec: Spec, job: Json, now: datetime) -> float | None:
    """How much longer a doomed Job's pods get. One on a dead node never ends, and nor then does the Job."""
    if pods.condition(job, "Failed"):
        return 0
    if doomed := pods.condition(job, "FailureTarget"):
        waited = _seconds_since(datetime.fromisoformat(doomed["lastTransitionTime"]), now)
        return max(0, spec.timeouts.dead_node_seconds - waited)
    return None


def quietest(spec: Spec, observed: Observed, now: datetime) -> tuple[float, str] | None:
    """The seconds until a pod that does not answer is taken for frozen, and its name."""
    left = []
    for pod in observed.pods:
        if silence := pods.silent_since(pod):
            since, answered = silence
            limit = spec.timeouts.stall_seconds if answered else spec.timeouts.startup_seconds
            # The kubelet may be the one that is silent, while training goes on.
            last_sign = max(since, observed.heartbeat or since)
            left.append((min(limit, limit - _seconds_since(last_sign, now)), pod["metadata"]["name"]))
    return min(left, default=None)


def ending(spec: Spec, attempt: Attempt, observed: Observed, now: datetime) -> Ending | None:
    """The first failure decides. When one pod fails, the Job controller stops the rest, and that is no preemption."""
    job = observed.job
    if observed.failure:
        return Ending(observed.failure, abandoned=True)
    if job is None:
        message = "The Job was deleted before it finished. To stop a DPOJob, suspend or delete the DPOJob itself."
        return Ending(Failure(reason=Reason.JOB_DELETED, message=message), abandoned=True) if attempt.job_uid else None
    if pods.condition(job, "Complete"):
        return Ending(None)
    failed = [(pod, found) for pod in sorted(observed.pods, key=pods.ending_order) if (found := pods.failure(pod))]
    for pod, failure in failed:
        if not failure.is_echo or pods.was_taken(pod):
            return Ending(failure, abandoned=failure.is_echo)
    cause = root_cause(cause for _, cause in failed)
    if job["spec"].get("suspend") and (attempt.queued is False or observed.pods):
        return Ending(_preempted("The Job was suspended from outside, as Kueue does to preempt it."), abandoned=True)
    if all(pods.is_deleted(pod) for pod, _ in failed):
        if deleted := min(filter(pods.is_deleted, observed.pods), key=pods.deletion_order, default=None):
            return Ending(_preempted("A pod was deleted, as by a drain or a preemption.", deleted), abandoned=True)
        if attempt.running_time and len(observed.pods) < job["spec"]["completions"]:
            return Ending(_preempted("A pod was deleted or lost before it finished."), abandoned=True)
    # After an echo, a pod that is still ending may yet give the cause.
    if (cause and all(map(pods.has_ended, observed.pods))) or patience(spec, job, now) == 0:
        return Ending(cause or _preempted("A pod was deleted or lost before it finished."))
    if not cause and (quiet := quietest(spec, observed, now)) and quiet[0] <= 0:
        message = (
            f"Pod {quiet[1]} has not answered for timeouts.stallSeconds: it is frozen, or its node is. Check the node."
        )
        return Ending(Failure(reason=Reason.STALLED, message=message, pod=quiet[1]), abandoned=True)
    return None


def waiting(spec: Spec, observed: Observed) -> Waiting | None:
    """Why not every trainer has started yet."""
    replicas = spec.workers.replicas
    if observed.job and observed.job["spec"].get("suspend"):
        return Waiting(phase=Phase.QUEUED, reason="Queued", message="Waiting for Kueue to admit the Job.")
    if obstacles := list(filter(None, [*map(pods.obstacle, observed.pods), observed.obstacle])):
        return min(obstacles, key=lambda obstacle: obstacle.phase != Phase.PENDING)
    if sum(bool(pod["spec"].get("nodeName")) for pod in observed.pods) < replicas:
        return Waiting(phase=Phase.PENDING, reason="Scheduling", message="Waiting for every pod to get a node.")
    if sum(map(pods.has_started, observed.pods)) < replicas:
        return Waiting(phase=Phase.STARTING, reason="Starting", message="Waiting for every trainer to start.")
    return None


def out_of_time(spec: Spec, why: Waiting) -> Failure:
    message = f"Not running after timeouts.startupSeconds ({spec.timeouts.startup_seconds}). {why.message}"
    if why.reason in set(Reason):
        return Failure(reason=why.reason, message=message)
    # The attempt's pods are removed, and their Events stay.
    remedy = "See the pods' Events with kubectl get events, or raise timeouts.startupSeconds."
    return Failure(reason=Reason.STARTUP_TIMEOUT, message=f"{message} {remedy}")
