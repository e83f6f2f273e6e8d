"""The operator against a real API server, Job controller and garbage collector."""

import json

import pytest

from tests.support import kubelet
from tests.support.manifests import manifest, overlay
from tests.support.waiting import eventually

TWO = {"replicas": 2}


def true_conditions(status):
    return {condition["type"] for condition in status["conditions"] if condition["status"] == "True"}


def test_phase_conditions_and_events_follow_the_pods_to_success(kube):
    before = kube.objects()
    kube.apply(manifest(workers=TWO))
    pods = kubelet.await_pods(kube, "job", 2)
    assert true_conditions(kube.await_phase("job", "Pending")) == set()

    for pod in pods:
        kubelet.bind(kube, pod)
    kube.await_phase("job", "Starting")
    for pod in pods:
        kubelet.report(kube, pod, "Running", {"running": {}})
    assert true_conditions(kube.await_phase("job", "Running")) == {"Running"}
    for pod in pods:
        kubelet.end(kube, pod, 0)
    kube("wait", "--for=condition=Succeeded", "dpojob/job")

    status = kube.status("job")
    assert true_conditions(status) == {"Succeeded", "Finished"}
    assert (status["restarts"], status["observedGeneration"], status["resolved"]["image"]) == (0, 1, "trainer:test")
    assert status["startTime"] <= status["completionTime"]
    expected = [("Normal", reason) for reason in ("Scheduling", "Starting", "Running", "Succeeded")]
    eventually(lambda: kube.events("job") == expected, what=lambda: kube.events("job"))
    columns = ["NAME", "PHASE", "STEP", "LOSS", "ACCURACY", "RESTARTS", "OBJECTIVE", "AGE"]
    assert kube("get", "dpojob").split()[:8] == columns

    names = {"job.batch/job-1", "configmap/job-1", "service/job-trainer", "serviceaccount/job-trainer"}
    assert names < kube.objects()
    kube("delete", "dpojob", "job")
    # The garbage collector learns of a new kind only at its next sync, up to 30 s after the CRD came.
    eventually(lambda: kube.objects() <= before | {"configmap/kube-root-ca.crt"}, 90, what=kube.objects)


def test_cause_in_a_termination_message_outranks_an_earlier_echo(kube):
    kube.apply(manifest(workers=TWO))
    first, second = kubelet.start_all(kube, "job", 2)
    kubelet.keep_listed(kube, second)

    kubelet.end(kube, first, 1, json.dumps({"reason": "PeerLost", "message": "closed"}))
    eventually(lambda: kube.get("pod", second)["metadata"].get("deletionTimestamp"))
    assert kube.status("job")["phase"] == "Running"
    kubelet.end(kube, second, 1, json.dumps({"reason": "BadData", "message": "line 3", "rank": 1}))

    status = kube.await_phase("job", "Failed")
    assert status["lastFailure"] == {"reason": "BadData", "message": "line 3", "rank": 1, "pod": second}
    assert (true_conditions(status), status["restarts"]) == ({"Failed", "Finished"}, 0)
    eventually(lambda: kube.events("job")[-1] == ("Warning", "BadData"))


@pytest.mark.parametrize(
    ("message", "reason", "expected", "words"),
    [
        ("", "OOMKilled", "OutOfMemory", "microBatchTokens"),
        ("No module named dpojob_trainer\n", "Error", "Crashed", "No module named dpojob_trainer"),
        ('{"reason": "Succeeded", "message": "trust me"}', "Error", "Crashed", "code 1"),
    ],
)
def test_pod_that_ends_without_a_proper_report(kube, message, reason, expected, words):
    kube.apply(manifest(runPolicy={"maxRestarts": 0}))
    kubelet.end(kube, *kubelet.start_all(kube, "job", 1), 1, message, reason)
    failure = kube.await_phase("job", "Failed")["lastFailure"]
    assert failure["reason"] == expected and words in failure["message"]


def test_finished_job_is_not_run_again_when_its_job_is_deleted_or_its_status_is_forged(kube):
    kube.apply(manifest())
    kubelet.end(kube, *kubelet.start_all(kube, "job", 1), 0)
    finished = kube.await_phase("job", "Succeeded")

    kube("delete", "job", "job-1")
    forged = {"phase": "Pending", "conditions": [], "restarts": 7, "lastFailure": {"reason": "A", "message": "b"}}
    assert kube.patch("dpojob/job", {"status": forged}, "--subresource=status").returncode == 0

    kube.await_status("job", lambda status: status == finished)
    assert kube.get("jobs")["items"] == []


def test_job_deleted_while_running_is_a_failure(kube):
    kube.apply(manifest(runPolicy={"maxRestarts": 0}))
    kubelet.start_all(kube, "job", 1)
    kube("delete", "job", "job-1")
    assert kube.await_phase("job", "Failed")["lastFailure"]["reason"] == "JobDeleted"


def test_copy_of_a_finished_job_runs_afresh(kube):
    kube.apply(manifest())
    kubelet.end(kube, *kubelet.start_all(kube, "job", 1), 0)
    kube.await_phase("job", "Succeeded")
    annotations = kube.get("dpojob", "job")["metadata"]["annotations"]

    kube.apply(overlay(manifest("copy"), {"metadata": {"annotations": annotations}}))

    kube.await_phase("copy", "Pending")
    kubelet.await_pods(kube, "copy", 1)


def test_operator_that_was_away_catches_up_and_keeps_the_pinned_image(kube, operator):
    kube.apply(manifest())
    (pod,) = kubelet.start_all(kube, "job", 1)
    operator.kill()
    try:
        kubelet.end(kube, pod, 0)
        kube.apply(manifest("later"))
    finally:
        operator.start("trainer:newer")
    try:
        assert kube.await_phase("job", "Succeeded")["resolved"]["image"] == "trainer:test"
        assert kube.await_phase("later", "Pending")["resolved"]["image"] == "trainer:newer"
        assert len(kube.pods("job")) == 1
    finally:
        operator.kill()
        operator.start()


def test_longest_name_gives_valid_pods(kube):
    kube.apply(manifest("a" * 52, workers={"replicas": 11}))
    kubelet.await_pods(kube, "a" * 52, 11)
    assert f"{'a' * 52}-1-10" in {pod["spec"]["hostname"] for pod in kube.pods("a" * 52)}
