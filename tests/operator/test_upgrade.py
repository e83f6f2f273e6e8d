"""`helm upgrade` under jobs, with the operator started anew from the upgraded Deployment."""

import json

from tests.support import kubelet
from tests.support.kube.audit import is_write
from tests.support.kube.client import CHART, Kube
from tests.support.manifests import manifest
from tests.support.waiting import eventually

KINDS = "jobs,pods,networkpolicies"
PHASES = {"waiting": "Pending", "running": "Running", "done": "Succeeded", "failed": "Failed", "paused": "Suspended"}


def test_upgrade_writes_nothing_to_idle_running_or_finished_jobs_and_new_ones_get_its_values(
    kube, plane, operator, tmp_path
):
    release = Kube(kube.kubeconfig, kube.scratch, "dpojob")
    policies = {"paused": {"suspend": True}, "failed": {"maxRestarts": 0}}
    kube.apply(*(manifest(name, runPolicy=policies.get(name, {})) for name in PHASES))
    kubelet.await_pods(kube, "waiting", 1)
    kubelet.start_all(kube, "running", 1)
    kubelet.end(kube, *kubelet.start_all(kube, "done", 1), 0)
    kubelet.end(kube, *kubelet.start_all(kube, "failed", 1), 1)
    for name, phase in PHASES.items():
        kube.await_phase(name, phase)
    # As if the job had started while trainer.networkPolicy was off.
    kube("delete", "networkpolicy", "running-trainer")
    before = kube("get", KINDS, "-o", "jsonpath={.items[*].metadata.uid}")
    variable, toleration = {"name": "NCCL_IB_HCA", "value": "$(POD_NAME)"}, {"key": "gpu", "operator": "Exists"}
    trainer = {"image": "trainer:newer", "env": [variable], "tolerations": [toleration]}
    values = tmp_path / "values.json"
    values.write_text(json.dumps({"operator": {"namespaces": [kube.namespace]}, "trainer": trainer}))

    def phases():
        return {
            sample.labels["name"]: sample.labels["phase"]
            for sample in operator.samples()
            if sample.name == "dpojob_job_phase"
        }

    operator.kill()
    try:
        # Another test has patched the CRD by hand.
        release.helm("upgrade", "dpojob", CHART, "--reuse-values", f"--values={values}", "--force-conflicts")
        mark = plane.audit.mark()
        operator.start()
        eventually(lambda: phases() == PHASES, what=phases)
        assert not list(filter(is_write, plane.audit.since(mark, kube.namespace)))
        assert kube("get", KINDS, "-o", "jsonpath={.items[*].metadata.uid}") == before
        assert "Forbidden" in operator.kube.attempt("get", "dpojobs", "--namespace=default").stderr

        kube.apply(manifest())
        kubelet.await_pods(kube, "job", 1)
        pod = kube.pods("job")[0]["spec"]
        assert pod["containers"][0]["image"] == "trainer:newer" and toleration in pod["tolerations"]
        assert variable | {"value": "$$(POD_NAME)"} in pod["containers"][0]["env"]
        kubelet.end(kube, *kubelet.await_pods(kube, "running", 1), 0)
        assert kube.await_phase("running", "Succeeded")["resolved"]["image"] == "trainer:test"
    finally:
        release.helm("rollback", "dpojob")
        operator.kill()
        operator.start()
