"""A job meets each obstacle of a cluster, its user does what the status says, and no step is trained twice."""

import re

from dpojob_api.status.failures import Reason
from tests.support.advised_job import SPEC, find, follows, nested
from tests.support.faults import fault_env
from tests.support.manifests import manifest, overlay
from tests.support.troubled_job import NO_SUCH_SECRET
from tests.support.waiting import eventually

NAME = "advised"
BASE = SPEC | {"output": {}, "runPolicy": {"maxRestarts": 0}}


def logs(kube):
    return kube.attempt("logs", "-l", f"dpojob.dev/name={NAME}", "-c", "trainer", "--tail=-1").stdout


def fails(kube, reason):
    """Returns the message, and makes way for the job to be applied again."""
    status = kube.await_phase(NAME, "Failed", 300)
    assert status["lastFailure"]["reason"] == reason and "delete the DPOJob and apply it again" in status["message"]
    kube("delete", "dpojob", NAME, "--cascade=foreground")
    return status["message"]


def waits_with(kube, reason):
    return kube.await_status(NAME, lambda status: status["conditions"][0]["reason"] == reason, 180)["message"]


def change_workers(kube, **workers):
    kube.change(NAME, runPolicy={"suspend": True})
    kube.change(NAME, runPolicy={"suspend": False}, workers=workers)


@follows(
    *(Reason.JOB_DELETED, Reason.STARTUP_TIMEOUT, Reason.REJECTED, Reason.UNSCHEDULABLE, Reason.MISSING_VOLUME),
    *(Reason.IMAGE_PULL, Reason.CONTAINER_CONFIG),
)
def test_job_gets_past_each_obstacle_by_its_advice(kube, volume, images):
    kube.apply(manifest(NAME, **BASE, workers={"env": fault_env(["hold", 2, 0], folder="/mnt/pvc/work/faults")}))
    eventually(lambda: "Fault at" in logs(kube), 300)
    kube("delete", "job", f"{NAME}-1", "--cascade=foreground")
    fails(kube, Reason.JOB_DELETED)

    sealed = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    slow = {"name": "slow", "image": images["trainer"], "command": ["sleep", "8"], "securityContext": sealed}
    spec = BASE | {"workers": {"podTemplate": {"spec": {"initContainers": [slow]}}}}
    kube.apply(manifest(NAME, **spec, timeouts={"startupSeconds": 5}))
    spec |= nested(find(r"or raise ([\w.]+)\.", fails(kube, Reason.STARTUP_TIMEOUT)), 600)

    obstacles = {
        "serviceAccountName": "late",
        "gpusPerReplica": 1,
        "gpuResource": "example.com/gpu",
        "podTemplate": overlay(
            NO_SUCH_SECRET, {"spec": {"volumes": [{"name": "keys", "secret": {"secretName": "a"}}]}}
        ),
        "image": "Not An Image",
        "envFrom": [{"secretRef": {"name": "b"}}],
    }
    kube.apply(manifest(NAME, **overlay(spec, {"workers": obstacles})))
    kube("create", *find(r'(serviceaccount) "(\w+)" not found', waits_with(kube, Reason.REJECTED)))
    assert "ask for less in workers" in waits_with(kube, Reason.UNSCHEDULABLE)
    change_workers(kube, gpusPerReplica=0, gpuResource=None)
    kube("create", "secret", "generic", find(r'"(\w+)" not found. Create', waits_with(kube, Reason.MISSING_VOLUME)))
    assert "Check the image's name" in waits_with(kube, Reason.IMAGE_PULL)
    change_workers(kube, image=images["trainer"])
    kube("create", "secret", "generic", find(r'"(\w+)" not found. Create', waits_with(kube, Reason.CONTAINER_CONFIG)))

    assert kube.await_phase(NAME, "Succeeded", 300)["restarts"] == 0
    assert re.findall(r"^step (\d)/", logs(kube), re.MULTILINE) == ["3", "4"]
