"""A real supervisor and ranks, with the operator's ConfigMap and the job's own token, against the real API server."""

import json
import os
import shutil
import subprocess
import sys
from itertools import pairwise

from tests.kube.controlplane import free_ports
from tests.manifests import manifest, read_metrics
from tests.operator import kubelet
from tests.waiting import eventually


def test_token_may_patch_its_own_status_and_nothing_else(kube, plane):
    kube.apply(manifest(), manifest("other"))
    kubelet.await_pods(kube, "job", 1)
    token = kube("create", "token", "job-trainer").strip()
    trainer = plane.client("trainer", token, kube.namespace)

    def may(*action):
        return trainer.attempt("auth", "can-i", *action).stdout.strip() == "yes"

    assert may("patch", "dpojobs/job", "--subresource=status")
    assert not may("patch", "dpojobs/other", "--subresource=status")
    assert not any(may(*it) for it in (("patch", "dpojobs/job"), ("get", "secrets"), ("list", "pods")))


def test_progress_reaches_the_status_and_an_api_outage_does_not_stop_training(kube, plane, work, tmp_path):
    training = {"globalBatchSize": 2, "maxSteps": 1_000_000}
    kube.apply(manifest(training=training, zero={"stage": 1}, output={"destination": "pvc://out/run"}))
    kubelet.start_all(kube, "job", 1)
    files = kube.get("configmap", "job-1")["data"]
    here = {"volumes": {"work": str(work), "out": str(tmp_path)}, "masterPort": free_ports(1)[0]}
    (tmp_path / "job.json").write_text(json.dumps(json.loads(files["job.json"]) | here))
    (tmp_path / "deepspeed.json").write_text(files["deepspeed.json"])
    (tmp_path / "token").write_text(kube("create", "token", "job-trainer"))
    shutil.copy(plane.ca, tmp_path / "ca.crt")
    server = {"KUBERNETES_SERVICE_HOST": plane.address, "KUBERNETES_SERVICE_PORT": str(plane.port)}
    options = [tmp_path, f"--service-account={tmp_path}", f"--termination-log={tmp_path / 'end'}"]
    log = tmp_path / "log"

    def step():
        return kube.status("job").get("training", {}).get("step", 0)

    def steps_done():
        return (tmp_path / "run" / "metrics.jsonl").read_text().count("\n")

    with log.open("w") as file:
        supervisor = subprocess.Popen(
            [sys.executable, "-m", "dpojob_trainer.supervisor", *options],
            env=os.environ | server | {"GLOO_SOCKET_IFNAME": "lo"},
            stdout=file,
            stderr=file,
        )
    try:
        eventually(step, 180, what=log.read_text)
        plane.stop("kube-apiserver")
        try:
            eventually(lambda: "Training goes on" in log.read_text())
            at_outage = steps_done()
            eventually(lambda: steps_done() > at_outage + 20)
        finally:
            plane.start_apiserver()
        eventually(lambda: step() > at_outage + 20)
    finally:
        supervisor.terminate()
        assert supervisor.wait(60) == 1

    status = kube.status("job")["training"]
    recorded = read_metrics(tmp_path / "run", "train")
    assert all(b["step"] == a["step"] + 1 for a, b in pairwise(recorded))
    assert status["metrics"]["loss"] == float(f"{recorded[status['step'] - 1]['loss']:.4g}")
    assert status["data"] == {"rows": 22, "train": 22, "eval": 0, "truncated": 0, "dropped": {}}
    assert log.read_text().count("Training goes on") == 1
    assert json.loads((tmp_path / "end").read_text())["reason"] == "Preempted"

    kube.apply(manifest("after"))
    kube.await_phase("after", "Pending", 120)
