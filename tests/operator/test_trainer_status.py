"""A real supervisor and ranks, with the operator's ConfigMap and the job's own token, against the real API server."""

import json
import os
import shutil
import subprocess
import sys
from urllib.error import HTTPError

import pytest
import requests

from dpojob_api.lifecycle.job_config import read_job_config
from dpojob_api.status.status import TrainingStatus
from dpojob_trainer.supervisor.cluster import patch_training_status
from tests.support import kubelet
from tests.support.compare import METHODS, assert_undisturbed
from tests.support.faults import fault_env
from tests.support.manifests import manifest, overlay, read_metrics
from tests.support.ports import free_ports
from tests.support.ranks import train
from tests.support.waiting import eventually


def trainer_of(kube, plane):
    return plane.client("trainer", kube("create", "token", "job-trainer").strip(), kube.namespace)


def send(trainer, name, body):
    """Sends the patch directly, because kubectl would first read the job."""
    config = json.loads(trainer.kubeconfig.read_text())
    cluster, token = config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]
    with requests.Session() as session:
        session.trust_env = False
        return session.patch(
            f"{cluster['server']}/apis/dpojob.dev/v1alpha1/namespaces/{trainer.namespace}/dpojobs/{name}",
            json=body,
            headers={"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"},
            verify=cluster["certificate-authority"],
        ).status_code


def test_token_may_patch_its_own_status_and_nothing_else(kube, plane):
    kube.apply(manifest(), manifest("other"))
    (pod,) = kubelet.await_pods(kube, "job", 1)
    kube("create", "secret", "generic", "keys")
    trainer, progress = trainer_of(kube, plane), {"status": {"training": {"step": 1}}}
    more = {"spec": {"runPolicy": {"maxRestarts": 99}}, "metadata": {"annotations": {"dpojob.dev/history": "{}"}}}

    assert send(trainer, "other/status", progress) == send(trainer, "job", more) == 403
    for request in ("get secret keys", "get secrets", "get pods", f"delete pod {pod}", "run new --image=any"):
        assert "Forbidden" in trainer.attempt(*request.split()).stderr

    assert send(trainer, "job/status", progress | more) == 200
    job = kube.get("dpojob", "job")
    assert (job["status"]["training"], job["spec"]["runPolicy"]["maxRestarts"]) == ({"step": 1}, 3)
    assert json.loads(job["metadata"]["annotations"]["dpojob.dev/history"])["uid"] == job["metadata"]["uid"]


def test_garbage_in_its_status_neither_stops_the_operator_nor_buys_a_restart(kube, plane, operator):
    kube.apply(manifest(runPolicy={"maxRestarts": 0}))
    (pod,) = kubelet.start_all(kube, "job", 1)
    trainer, true = trainer_of(kube, plane), kube.status("job")
    wild = {"step": -(2**63), "attempt": 99, "metrics": {"loss": 1e308}, "model": '"}\n# \0'}
    for garbage in (
        None,
        {"phase": "Failed", "restarts": -5, "lastFailure": {"reason": "Preempted", "message": "free"}},
        {"conditions": [], "resolved": None, "training": {"heartbeatTime": "0001-01-01T00:00:00+23:59"}},
        {"phase": "Succeeded", "training": wild | {"heartbeatTime": "9999-12-31T23:59:59Z"}},
    ):
        assert send(trainer, "job/status", {"status": garbage}) == 200
        kube.await_status("job", lambda status: status | {"training": None} == true | {"training": None})
    assert send(trainer, "job/status", {"status": {"training": {"step": "many"}}}) == 422
    labels = {"namespace": kube.namespace, "name": "job"}
    eventually(lambda: operator.metric("dpojob_job_loss", **labels) == 1e308)
    assert operator.metric("dpojob_job_phase", phase="Running", **labels) == 1

    # As much as etcd's limit of 1.5 MiB allows, which leaves no room for the record of the failure.
    size = least = 3 * 2**19 - 2**15
    for bit in reversed(range(7, 15)):
        if send(trainer, "job/status", {"status": {"training": {"model": "x" * (size + 2**bit)}}}) == 200:
            size += 2**bit
    assert least < size < least + 2**15 - 2**7
    kubelet.end(kube, pod, 1)
    status = kube.await_phase("job", "Failed")
    assert (status["restarts"], status["lastFailure"]["reason"], len(kube.get("jobs")["items"])) == (0, "Crashed", 1)
    assert operator.process.poll() is None


@pytest.mark.one_method("lora")
@pytest.mark.slow
def test_api_outage_does_not_disturb_training_and_progress_reaches_the_status_after_it(
    kube, plane, work, tmp_path, method
):
    spec = overlay(METHODS[method], {"output": {"destination": "pvc://out/run"}, "workers": {"processesPerReplica": 2}})
    kube.apply(manifest(**spec))
    kubelet.start_all(kube, "job", 1)
    files = kube.get("configmap", "job-1")["data"]
    here = {"volumes": {"work": str(work), "out": str(tmp_path)}, "masterPort": free_ports(1)[0]}
    (tmp_path / "job.json").write_text(json.dumps(json.loads(files["job.json"]) | here))
    (tmp_path / "deepspeed.json").write_text(files["deepspeed.json"])
    (tmp_path / "token").write_text(kube("create", "token", "job-trainer"))
    shutil.copy(plane.ca, tmp_path / "ca.crt")
    server = {"KUBERNETES_SERVICE_HOST": plane.address, "KUBERNETES_SERVICE_PORT": str(plane.port)}
    faults = {variable["name"]: variable["value"] for variable in fault_env(["hold", 3, 0])}
    options = [tmp_path, f"--service-account={tmp_path}", f"--termination-log={tmp_path / 'end'}"]
    log = tmp_path / "log"

    with log.open("w") as file:
        supervisor = subprocess.Popen(
            [sys.executable, "-m", "dpojob_trainer.supervisor", *options],
            env=os.environ | server | faults | {"GLOO_SOCKET_IFNAME": "lo"},
            stdout=file,
            stderr=file,
        )
    try:
        eventually(lambda: kube.status("job").get("training", {}).get("step") == 2, 180, what=log.read_text)
        plane.stop("kube-apiserver")
        try:
            (tmp_path / "go").touch()
            eventually(lambda: "The model is in" in log.read_text() and "Training goes on" in log.read_text())
        finally:
            plane.end_outage()
        assert supervisor.wait(90) == 0
    finally:
        supervisor.terminate()

    status = kube.status("job")["training"]
    assert (status["activity"], status["checkpoint"]) == ("Done", "pvc://out/run/checkpoints/step-00000006")
    assert status["metrics"]["loss"] == float(f"{read_metrics(tmp_path / 'run', 'train')[-1]['loss']:.4g}")
    assert status["data"] == {"rows": 29, "train": 22, "eval": 7, "truncated": 0, "dropped": {}}
    assert log.read_text().count("Training goes on") == 1
    assert_undisturbed(tmp_path / "run", train(work, tmp_path / "calm", **METHODS[method]))

    # The operator is back too. Once it has begun another attempt, this one's token can write no more.
    kube("delete", "job", "job-1")
    kubelet.remove(kube, kube.pods("job", 1)[0]["metadata"]["name"])
    kube.await_phase("job", "Pending", 120)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(HTTPError, match="422"):
        for name, value in server.items():
            patch.setenv(name, value)
        patch_training_status(tmp_path, read_job_config(tmp_path), TrainingStatus(step=1))
