"""`training.resumeFrom`: a checkpoint of another run, which a new run carries on from."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import NoReturn

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.destination.identity import (
    FIXED_BY_A_CHECKPOINT,
    MODEL_FIELDS,
    Origin,
    Run,
    describe,
    of_training_data,
)
from dpojob_trainer.destination.manifest import (
    CHECKPOINTS,
    MANIFEST,
    Damaged,
    Manifest,
    read_manifest,
    stored_checkpoints,
)
from dpojob_trainer.destination.preparation import Preparation, start_time
from dpojob_trainer.storage.folder import Folder
from dpojob_trainer.storage.locate import read_only_folder

_LENGTH = "data.maxLength"
# With any of these changed, the steps that are done no longer say which pairs have been seen.
_DECIDE_THE_ORDER = {
    *("data", "data.evalFraction", "data.filters", "data.maxSamples", "data.pairing", "data.minScoreGap", "online"),
    *("data.train.source", "data.train.split", "data.train.subset", "training.globalBatchSize", "training.seed"),
    # Of a checkpoint in version 1, it is known only that something in this section differs.
    "training",
}
_DECIDE_THE_ROWS = ("data.mix[", "data.columns.completion", "data.columns.weight")


def check_fits(job: JobConfig, manifest: Manifest, run: Run, name: str) -> None:
    """Refuses a checkpoint whose tensors belong to another model or method than the job's."""
    differences = manifest.run.differences(run)
    fixed = {field: change for field, change in differences.items() if field in FIXED_BY_A_CHECKPOINT}
    optimizer = (
        "rmsprop" if any(tensor.startswith("square_avg/") for part in manifest.parts for tensor in part) else "adamw"
    )
    if optimizer != job.spec.training.optimizer:
        fixed["training.optimizer"] = f"was {optimizer}, and is now {job.spec.training.optimizer}"
    if fixed:
        raise JobError(Reason.BAD_SPEC, f"{name} does not fit this job: {describe(fixed)}. Put that back as it was.")


@dataclass(frozen=True)
class Parent:
    """The checkpoint in `training.resumeFrom`."""

    folder: Folder
    manifest: Manifest
    started: datetime | None = None
    """When its run began, where the manifest's format does not say."""

    @property
    def commits(self) -> dict[str, str]:
        """The Hub commits of its models.

        The checkpoint holds only what training changed, so the rest must come from the same commits.
        """
        return {field: commit for field, commit in self.manifest.run.commits.items() if field in MODEL_FIELDS}

    def _preparation(self, job: JobConfig, run: Run) -> Preparation:
        """The same data keeps its tokens and its split. Other data keeps only the date that the model has seen."""
        theirs, online = self.manifest.run, job.spec.online
        kept = theirs.preparation
        length = job.spec.data.max_length or kept.default_max_length
        is_same_data = of_training_data(theirs.contents) == of_training_data(run.contents)
        leaves_room_for_prompts = not online or online.max_new_tokens < length
        rules = kept if is_same_data and leaves_room_for_prompts else Preparation(time=kept.time)
        split_seed = (theirs if is_same_data else run).split_seed
        return rules.model_copy(update={"split_seed": split_seed}).dated(self.started or run.preparation.time)

    def carried_on_by(self, job: JobConfig, run: Run) -> Run:
        """`run`, with its origin in this checkpoint.

        The same data goes on where it stopped. Other data starts its first epoch, so that no pair is skipped.
        """
        theirs, step = self.manifest.run, self.manifest.state.step
        epochs_start = theirs.origin.epochs_start if theirs.origin else 0
        changed = theirs.differences(run).keys()
        # Where it is unset, long rows are dropped, and where it is set they are cut.
        drops_other_rows = (
            not theirs.preparation.by_earlier_rules and _LENGTH in theirs.settings.keys() ^ run.settings.keys()
        )
        is_other_commit = of_training_data(theirs.commits) != of_training_data(run.commits)
        reads_other_rows = any(field.startswith(_DECIDE_THE_ROWS) for field in changed) or (
            "loss.type" in changed and bool({theirs.settings.get("loss.type"), job.spec.loss.type} & {"sft", "kto"})
        )
        if _DECIDE_THE_ORDER & changed or drops_other_rows or is_other_commit or reads_other_rows:
            epochs_start = step
        origin = Origin(step=step, epochs_start=epochs_start)
        kept = {"start_rounding": theirs.start_rounding, "lora_targets": theirs.lora_targets}
        return run.model_copy(update={"origin": origin, "preparation": self._preparation(job, run), **kept})


def refuse_damaged(job: JobConfig, problem: Damaged) -> NoReturn:
    message = f"training.resumeFrom: {job.spec.training.resume_from} is damaged: {problem}."
    raise JobError(Reason.BAD_CHECKPOINT, f"{message} Restore it, or name another checkpoint.")


def open_parent(job: JobConfig, run: Run) -> Parent | None:
    """The checkpoint in `training.resumeFrom`, if that is set. It checks the manifest, and reads no tensor."""
    if not (location := job.spec.training.resume_from):
        return None
    folder, name = read_only_folder(job, location), f"training.resumeFrom: {location}"
    if not folder.has(MANIFEST):
        remedy = "Give a checkpoint's folder, as DESTINATION/checkpoints/step-00000200."
        if newest := stored_checkpoints(folder)[:1]:
            remedy = f"The newest checkpoint there is {location.rstrip('/')}/{CHECKPOINTS}/{newest[0].name}: give that."
        problem = f"has no {MANIFEST}" if folder.names() else "does not exist"
        raise JobError(Reason.BAD_CHECKPOINT, f"{name} {problem}. {remedy}")
    try:
        manifest = read_manifest(job, folder)
    except Damaged as problem:
        refuse_damaged(job, problem)
    check_fits(job, manifest, run, name)
    home = re.fullmatch(rf"(.+)/{CHECKPOINTS}/step-\d+/?", location)
    if manifest.run.preparation.time or not home:
        return Parent(folder, manifest)
    try:
        return Parent(folder, manifest, start_time(read_only_folder(job, home[1])))
    except (JobError, PermissionError):
        # The job may have the right to read the checkpoint and nothing around it.
        return Parent(folder, manifest)
