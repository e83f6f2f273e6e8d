"""The real API server takes each template, and all that the operator and the Job controller make of it."""

import re

import yaml

from tests.support import kubelet
from tests.support.templates import EXAMPLES, each_template


@each_template
def test_template_becomes_pods_that_the_restricted_level_admits(kube, path):
    kube("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=restricted")
    # A template for one machine writes beside itself, which a cluster refuses.
    text = path.read_text().replace("destination: ../", "destination: pvc://work/")
    job = yaml.safe_load(text)
    name, workers = job["metadata"]["name"], job["spec"]["workers"]
    kube("apply", "--validate=strict", "-f", "-", stdin=text)
    if "kueue.x-k8s.io/queue-name" in job["metadata"].get("labels", {}):
        kube.await_phase(name, "Queued")
        assert kube.patch(f"job/{name}-1", {"spec": {"suspend": False}}).returncode == 0

    kubelet.await_pods(kube, name, workers.get("replicas", 1))

    pod = kube.pods(name)[0]["spec"]
    (trainer,) = pod["containers"]
    limits = {"nvidia.com/gpu": workers["gpusPerReplica"]} | workers.get("resources", {}).get("limits", {})
    assert trainer["resources"].get("limits", {}) == {key: str(amount) for key, amount in limits.items() if amount}
    assert all(variable in trainer["env"] for variable in workers.get("env", ()))
    # The API server drops a misspelt field without a word.
    for key, wanted in workers.get("podTemplate", {}).get("spec", {}).items():
        assert pod[key][: len(wanted)] == wanted if isinstance(wanted, list) else pod[key] == wanted
    kube("delete", "dpojob", name)


def test_readme_lists_every_template():
    listed = re.findall(r"^\| \[`(.*?)`\]\(\1\)", (EXAMPLES / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(file.name for file in EXAMPLES.glob("*.yaml"))
