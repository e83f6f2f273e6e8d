"""What to do about each kind of failure. A failure's own message is more exact, where the trainer knows more."""

from dpojob_api.status.failures import CARRY_ON, DOWNLOAD_REMEDY, JUDGE_REMEDY, STORAGE_FULL_REMEDY, Reason

REMEDIES: dict[str, str] = {
    Reason.BAD_SPEC: "Change the field that the message names.",
    Reason.BAD_DATA: "Mend the file that the message names. dpojob validate checks it without a cluster.",
    Reason.BAD_MODEL: "Check the model that the message names. A private or gated one needs HF_TOKEN in workers.env.",
    Reason.BAD_JUDGE: f"Mend what the message names in online.judge. {CARRY_ON}",
    Reason.BAD_CHECKPOINT: "Restore the checkpoint that the message names, or start over in a new output.destination.",
    Reason.BAD_EXPORT: "Change output.dtype or output.mergeAdapter as the message says. No step is trained again.",
    Reason.NOTHING_LEARNED: "Raise training.learningRate or mend the judge, and use a new output.destination.",
    Reason.JUDGE_FAILED: JUDGE_REMEDY,
    Reason.DOWNLOAD_FAILED: DOWNLOAD_REMEDY,
    Reason.DESTINATION_IN_USE: (
        "Put back the fields that the message names, or choose a new output.destination. "
        "There, training.resumeFrom keeps the steps so far."
    ),
    Reason.STORAGE_FULL: STORAGE_FULL_REMEDY,
    Reason.STORAGE_ERROR: "Check the volume or the object store, and its server.",
    Reason.DEVICE_ERROR: "Check the node's GPUs, and set NCCL_DEBUG=INFO in workers.env.",
    Reason.OUT_OF_MEMORY: "Give the job more of the memory that ran out, or need less: dpojob plan shows what fits.",
    Reason.NON_FINITE_LOSS: "Lower training.learningRate, in a new output.destination with training.resumeFrom.",
    Reason.STALLED: "Read its stack in logs/ at the destination. If it is only slow, raise timeouts.stallSeconds.",
    Reason.CRASHED: "Read the rank's log: kubectl dpo logs {name} --rank {rank}",
    Reason.PEER_LOST: "Look at the nodes of the other pods.",
    Reason.PREEMPTED: "None is needed: the job goes on by itself, and uses no restart.",
    Reason.EVICTED: "Request what the pod needs in workers.resources.",
    Reason.REJECTED: "Remove the obstacle that the message names, or mend workers.podTemplate.",
    Reason.UNSCHEDULABLE: "Add nodes or tolerations, or ask for less.",
    Reason.IMAGE_PULL: "Check the image's name and the pull secrets.",
    Reason.CONTAINER_CONFIG: "Create the Secret, ConfigMap or key that workers.env or envFrom names.",
    Reason.MISSING_VOLUME: "Create the claim, Secret or ConfigMap that the message names.",
    Reason.DEADLINE_EXCEEDED: "Raise runPolicy.activeDeadlineSeconds.",
    Reason.STARTUP_TIMEOUT: "Look at the pods' Events, or raise timeouts.startupSeconds.",
    Reason.JOB_DELETED: "To stop a job, suspend or delete the DPOJob, and not its Job.",
}
