"""`training.resumeFrom`: a checkpoint of another run, which a new run carries on from."""

from dataclasses import dataclass
from typing import NoReturn

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.destination.identity import FIXED_BY_A_CHECKPOINT, MODEL_FIELDS, Origin, Run, describe
from dpojob_trainer.destination.manifest import (
    CHECKPOINTS,
    MANIFEST,
    Damaged,
    Manifest,
    read_manifest,
    stored_checkpoints,
)
from dpojob_trainer.storage.folder import Folder
from dpojob_trainer.storage.locate import read_only_folder

_TRAIN = "data.train.source"
# With any of these changed, the steps that are done no longer say which pairs have been seen.
_DECIDE_THE_ORDER = {
    *("data", "data.evalFraction", "data.filters", "data.maxSamples", "online"),
    *(_TRAIN, "data.train.split", "data.train.subset", "training.globalBatchSize", "training.seed"),
    # Of a checkpoint in version 1, it is known only that something in this section differs.
    "training",
}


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

    @property
    def commits(self) -> dict[str, str]:
        """The Hub commits of its models.

        The checkpoint holds only what training changed, so the rest must come from the same commits.
        """
        return {field: commit for field, commit in self.manifest.run.commits.items() if field in MODEL_FIELDS}

    def carried_on_by(self, run: Run) -> Run:
        """`run`, with its origin in this checkpoint.

        The same data goes on where it stopped. Other data starts its first epoch, so that no pair is skipped.
        """
        theirs, step = self.manifest.run, self.manifest.state.step
        epochs_start = theirs.origin.epochs_start if theirs.origin else 0
        if _DECIDE_THE_ORDER & theirs.differences(run).keys() or theirs.commits.get(_TRAIN) != run.commits.get(_TRAIN):
            epochs_start = step
        origin = Origin(step=step, epochs_start=epochs_start)
        return run.model_copy(update={"origin": origin, "start_rounding": theirs.start_rounding})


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
    return Parent(folder, manifest)
