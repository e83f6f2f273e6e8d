"""From what was observed of an attempt to what is true of the DPOJob. No I/O."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from dpojob_api.failures import Failure, Reason, root_cause
from dpojob_api.history import History, Waiting
from dpojob_api.schema import Json
from dpojob_api.spec import Spec
from dpojob_api.status import Phase
from dpojob_operator import pods

_KUBELET_SECONDS = 30
_POD_GONE = Failure(reason=Reason.PREEMPTED, message="A pod was deleted or lost before it finished. Run the job again.")


@dataclass(frozen=True)
class Observed:
    job: Json | None = None
    pods: list[Json] = field(default_factory=list)
    refusal: str | None = None
    """Why an object cannot be created yet."""
    failure: Failure | None = None
    """Why it never can."""


@dataclass(frozen=True)
class Decision:
    history: History
    waiting: Waiting | None = None
    look_again: float | None = None
    """Seconds until the next look, for what no watch would report."""


def _waiting(spec: Spec, observed: Observed) -> Waiting | None:
    replicas = spec.workers.replicas
    if observed.refusal:
        return Waiting(phase=Phase.PENDING, reason=Reason.REJECTED, message=observed.refusal)
    if obstacles := list(filter(None, map(pods.obstacle, observed.pods))):
        return min(obstacles, key=lambda it: it.phase != Phase.PENDING)
    if sum(bool(it["spec"].get("nodeName")) for it in observed.pods) < replicas:
        return Waiting(phase=Phase.PENDING, reason="Scheduling", message="Waiting for every pod to get a node.")
    if sum(map(pods.has_started, observed.pods)) < replicas:
        return Waiting(phase=Phase.STARTING, reason="Starting", message="Waiting for every trainer to start.")
    return None


def _seconds_to_end(spec: Spec, job: Json, now: datetime) -> float | None:
    """How much longer a doomed Job's pods get. One on a dead node never ends, and nor then does the Job."""
    if pods.condition(job, "Failed"):
        return 0
    if doomed := pods.condition(job, "FailureTarget"):
        waited = now - datetime.fromisoformat(doomed["lastTransitionTime"])
        return max(0, spec.timeouts.grace_seconds + _KUBELET_SECONDS - waited.total_seconds())
    return None


def _out_of_time(spec: Spec, waiting: Waiting) -> Failure:
    reason = waiting.reason if waiting.reason in set(Reason) else Reason.STARTUP_TIMEOUT
    message = f"Not running after timeouts.startupSeconds ({spec.timeouts.startup_seconds}). {waiting.message}"
    return Failure(reason=reason, message=message).brief()


def decide(spec: Spec, history: History, observed: Observed, now: datetime) -> Decision:
    """For an attempt that has not ended."""
    attempt, job, patience = history.attempt, observed.job, None
    if observed.failure:
        return Decision(history.noting(end_time=now, failure=observed.failure.brief()))
    if job is None and attempt.job_uid:
        message = "The Job was deleted before it finished. Delete the DPOJob and apply it again."
        return Decision(history.noting(end_time=now, failure=Failure(reason=Reason.JOB_DELETED, message=message)))
    if job:
        history = history.noting(job_uid=job["metadata"]["uid"])
        if pods.condition(job, "Complete"):
            return Decision(history.noting(end_time=now))
        cause, patience = root_cause(filter(None, map(pods.failure, observed.pods))), _seconds_to_end(spec, job, now)
        # After an echo, a pod that is still ending may yet give the cause.
        if (cause and not cause.is_echo) or patience == 0:
            return Decision(history.noting(end_time=now, failure=cause or _POD_GONE))

    waiting = None if attempt.running_time else _waiting(spec, observed)
    if waiting is None:
        return Decision(history.noting(running_time=attempt.running_time or now), look_again=patience)
    left = (attempt.start_time + timedelta(seconds=spec.timeouts.startup_seconds) - now).total_seconds()
    if left <= 0:
        return Decision(history.noting(end_time=now, failure=_out_of_time(spec, waiting), abandoned=True))
    if len(observed.pods) < spec.workers.replicas:
        # A refusal changes nothing that is watched. Look often at first, and then less.
        left = min(left, max(1, min(30, (now - attempt.start_time).total_seconds() / 2)))
    return Decision(history, waiting, min(left, patience or left))
