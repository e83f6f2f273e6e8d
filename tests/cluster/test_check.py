"""`kubectl dpo check` on real pods."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.cluster.plugin import dpo
from tests.support.manifests import manifest
from tests.support.waiting import eventually


def job_file(folder, **workers):
    job = manifest("tried", workers={"replicas": 2, **workers}, output={"destination": "pvc://work/tried"})
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def node_names(kube):
    return {node["metadata"]["name"] for node in kube.get("nodes")["items"]}


def test_check_passes_on_healthy_pods_and_leaves_nothing_behind(kube, volume, tmp_path):
    def files():
        return kube("exec", "files", "-c", "files", "--", "ls", "-A", "/work")

    objects_before, files_before = kube.objects(), files()

    report = json.loads(dpo(kube, "check", job_file(tmp_path), "--json"))

    assert (report["ok"], report["problems"], len(report["ranks"])) == (True, [], 2)
    for index, rank in enumerate(report["ranks"]):
        assert rank["stage"] == "done" and rank["node"] in node_names(kube) and f"-1-{index}-" in rank["pod"]
        assert rank["kernels"] and rank["collectives"] and rank["destination"]["writeMegabytesPerSecond"] > 0
    assert files() == files_before
    eventually(lambda: kube.objects() <= objects_before, what=kube.objects)


def test_check_names_a_rank_that_is_slowed_from_outside(kube, volume, images, tmp_path):
    sidecar = {
        "name": "throttle",
        "image": images["trainer"],
        "command": ["python", "-c", Path(__file__).with_name("throttle.py").read_text()],
        "restartPolicy": "Always",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    template = {"spec": {"shareProcessNamespace": True, "initContainers": [sidecar]}}

    with pytest.raises(subprocess.CalledProcessError) as failed:
        dpo(kube, "check", job_file(tmp_path, podTemplate=template))

    print(printed := failed.value.output)
    (problem,) = [line for line in printed.splitlines() if line.startswith("Problem:")]
    named = re.match(r"Problem: Rank 1 on node (\S+) \(pod tried-check-\w+-1-1-\w+\): Slow: ", problem)
    assert failed.value.returncode == 1 and named and named[1] in node_names(kube)
