"""Reports on pods as a scheduler and a kubelet would. The control plane under test has neither."""

import json

from tests.waiting import eventually


def await_pods(kube, name, count):
    eventually(lambda: len(kube.pods(name)) == count)
    return [it["metadata"]["name"] for it in kube.pods(name)]


def bind(kube, pod):
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod}, "target": {"name": "node"}}
    kube(
        "create", f"--raw=/api/v1/namespaces/{kube.namespace}/pods/{pod}/binding", "-f", "-", stdin=json.dumps(binding)
    )


def report(kube, pod, phase, state, **more):
    container = {"name": "trainer", "image": "x", "imageID": "x", "ready": False, "restartCount": 0, "state": state}
    status = {"phase": phase, "containerStatuses": [container], **more}
    result = kube.patch(f"pod/{pod}", {"status": status}, "--subresource=status")
    assert result.returncode == 0, result.stderr


def start_all(kube, name, count):
    pods = await_pods(kube, name, count)
    for pod in pods:
        bind(kube, pod)
        report(kube, pod, "Running", {"running": {}})
    kube.await_phase(name, "Running")
    return pods


def end(kube, pod, code, message="", reason="Error"):
    state = {"terminated": {"exitCode": code, "message": message, "reason": reason}}
    report(kube, pod, "Failed" if code else "Succeeded", state)
