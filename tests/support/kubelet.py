"""Reports on pods as a scheduler and a kubelet would. The control plane under test has neither."""

import json

from tests.support.waiting import eventually


def await_pods(kube, name, count, attempt=1):
    eventually(lambda: len(kube.pods(name, attempt)) == count, what=lambda: f"pods; the status is {kube.status(name)}")
    return [pod["metadata"]["name"] for pod in kube.pods(name, attempt)]


def bind(kube, pod):
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod}, "target": {"name": "node"}}
    kube(
        "create", f"--raw=/api/v1/namespaces/{kube.namespace}/pods/{pod}/binding", "-f", "-", stdin=json.dumps(binding)
    )


def report(kube, pod, phase, state, **more):
    """Sets a pod's phase, and the state of its container."""
    container = {"name": "trainer", "image": "x", "imageID": "x", "ready": False, "restartCount": 0, "state": state}
    status = {"phase": phase, "containerStatuses": [container], **more}
    result = kube.patch(f"pod/{pod}", {"status": status}, "--subresource=status")
    assert result.returncode == 0, result.stderr


def start_all(kube, name, count, attempt=1):
    """Binds and starts an attempt's pods, waits until the job is Running, and returns their names."""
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
    """Adds a finalizer, so that the operator sees how the pod ended even if it is being deleted."""
    kube.patch(f"pod/{pod}", {"metadata": {"finalizers": ["dpojob.dev/test", "batch.kubernetes.io/job-tracking"]}})


def await_deletion(kube, *pods):
    eventually(lambda: all("deletionTimestamp" in kube.get("pod", pod)["metadata"] for pod in pods))


def remove(kube, *pods):
    """Removes deleted pods, as the kubelet does once their containers have stopped."""
    await_deletion(kube, *pods)
    kube("delete", "pod", *pods, "--force", "--grace-period=0")
