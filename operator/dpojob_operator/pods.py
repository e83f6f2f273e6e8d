"""What a pod's status says about the attempt."""

import re
from datetime import datetime
from typing import Any

from pydantic import ValidationError

from dpojob_api.lifecycle.history import Waiting
from dpojob_api.schema import Json
from dpojob_api.spec.timeouts import KUBELET_SECONDS
from dpojob_api.status.failures import HOST_MEMORY_REMEDY, OLD_DRIVER_REMEDY, Failure, Reason
from dpojob_api.status.reasons import REASONS
from dpojob_api.status.status import Phase
from dpojob_operator.names import CONTAINER

_WAITING_REASONS = {
    "ErrImagePull": Reason.IMAGE_PULL,
    "ImagePullBackOff": Reason.IMAGE_PULL,
    "ErrImageNeverPull": Reason.IMAGE_PULL,
    "InvalidImageName": Reason.IMAGE_PULL,
    "CreateContainerConfigError": Reason.CONTAINER_CONFIG,
    "CreateContainerError": Reason.CONTAINER_CONFIG,
}
# The kubelet's reasons for ending a pod that has done nothing wrong.
_NOT_ITS_FAULT = ("NodeShutdown", "Terminated", "Shutdown", "Preempting", "NodeLost")


def blocked(phase: Phase, reason: Reason, message: str) -> Waiting:
    """A wait for the given reason, with that reason's remedy after the message."""
    return Waiting(phase=phase, reason=reason, message=f"{message.rstrip('. ')}. {REASONS[reason].remedy}")


def condition(resource: Json, kind: str, status: str = "True") -> Json | None:
    conditions: list[Json] = resource.get("status", {}).get("conditions", [])
    return next((entry for entry in conditions if (entry["type"], entry["status"]) == (kind, status)), None)


def _containers(pod: Json) -> list[Json]:
    status = pod.get("status", {})
    return [*status.get("containerStatuses", []), *status.get("initContainerStatuses", [])]


def has_started(pod: Json) -> bool:
    return any(
        container["name"] == CONTAINER and container["state"].keys() & {"running", "terminated"}
        for container in _containers(pod)
    )


def has_ended(pod: Json) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def is_deleted(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def was_taken(pod: Json) -> bool:
    """Whether the cluster itself says that it ended the pod."""
    return bool(pod.get("status", {}).get("reason") or condition(pod, "DisruptionTarget"))


def ending_order(pod: Json) -> tuple[str, bool]:
    """A sort key for the order in which pods ended. Times are whole seconds, and a pod that was taken wins a tie."""
    times = [container["state"].get("terminated", {}).get("finishedAt") for container in _containers(pod)]
    return min(filter(None, times), default=""), not was_taken(pod)


def is_given_up(pod: Json, now: datetime) -> bool:
    """Whether the pod's grace period is so long over that its node must be dead."""
    deadline = pod["metadata"].get("deletionTimestamp")
    return deadline is not None and (now - datetime.fromisoformat(deadline)).total_seconds() >= KUBELET_SECONDS


def deletion_order(pod: Json) -> tuple[bool, str]:
    """A sort key that puts first the pod that the cluster took. The Job controller deleted the others after it."""
    return not was_taken(pod), pod["metadata"]["deletionTimestamp"]


def silent_since(pod: Json) -> tuple[datetime, bool] | None:
    """Since when a running trainer, or its node, has not answered, and whether it ever did."""
    unready, containers = condition(pod, "Ready", "False"), _containers(pod)
    trainer = next((container for container in containers if container["name"] == CONTAINER), None)
    if not (unready and trainer and (running := trainer["state"].get("running"))):
        return None
    if trainer["ready"] and not all(container["ready"] for container in containers):
        return None  # Only a sidecar.
    since, started = (datetime.fromisoformat(time) for time in (unready["lastTransitionTime"], running["startedAt"]))
    return max(since, started), since > started


def _refused_by_gpu_runtime(pod: Json, message: str) -> Failure | None:
    """The failure, if NVIDIA's runtime refused the pod: its CUDA is too new for the driver, or a GPU is unusable."""
    if not (refusal := re.search(r"nvidia-container-cli\S*: .*", message)):
        return None
    remedy = OLD_DRIVER_REMEDY if "unsatisfied condition: cuda" in refusal[0] else "Check the node's GPUs and driver."
    said = f"Node {pod['spec'].get('nodeName')} cannot give the pod its GPUs: {refusal[0][:600].rstrip('. ')}"
    return Failure(reason=Reason.DEVICE_ERROR, message=f"{said}. {remedy}")


def obstacle(pod: Json) -> Waiting | None:
    """What keeps a pod from starting, if it is more than the usual wait."""
    name = pod["metadata"]["name"]
    if refused := condition(pod, "PodScheduled", "False"):
        message = f"Pod {name} cannot be scheduled: {refused.get('message', refused.get('reason'))}"
        no_claim = "persistentvolumeclaim" in message and "not found" in message
        return blocked(Phase.PENDING, Reason.MISSING_VOLUME if no_claim else Reason.UNSCHEDULABLE, message)
    for container in _containers(pod):
        waiting = container["state"].get("waiting", {})
        if refusal := _refused_by_gpu_runtime(pod, waiting.get("message", "")):
            return Waiting(phase=Phase.STARTING, reason=Reason.DEVICE_ERROR, message=refusal.message)
        if reason := _WAITING_REASONS.get(waiting.get("reason")):
            message = f"Pod {name} cannot start: {waiting.get('message', waiting['reason'])}"
            return blocked(Phase.STARTING, reason, message)
    return None


def _reported(text: Any) -> Failure | None:
    """The failure in the supervisor's termination message, if it is valid. Users' code can write anything there."""
    try:
        failure = Failure.model_validate_json(text or "")
    except ValidationError:
        return None
    sane = all(0 <= (number or 0) < 2**31 for number in (failure.rank, failure.tokens))
    return failure if sane and failure.reason in set(Reason) else None


def _cause(pod: Json) -> Failure:
    status = pod["status"]
    if status.get("reason"):
        # The kubelet refused or ended the pod itself.
        message = f"The node ended the pod ({status['reason']}): {status.get('message', 'it gave no detail.')}"
        if status["reason"] in _NOT_ITS_FAULT:
            return Failure(reason=Reason.PREEMPTED, message=message)
        remedy = (
            "Request what the pod uses in workers.resources." if status["reason"] == "Evicted" else "Check the node."
        )
        return Failure(reason=Reason.EVICTED, message=f"{message} {remedy}")
    if disruption := condition(pod, "DisruptionTarget"):
        message = f"The cluster took the pod away: {disruption.get('message', disruption.get('reason'))}"
        return Failure(reason=Reason.PREEMPTED, message=message)
    for container in _containers(pod):
        ended = container["state"].get("terminated", {})
        reported = _reported(ended.get("message"))
        if ended.get("reason") == "OOMKilled" and not (reported and reported.reason == Reason.OUT_OF_MEMORY):
            message = f"Container {container['name']} went over its memory limit. {HOST_MEMORY_REMEDY}"
            return Failure(reason=Reason.OUT_OF_MEMORY, message=message)
        if reported := reported or _refused_by_gpu_runtime(pod, ended.get("message", "")):
            return reported
        if ended.get("exitCode") and not is_deleted(pod):
            last_words = " ".join(ended.get("message", "").split())[-600:]
            message = f"Container {container['name']} exited with code {ended['exitCode']}. {last_words}"
            return Failure(reason=Reason.CRASHED, message=message.strip())
    return Failure(reason=Reason.PREEMPTED, message="The pod was stopped before it finished.")


def failure(pod: Json) -> Failure | None:
    """Why the pod failed, or None if it has not."""
    if pod.get("status", {}).get("phase") != "Failed":
        return None
    cause = _cause(pod)
    return cause.model_copy(update={"pod": cause.pod or pod["metadata"]["name"]}).brief()
