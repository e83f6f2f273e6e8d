"""What takes minutes on a cluster, or depends on the order of events."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from dpojob_api.lifecycle.restart import begin_attempt, new_history
from dpojob_api.spec.manifest import parse
from dpojob_operator.attempt import Observed
from dpojob_operator.decide import decide
from tests.manifests import manifest

START = datetime(2030, 1, 1, tzinfo=UTC)
SPEC = parse(manifest(timeouts={"shutdownSeconds": 55, "stallSeconds": 100}, workers={"replicas": 2})).spec
RUNNING = begin_attempt(new_history(SPEC, START), SPEC, START).noting(running_time=START, job_uid="a", queued=False)
JOB = {"metadata": {"uid": "a"}, "spec": {"completions": 2}}


def at(seconds):
    return START + timedelta(seconds=seconds)


def pod(name, phase="Running", says=None, deleted=False, ended=0, **status):
    report = json.dumps({"reason": says, "message": "So."}) if says else ""
    state = (
        {"terminated": {"exitCode": 1, "message": report, "finishedAt": at(ended).isoformat()}}
        if phase == "Failed"
        else {"running": {"startedAt": at(0).isoformat()}}
    )
    containers = [{"name": "trainer", "ready": False, "state": state}]
    metadata = {"name": name} | ({"deletionTimestamp": at(70).isoformat()} if deleted else {})
    return {"metadata": metadata, "spec": {}, "status": {"phase": phase, "containerStatuses": containers, **status}}


TAKEN = [{"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}]


@pytest.mark.parametrize(
    ("pods", "reason", "restarts"),
    [
        ([pod("a", deleted=True), pod("b")], "Preempted", 0),
        ([pod("b")], "Preempted", 0),
        ([pod("b", "Failed", "PeerLost", deleted=True)], "Preempted", 0),
        ([pod("a", "Failed", "Preempted"), pod("b", "Failed", "Preempted", deleted=True)], "Preempted", 0),
        ([pod("a", "Failed", "Preempted", deleted=True), pod("b", "Failed", "Crashed")], "Crashed", 1),
        ([pod("a", deleted=True), pod("b", "Failed")], "Crashed", 1),
        ([pod("b", "Failed", "PeerLost")], "PeerLost", 1),
        ([pod("a", "Failed", "Preempted", reason="Evicted", conditions=TAKEN), pod("b", deleted=True)], "Evicted", 1),
        ([pod("a", "Failed", reason="Terminated", conditions=TAKEN), pod("b", "Failed", "PeerLost")], "Preempted", 0),
        ([pod("a", "Failed", "Crashed", ended=9), pod("b", "Failed", "OutOfMemory", ended=1)], "OutOfMemory", 1),
        ([pod("a", "Failed", "Crashed", ended=9), pod("b", "Failed", reason="Terminated")], "Preempted", 0),
        ([pod("a", "Succeeded"), pod("b", "Failed", "Preempted")], "Preempted", 0),
    ],
)
def test_first_failure_decides(pods, reason, restarts):
    status = decide(SPEC, RUNNING, Observed(JOB, pods), at(1)).history.status()
    assert (status.phase, status.last_failure.reason, status.restarts) == ("Restarting", reason, restarts)


def test_next_attempt_waits_for_a_pod_on_a_dead_node_only_until_its_deadline():
    observed = Observed(JOB, [pod("a", deleted=True)])
    ended = decide(SPEC, RUNNING, observed, at(0)).history
    early = decide(SPEC, ended, observed, at(70))
    late = decide(SPEC, ended, observed, at(70 + early.requeue_after))
    assert (early.history.attempt.number, early.requeue_after, late.history.attempt.number) == (1, 30, 2)


def test_pod_on_a_dead_node_that_was_waited_for_once_is_not_waited_for_again():
    doomed = {"conditions": [{"type": "FailureTarget", "status": "True", "lastTransitionTime": at(0).isoformat()}]}
    observed = Observed(JOB | {"status": doomed}, [pod("a", deleted=True), pod("b", "Failed", "PeerLost")])
    assert decide(SPEC, RUNNING, observed, at(99)).history == RUNNING
    ended = decide(SPEC, RUNNING, observed, at(100)).history
    assert decide(SPEC, ended, observed, at(105)).history.attempt.number == 2


@pytest.mark.parametrize(
    ("unready_since", "heartbeat", "verdict_at"),
    [(50, None, 150), (50, 20, 150), (50, 140, 240), (0, None, 1800)],
    ids=["frozen", "old-heartbeat", "only-the-kubelet-is-silent", "never-ready"],
)
def test_pod_that_does_not_answer_is_taken_for_frozen(unready_since, heartbeat, verdict_at):
    unready = [{"type": "Ready", "status": "False", "lastTransitionTime": at(unready_since).isoformat()}]
    observed = Observed(JOB, [pod("a"), pod("b", conditions=unready)], heartbeat=heartbeat and at(heartbeat))
    early, late = (decide(SPEC, RUNNING, observed, at(verdict_at + it)) for it in (-5, 0))
    assert (early.history, early.requeue_after) == (RUNNING, 5)
    assert (late.history.last_failure.reason, late.history.last_failure.pod, late.history.attempt.abandoned) == (
        "Stalled",
        "b",
        True,
    )
