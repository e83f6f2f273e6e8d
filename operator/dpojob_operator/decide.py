"""Decides a job's next state from its history and what was observed, one change at a time. No I/O."""

from dataclasses import dataclass
from datetime import datetime

from dpojob_api.lifecycle import restart
from dpojob_api.lifecycle.history import History, Waiting
from dpojob_api.spec.spec import Spec
from dpojob_api.status.failures import Reason
from dpojob_api.status.status import Phase
from dpojob_operator import attempt, older_jobs, pods
from dpojob_operator.attempt import Observed


@dataclass(frozen=True)
class Decision:
    """The outcome of one reconcile."""

    history: History
    waiting: Waiting | None = None
    requeue_after: float | None = None
    """Seconds until the next reconcile, for what no watch would report."""
    expired: bool = False
    """The DPOJob is to be deleted."""


def _soonest(*seconds: float | None) -> float | None:
    return min((wait for wait in seconds if wait is not None), default=None)


def _finished(spec: Spec, history: History, end: datetime, now: datetime) -> Decision:
    if (ttl := spec.run_policy.ttl_seconds_after_finished) is None:
        return Decision(history)
    left = ttl - (now - end).total_seconds()
    return Decision(history, requeue_after=left) if left > 0 else Decision(history, expired=True)


def _stopping(history: History) -> Waiting | None:
    if history.attempt.failure:
        return None
    phase = Phase.RUNNING if history.attempt.running_time else Phase.PENDING
    return Waiting(phase=phase, reason="Stopping", message="Waiting for the pods to checkpoint and stop.")


def _between_attempts(spec: Spec, history: History, observed: Observed, now: datetime) -> Decision:
    ended = history.attempt.end_time if history.attempts else None
    since = (now - ended).total_seconds() if ended else 0
    gone = all(pods.has_ended(pod) or pods.is_given_up(pod, now) for pod in observed.pods)
    if not gone and ended and since < spec.timeouts.dead_node_seconds:
        return Decision(history, _stopping(history), spec.timeouts.dead_node_seconds - since)
    if history.suspended != spec.run_policy.suspend:
        history = history.with_(suspended=spec.run_policy.suspend, suspension_time=now)
    if history.suspended:
        return Decision(history)
    if (left := restart.backoff_seconds(history) - since) > 0:
        return Decision(history, requeue_after=left)
    return Decision(restart.begin_attempt(history, spec, now), requeue_after=0)


def _noting_the_job(history: History, observed: Observed, now: datetime) -> History:
    if observed.job is None:
        return history
    queued = bool(observed.job["spec"].get("suspend"))
    # Time in the queue is not start-up time.
    start = now if history.attempt.queued and not queued else history.attempt.start_time
    return history.noting(job_uid=observed.job["metadata"]["uid"], queued=queued, start_time=start)


def _during_attempt(spec: Spec, history: History, observed: Observed, now: datetime) -> Decision:
    policy = spec.run_policy
    if ending := attempt.ending(spec, history.attempt, observed, now):
        refused = older_jobs.after_refused_change(spec, history, ending.failure, observed.default_image, now)
        history = refused or restart.end_attempt(history, policy, ending.failure, now)
        return Decision(history.noting(abandoned=ending.abandoned), requeue_after=0)
    history = _noting_the_job(history, observed, now)
    # A job can be suspended, changed and resumed between two reconciles.
    if policy.suspend or observed.is_outdated:
        history = restart.stop_attempt(history, now).noting(abandoned=True)
        return Decision(history, _stopping(history), requeue_after=0)
    deadline = restart.seconds_to_deadline(history, policy, now)
    if deadline is not None and deadline <= 0:
        history = restart.fail_job(history, restart.deadline_failure(policy), now)
        return Decision(history.noting(abandoned=True), requeue_after=0)

    quiet = attempt.quietest(spec, observed, now)
    failing = attempt.seconds_left_to_fail(spec, observed.job, now) if observed.job else None
    # A silent pod is not judged while another's failure waits for its cause.
    later = _soonest(deadline, failing, max(1, quiet[0]) if quiet else None)
    waiting = None if history.attempt.running_time else attempt.waiting(spec, observed)
    if waiting is None:
        return Decision(history.noting(running_time=history.attempt.running_time or now), requeue_after=later)
    if history.attempt.queued:
        return Decision(history, waiting)
    waited = history.attempt.seconds_active(now)
    if waited >= spec.timeouts.startup_seconds:
        history = restart.end_attempt(history, policy, attempt.out_of_time(spec, waiting), now)
        return Decision(history.noting(abandoned=True), requeue_after=0)
    # No watch tells when a refused object would be accepted. Try often at first, and then less.
    poll = None if observed.job else max(1, min(30, waited / 2))
    return Decision(history, waiting, _soonest(later, poll, spec.timeouts.startup_seconds - waited))


def decide(spec: Spec, history: History, observed: Observed, now: datetime) -> Decision:
    if history.end_time:
        return _finished(spec, history, history.end_time, now)
    if history.is_attempting:
        return _during_attempt(spec, history, observed, now)
    return _between_attempts(spec, history, observed, now)


def attempts_to_keep(history: History) -> set[int]:
    """The attempts whose Jobs are kept: the last, and the last that failed, whose pod has the logs."""
    failed = [past for past in history.attempts if past.failure and past.failure.reason != Reason.PREEMPTED]
    return {past.number for past in (*failed[-1:], *history.attempts[-1:]) if not past.abandoned}
