"""Reports on pods as a scheduler and a kubelet would. The control plane under test has neither."""

import json

from tests.support.waiting import eventually


def await_pods(kube, name, count, attempt=1):
    eventually(lambda: len(kube.pods(name, attempt)) == count, what=lambda: f"pods; the status is {kube.status(name)}")
    return [it["metadata"]["name"] for it in kube.pods(name, attempt)]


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


def start_all(kube, name, count, attempt=1):
    pods = await_pods(kube, name, count, attempt)
    for pod in pods:
        bind(kube, pod)
        report(kube, pod, "Running", {"running": {}})
    kube.await_phase(name, "Running")
    return pods


def end(kube, pod, code, message="", reason="Error"):
    state = {"terminated": {"exitCode": code, "message": message, "reason": reason}}
    report(kube, pod, "Failed" if code else "Succeeded", state)


def keep_listed(kube, pod):
    """So that the operator sees how it ended, even if it is being deleted."""
    kube.patch(f"pod/{pod}", {"metadata": {"finalizers": ["dpojob.dev/test", "batch.kubernetes.io/job-tracking"]}})


def await_deletion(kube, *pods):
    eventually(lambda: all("deletionTimestamp" in kube.get("pod", it)["metadata"] for it in pods))


def remove(kube, *pods):
    """What the kubelet does once the containers of a deleted pod have stopped."""
    await_deletion(kube, *pods)
    kube("delete", "pod", *pods, "--force", "--grace-period=0")
