"""What a pod's status says about the attempt."""

from typing import Any

from pydantic import ValidationError

from dpojob_api.failures import OUT_OF_MEMORY_REMEDY, Failure, Reason
from dpojob_api.history import Waiting
from dpojob_api.schema import Json
from dpojob_api.status import Phase
from dpojob_operator.names import CONTAINER

_WAITING_REASONS = {
    "ErrImagePull": Reason.IMAGE_PULL,
    "ImagePullBackOff": Reason.IMAGE_PULL,
    "ErrImageNeverPull": Reason.IMAGE_PULL,
    "InvalidImageName": Reason.IMAGE_PULL,
    "CreateContainerConfigError": Reason.CONTAINER_CONFIG,
    "CreateContainerError": Reason.CONTAINER_CONFIG,
}


def condition(resource: Json, kind: str, status: str = "True") -> Json | None:
    conditions: list[Json] = resource.get("status", {}).get("conditions", [])
    return next((it for it in conditions if (it["type"], it["status"]) == (kind, status)), None)


def _containers(pod: Json) -> list[Json]:
    status = pod.get("status", {})
    return [*status.get("containerStatuses", []), *status.get("initContainerStatuses", [])]


def has_started(pod: Json) -> bool:
    return any(it["name"] == CONTAINER and it["state"].keys() & {"running", "terminated"} for it in _containers(pod))


def obstacle(pod: Json) -> Waiting | None:
    """What keeps a pod from starting, if it is more than the usual wait."""
    name = pod["metadata"]["name"]
    if refused := condition(pod, "PodScheduled", "False"):
        message = f"Pod {name} cannot be scheduled: {refused.get('message', refused.get('reason'))}"
        return Waiting(phase=Phase.PENDING, reason=Reason.UNSCHEDULABLE, message=message)
    for container in _containers(pod):
        waiting = container["state"].get("waiting", {})
        if reason := _WAITING_REASONS.get(waiting.get("reason")):
            message = f"Pod {name} cannot start: {waiting.get('message', waiting['reason'])}"
            return Waiting(phase=Phase.STARTING, reason=reason, message=message)
    return None


def _reported(text: Any) -> Failure | None:
    """The supervisor's termination message. Users' code can write anything there."""
    try:
        failure = Failure.model_validate_json(text or "")
    except ValidationError:
        return None
    return failure if failure.reason in set(Reason) and 0 <= (failure.rank or 0) < 2**31 else None


def _cause(pod: Json) -> Failure:
    status = pod["status"]
    if status.get("reason"):
        # The kubelet refused or ended the pod itself.
        message = f"The node ended the pod ({status['reason']}): {status.get('message', 'it gave no detail.')}"
        return Failure(reason=Reason.EVICTED, message=message)
    if disruption := condition(pod, "DisruptionTarget"):
        message = f"The cluster took the pod away: {disruption.get('message', disruption.get('reason'))}"
        return Failure(reason=Reason.PREEMPTED, message=message)
    for container in _containers(pod):
        ended = container["state"].get("terminated", {})
        if ended.get("reason") == "OOMKilled":
            message = f"Container {container['name']} went over its memory limit. {OUT_OF_MEMORY_REMEDY}"
            return Failure(reason=Reason.OUT_OF_MEMORY, message=message)
        if reported := _reported(ended.get("message")):
            return reported
        if ended.get("exitCode") and not pod["metadata"].get("deletionTimestamp"):
            last_words = " ".join(ended.get("message", "").split())[-600:]
            message = f"Container {container['name']} exited with code {ended['exitCode']}. {last_words}"
            return Failure(reason=Reason.CRASHED, message=message.strip())
    return Failure(reason=Reason.PREEMPTED, message="The pod was stopped before it finished. Run the job again.")


def failure(pod: Json) -> Failure | None:
    if pod.get("status", {}).get("phase") != "Failed":
        return None
    cause = _cause(pod)
    return cause.model_copy(update={"pod": cause.pod or pod["metadata"]["name"]}).brief()
