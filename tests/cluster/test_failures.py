"""Jobs that cannot succeed end as Failed, and say why."""

import pytest

from tests import tiny
from tests.manifests import manifest
from tests.waiting import eventually

LONG = {"training": {"globalBatchSize": 4, "maxSteps": 1_000_000}, "workers": {"replicas": 2}}


@pytest.mark.parametrize(
    ("spec", "reason", "words"),
    [
        ({"data": {"train": {"source": "pvc://work/absent.jsonl"}}}, "BadData", "absent.jsonl: No such file"),
        ({"model": {"source": "pvc://work/absent"}}, "BadModel", "pvc://work/absent does not exist"),
        ({"data": {"train": {"source": "pvc://work/broken.jsonl"}}}, "BadData", 'line 4: "rejected" is missing'),
    ],
    ids=["missing-file", "unknown-model", "broken-row"],
)
def test_bad_input_fails_a_two_pod_job_with_its_cause_and_no_restart(kube, volume, tmp_path, spec, reason, words):
    tiny.write_rows(tmp_path / "broken.jsonl", [*tiny.text_rows(3), {"prompt": "why", "chosen": " a", "bad": " b"}])
    volume.upload(tmp_path, "broken.jsonl")
    kube.apply(manifest("bad", **spec, workers={"replicas": 2}))

    status = kube.await_phase("bad", "Failed", 300)

    kube("wait", "--for=condition=Failed", "dpojob/bad", "--timeout=10s")
    assert status["lastFailure"]["reason"] == reason
    assert words in status["lastFailure"]["message"]
    assert status["lastFailure"]["pod"].startswith("bad-1-")
    eventually(lambda: all(it["status"]["phase"] == "Failed" for it in kube.pods("bad")), what="the other pod to stop")
    assert kube.status("bad")["restarts"] == 0
    assert kube("get", "jobs", "-o", "name") == "job.batch/bad-1\n"
    assert words in kube("logs", "-l", "dpojob.dev/name=bad")


def test_deleted_pod_never_looks_like_a_finished_one(kube, volume):
    kube.apply(manifest("cut", **LONG))
    kube.await_status("cut", lambda it: it.get("training", {}).get("step"), 300)

    kube("delete", "pod", kube.pods("cut")[1]["metadata"]["name"], "--wait=false")

    assert kube.await_phase("cut", "Failed", 200)["lastFailure"]["reason"] == "Preempted"


def test_pod_over_its_memory_limit_fails_as_out_of_memory(kube, volume):
    kube.apply(manifest("tight", workers={"resources": {"limits": {"memory": "200Mi"}}}))
    assert kube.await_phase("tight", "Failed", 300)["lastFailure"]["reason"] == "OutOfMemory"


@pytest.mark.parametrize(
    ("spec", "reason", "words"),
    [
        ({"workers": {"gpusPerReplica": 1, "gpuResource": "example.com/gpu"}}, "Unschedulable", "example.com/gpu"),
        ({"output": {"destination": "pvc://absent/out"}}, "Unschedulable", '"absent" not found'),
        ({"workers": {"envFrom": [{"secretRef": {"name": "absent"}}]}}, "ContainerConfig", '"absent" not found'),
        ({"workers": {"image": "Not An Image"}}, "ImagePull", "Not An Image"),
    ],
    ids=["no-gpu", "no-claim", "no-secret", "no-image"],
)
def test_pod_that_cannot_start_says_why(kube, volume, spec, reason, words):
    kube.apply(manifest("stuck", **spec))
    status = kube.await_status("stuck", lambda it: it["conditions"][0]["reason"] == reason, 120)
    assert words in status["message"]
    assert status["phase"] in ("Pending", "Starting")
