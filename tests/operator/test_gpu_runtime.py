"""NVIDIA's container runtime refuses a pod before any of our code runs."""

from dpojob_operator import pods

START = (
    "failed to create containerd task: OCI runtime create failed: error running prestart hook #0: exit status 1, "
    "stdout: , stderr: Auto-detected mode as 'legacy'\nnvidia-container-cli: "
)
OLD_DRIVER = "requirement error: unsatisfied condition: cuda>=13.0, please update your driver to a newer version"


def pod(phase, **state):
    status = {"phase": phase, "containerStatuses": [{"name": "trainer", "state": state}]}
    return {"metadata": {"name": "job-1-0"}, "spec": {"nodeName": "gpu-7"}, "status": status}


def test_old_driver_names_the_node_and_the_image_whether_the_container_ends_or_waits():
    ended = pods.failure(
        pod("Failed", terminated={"reason": "StartError", "exitCode": 128, "message": START + OLD_DRIVER})
    )
    waiting = pods.obstacle(pod("Pending", waiting={"reason": "CreateContainerError", "message": START + OLD_DRIVER}))
    for found in (ended, waiting):
        assert found.reason == "DeviceError" and found.message.startswith("Node gpu-7 cannot")
        assert "580 or later" in found.message and "BASE=nvidia/cuda:12.6.3-base" in found.message


def test_gpu_that_the_runtime_cannot_find_is_not_blamed_on_the_image():
    said = START + "device error: GPU-5ca3: unknown device: unknown"
    failure = pods.failure(pod("Failed", terminated={"reason": "StartError", "exitCode": 128, "message": said}))
    assert failure.reason == "DeviceError" and "unknown device" in failure.message and "BASE=" not in failure.message
