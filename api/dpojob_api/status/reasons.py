"""For each failure reason: its cause, its remedy, and whether the job restarts.

The restart policy, the operator's messages, `kubectl dpo status` and docs/failures.md all read this table.
"""

from dataclasses import dataclass
from enum import Enum, auto

from dpojob_api.spec.judge_roles import ONLINE_JUDGE
from dpojob_api.status.failures import (
    CARRY_ON,
    DOWNLOAD_REMEDY,
    STORAGE_FULL_REMEDY,
    UPLOAD_REMEDY,
    Reason,
)


class Restart(Enum):
    """Whether another attempt follows a failure."""

    NEVER = auto()
    RETRYABLE = auto()
    """Yes, while `runPolicy.maxRestarts` lasts."""
    WITH_LESS_MEMORY = auto()
    """Retryable, if the micro-batch can still shrink."""
    IF_IT_HAS_RUN = auto()
    """Retryable, if an earlier attempt ran: the nodes that it had may come back."""
    FREE = auto()
    """Always, and it uses no restart."""


@dataclass(frozen=True)
class Explanation:
    """One row of the table. A failure's own message is more exact, where its author knows more."""

    restart: Restart
    cause: str
    """In Markdown, for the manual."""
    remedy: str
    """In plain text. `{name}` and `{rank}` stand for the job and the rank that failed."""
    more: str = ""
    """What the manual adds to the remedy, in Markdown."""


STARTUP_REASONS: dict[str, Explanation] = {
    Reason.REJECTED: Explanation(
        Restart.NEVER,
        "The API server refused an object or a pod: a policy, a quota, a Pod Security level, a missing ServiceAccount, "
        "or a name already in use.",
        "Remove the obstacle that the message names, or mend workers.podTemplate.",
        "A policy, a quota or a Pod Security level is waited out with no limit. An invalid Job, as from a misspelt "
        "`podTemplate`, fails at once.",
    ),
    Reason.UNSCHEDULABLE: Explanation(
        Restart.IF_IT_HAS_RUN,
        "No node has the GPUs or the memory.",
        "Add nodes or tolerations, or ask for less in workers.",
    ),
    Reason.MISSING_VOLUME: Explanation(
        Restart.NEVER,
        "A claim is missing, or a Secret or ConfigMap that `podTemplate` mounts.",
        "Create the claim or other source of the volume, or correct its name.",
    ),
    Reason.IMAGE_PULL: Explanation(
        Restart.NEVER,
        "The image cannot be pulled.",
        "Check the image's name and the pull secrets.",
    ),
    Reason.CONTAINER_CONFIG: Explanation(
        Restart.NEVER,
        "A Secret, ConfigMap or key in `workers.env` or `envFrom` is missing.",
        "Create the Secret, ConfigMap or key, or correct its name.",
    ),
    Reason.STARTUP_TIMEOUT: Explanation(
        Restart.RETRYABLE,
        "Anything else, such as a slow pull, a volume that does not mount, or pods that cannot reach each other.",
        "Look at the pods' Events, or raise timeouts.startupSeconds.",
        "`kubectl get events` lists them.",
    ),
}
"""What keeps the pods from starting."""

RUN_REASONS: dict[str, Explanation] = {
    Reason.BAD_SPEC: Explanation(
        Restart.NEVER,
        "A setting cannot work with this model, machine or destination, or the Hub refuses `output.hub`.",
        "Change the field that the message names.",
    ),
    Reason.BAD_DATA: Explanation(
        Restart.NEVER,
        "A file is missing, or a row is in no known [format](data.md).",
        "Mend the file that the message names. dpojob validate checks it without a cluster.",
    ),
    Reason.BAD_MODEL: Explanation(
        Restart.NEVER,
        "A model or adapter does not exist, is gated or damaged, is quantized other than in MXFP4 or FP8, needs remote "
        "code, is not a causal language model, or does not match the job's other models, like a reference with another "
        "vocabulary.",
        "Check the model that the message names. A private or gated one needs HF_TOKEN in workers.env.",
        "One with remote code needs `model.trustRemoteCode`.",
    ),
    Reason.BAD_JUDGE: Explanation(
        Restart.NEVER,
        "The [judge](online.md) cannot be loaded, returns the wrong shape, or is refused by its API.",
        f"Mend what the message names in the judge. {CARRY_ON}",
        "A change to `evaluation.judge` needs none.",
    ),
    Reason.BAD_CHECKPOINT: Explanation(
        Restart.NEVER,
        "Every checkpoint of the run is damaged, or the one in `training.resumeFrom` is missing or damaged. Nothing "
        "was deleted.",
        "Restore the checkpoint that the message names, or start over in a new output.destination.",
    ),
    Reason.BAD_EXPORT: Explanation(
        Restart.NEVER,
        "The [export](training.md) does not give the trained model's log-probabilities, or fp16 cannot hold a weight.",
        "Change output.dtype or output.mergeAdapter as the message says. No step is trained again.",
    ),
    Reason.NOTHING_LEARNED: Explanation(
        Restart.NEVER,
        "No weight changed, or the judge never picked an answer.",
        "Raise training.learningRate or mend the judge, and use a new output.destination.",
    ),
    Reason.DEGENERATED: Explanation(
        Restart.NEVER,
        "The model's answers, or the likelihood of the chosen answers, have [collapsed](evaluation.md#degenerated) "
        "against the starting model's.",
        "Export the last sound step, or carry on from it with a lower training.learningRate, as the message says.",
    ),
    Reason.JUDGE_FAILED: Explanation(
        Restart.RETRYABLE,
        "The judge failed many times in a row. The message has its last error.",
        ONLINE_JUDGE.remedy,
    ),
    Reason.DOWNLOAD_FAILED: Explanation(
        Restart.RETRYABLE,
        "A model or dataset cannot be downloaded, because the Hub cannot be reached.",
        DOWNLOAD_REMEDY,
        "For that, copy the model or dataset to a claim, and set its `source` to the `pvc://` location.",
    ),
    Reason.UPLOAD_FAILED: Explanation(
        Restart.RETRYABLE,
        "The Hub stayed unavailable for [`output.hub`](hub.md), or does not hold what was sent.",
        UPLOAD_REMEDY,
    ),
    Reason.DESTINATION_IN_USE: Explanation(
        Restart.NEVER,
        "The destination holds another run, or another job is writing there.",
        "Put back the fields that the message names, or choose a new output.destination. "
        "There, training.resumeFrom keeps the steps so far.",
    ),
    Reason.STORAGE_FULL: Explanation(
        Restart.NEVER,
        "The destination, the pod's home or [`/dev/shm`](troubleshooting.md#devshm-is-full) is full, or the "
        "destination has no room for the export and a checkpoint.",
        STORAGE_FULL_REMEDY,
    ),
    Reason.STORAGE_ERROR: Explanation(
        Restart.RETRYABLE,
        "A volume gave an I/O error, or the [object store](storage.md) stayed unavailable.",
        "Check the volume or the object store, and its server.",
    ),
    Reason.DEVICE_ERROR: Explanation(
        Restart.RETRYABLE,
        "CUDA or NCCL reported an error, the driver or the GPU is too old, or NVIDIA's container runtime refused the "
        "pod. The message names the GPU and its node.",
        "Check the node's GPUs, and set NCCL_DEBUG=INFO in workers.env.",
        "[Troubleshooting](troubleshooting.md) lists the usual device errors.",
    ),
    Reason.OUT_OF_MEMORY: Explanation(
        Restart.WITH_LESS_MEMORY,
        "The GPU or the container ran out of memory.",
        "Give the job more of the memory that ran out, or need less: dpojob plan shows what fits.",
        "To [need less](planning.md), lower `training.microBatchTokens`, raise `zero.stage`, or offload. One long pair "
        "needs [other settings](long-pairs.md).",
    ),
    Reason.NON_FINITE_LOSS: Explanation(
        Restart.NEVER,
        "The loss, its gradient or an exported weight is NaN or infinite.",
        "Lower training.learningRate, in a new output.destination with training.resumeFrom.",
        "The message names the checkpoint to resume from.",
    ),
    Reason.STALLED: Explanation(
        Restart.RETRYABLE,
        "No rank made progress for `timeouts.stallSeconds`, or a pod is frozen. `rank` and `pod` name the one that is "
        "behind.",
        "Read its stack in logs/ at the destination. If it is only slow, raise timeouts.stallSeconds.",
        "On GPUs, [NCCL's flight record](troubleshooting.md) is there too.",
    ),
    Reason.CRASHED: Explanation(
        Restart.RETRYABLE,
        "An unexpected error, or a signal that ended a process.",
        "Read the rank's log: kubectl dpo logs {name} --rank {rank}",
    ),
    Reason.PEER_LOST: Explanation(
        Restart.RETRYABLE,
        "A rank's connection closed, or NCCL aborted it with no CUDA error, and no other cause was reported.",
        "Look at the nodes of the other pods.",
    ),
    Reason.PREEMPTED: Explanation(
        Restart.FREE,
        "A pod was deleted, drained or sent SIGTERM, its node shut down, or Kueue suspended its Job.",
        "None is needed: the job goes on by itself, and uses no restart.",
    ),
    Reason.NO_PROGRESS: Explanation(
        Restart.NEVER,
        "The job was [preempted again and again](recovery.md#frequent-preemptions), each time before it could save "
        "anything.",
        "Give the job nodes that stay longer, or a higher priority. If it is a checkpoint that takes too long, raise "
        "timeouts.shutdownSeconds.",
    ),
    Reason.EVICTED: Explanation(
        Restart.RETRYABLE,
        "The node ended or refused the pod, for example because of its disk use.",
        "Request what the pod needs in workers.resources.",
    ),
    Reason.JOB_DELETED: Explanation(
        Restart.RETRYABLE,
        "Someone deleted the Kubernetes Job that runs the DPOJob's pods.",
        "To stop a job, suspend or delete the DPOJob, and not its Job.",
        "A job in a Kueue queue does not restart, because Kueue can delete the Job of a Workload that it deactivated.",
    ),
    Reason.DEADLINE_EXCEEDED: Explanation(
        Restart.NEVER,
        "The attempts have together used up `runPolicy.activeDeadlineSeconds`.",
        "Raise runPolicy.activeDeadlineSeconds.",
    ),
}
"""What ends an attempt at any time."""

REASONS = STARTUP_REASONS | RUN_REASONS
