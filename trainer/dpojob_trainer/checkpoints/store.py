"""The checkpoints at the destination."""

import fnmatch
import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from safetensors.torch import load, save

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.algorithms.base import Resumption
from dpojob_trainer.checkpoints.names import Renaming
from dpojob_trainer.checkpoints.parts import PartReader, PartWriter, write_file
from dpojob_trainer.checkpoints.resume_from import Parent, refuse_damaged
from dpojob_trainer.destination import claim, drafts, manifest
from dpojob_trainer.destination.checks import Check, steps_to_keep
from dpojob_trainer.destination.drafts import Draft
from dpojob_trainer.destination.identity import Run, describe, write_run
from dpojob_trainer.destination.manifest import MANIFEST, CheckpointMetadata, Damaged, Manifest
from dpojob_trainer.destination.unfit import unfit
from dpojob_trainer.distributed.coordinator import Coordinator
from dpojob_trainer.distributed.meetings import Meetings
from dpojob_trainer.reporting.progress import Progress
from dpojob_trainer.storage.bucket import BucketFolder
from dpojob_trainer.storage.folder import Folder
from dpojob_trainer.storage.objects import PIECE_BYTES
from dpojob_trainer.storage.volume import SET_ASIDE


@dataclass(frozen=True)
class Stored:
    """A checkpoint whose files have been verified."""

    folder: Folder
    manifest: Manifest
    location: str
    is_own: bool = True
    """False for the checkpoint in `training.resumeFrom`."""

    def parts(self, rename: Renaming = str) -> PartReader:
        return PartReader(self.folder, self.manifest, rename)

    def resumption(self, precision: str) -> Resumption:
        state_dict = {name: tensor.clone() for name, tensor in load(self.folder.read(manifest.REF_LOGPS)).items()}
        state = self.manifest.state
        return Resumption(state.step, state_dict, self.is_own, state.precision in (None, precision))


class Store:
    """Finds, verifies, saves and prunes a run's checkpoints.

    Its methods are collective, but for `way_back` and `discard_all_but`. Ranks wait for disks through torchrun's
    store, which has no time limit.
    """

    def __init__(self, job: JobConfig, coordinator: Coordinator, destination: Folder | None = None) -> None:
        self._job, self._coordinator = job, coordinator
        self._destination = destination or claim.destination(job)
        self._root = self._destination / manifest.CHECKPOINTS
        self.steps: set[int] = set()
        """The steps that have a complete checkpoint, or will once the write in flight has ended."""

    def _not_shared(self, problem: str) -> JobError:
        remedy = (
            "Give every pod the same AWS_ENDPOINT_URL, of one object store."
            if isinstance(self._destination, BucketFolder)
            else "Use a volume that all the pods share, such as a ReadWriteMany claim, or s3://BUCKET/KEY."
        )
        start = f"output.destination: the pods do not see the same {self._job.spec.output.destination}"
        return JobError(Reason.BAD_SPEC, f"{start}: {problem}. {remedy}")

    def _check_all_see_it(self) -> None:
        """Checks that all pods share the destination. To a pod that does not, a sound checkpoint would seem damaged."""
        # A network file system remembers nothing of a new name.
        name = claim.draft_name(self._job, "probe")
        self._coordinator.run_on_leader(lambda: self._destination.write(name, b""))
        if not self._destination.has(name):
            raise self._not_shared(f"pod {self._coordinator.node} cannot see a file that the first pod wrote")
        self._coordinator.barrier()
        self._coordinator.run_on_leader(lambda: self._destination.remove(name))

    def _verify(self, folder: Folder, found: Manifest) -> None:
        share = sorted(found.checksums.items())[self._coordinator.rank :: self._coordinator.size]
        problems = self._coordinator.gather(manifest.first_damage(folder, share))
        if problem := self._coordinator.run_on_leader(lambda: next(filter(None, problems), None)):
            raise Damaged(problem)

    def _open(self, folder: Folder, run: Run) -> Stored:
        found = manifest.read_manifest(self._job, folder)
        if differences := found.run.differences(run):
            message = f"{folder} is of another run: {describe(differences)}. Move it away."
            raise JobError(Reason.DESTINATION_IN_USE, message)
        self._verify(folder, found)
        return Stored(folder, found, self._job.place(f"{manifest.CHECKPOINTS}/{folder.name}"))

    def open_parent(self, parent: Parent) -> Stored:
        try:
            self._verify(parent.folder, parent.manifest)
        except Damaged as problem:
            refuse_damaged(self._job, problem)
        return Stored(parent.folder, parent.manifest, str(self._job.spec.training.resume_from), is_own=False)

    def _complete(self) -> list[str]:
        return [folder.name for folder in manifest.stored_checkpoints(self._destination)]

    def _set_aside(self) -> list[str]:
        return [name for name in self._root.names() if name.startswith(f"{SET_ASIDE}step-")]

    def _none_is_sound(self, damaged: dict[str, str], needed_for: str | None) -> JobError:
        found = "; ".join([f"in {name}, {problem}" for name, problem in damaged.items()][:4]) or "none is complete"
        need = f"The run must be exported again, because {needed_for}. But " if needed_for else ""
        undo = "Undo that change, restore" if needed_for else "Restore"
        return JobError(
            Reason.BAD_CHECKPOINT,
            f"{need}{self._job.place(manifest.CHECKPOINTS)} has no sound checkpoint: {found}. Nothing was deleted. "
            f"{undo} a checkpoint from a backup, or finish copying it, and run the job again. "
            "To train from the start instead, choose another output.destination.",
        )

    def newest(self, run: Run, progress: Progress, needed_for: str | None = None) -> Stored | None:
        """The newest sound checkpoint, or None for a run that never had one.

        Damaged ones that are newer are set aside. `needed_for` says why a finished run needs one.
        """
        if self._job.spec.workers.replicas > 1:
            self._check_all_see_it()
        damaged: dict[str, str] = {}
        for name in (names := self._coordinator.run_on_leader(self._complete)):
            try:
                sound = self._open(self._root / name, run)
                break
            except Damaged as problem:
                damaged[name] = str(problem)
        else:
            if damaged or run.has_checkpoint or self._coordinator.run_on_leader(self._set_aside):
                raise self._none_is_sound(damaged, needed_for)
            return None
        # Training goes through these steps again, so their checkpoints can go.
        for name, why in damaged.items():
            progress.warn(f"Skipped checkpoints/{name}: {why}. Check the storage.")
            if self._coordinator.rank == 0:
                (self._root / name).set_aside(MANIFEST)
        self.steps = {manifest.step_of(name) for name in names if name not in damaged}
        return sound

    def open_step(self, step: int) -> Stored:
        """The checkpoint that `output.best` exports."""
        name = manifest.folder_name(step)
        try:
            return self._open(self._root / name, self.run)
        except Damaged as problem:
            raise JobError(
                Reason.BAD_CHECKPOINT,
                f"{self._job.place(manifest.CHECKPOINTS)}/{name} has the best weights, and is damaged: {problem}. "
                "Restore it from a backup, or move it away to export the best of the others, and run the job again.",
            ) from None

    def record(self, run: Run) -> None:
        """Writes `run.json`. Checkpoints from now on are of this run."""
        self.run = run
        self._coordinator.run_on_leader(lambda: write_run(self._job, run))

    def way_back(self, spoilt_step: int) -> str:
        """Advice on keeping the work of a run whose weights after that step gave a result that is not finite."""
        found = manifest.stored_checkpoints(self._destination)
        earlier = [folder for folder in found if folder.name < manifest.folder_name(spoilt_step)]
        if not found:
            return "Then run the job again."
        advice = "Then carry on in a new output.destination, with training.resumeFrom:"
        if earlier:
            return f"{advice} {manifest.location_of(self._job, earlier[0])}"
        doubt = "The only checkpoint has the very weights that gave this, so if it fails too, start without it."
        return f"{advice} {manifest.location_of(self._job, found[0])} ({doubt})"

    def _check_all_arrived(self, draft: Draft, names: Iterable[str]) -> set[str]:
        """Checks that rank 0 sees all these files in the draft, and returns the names of any others."""
        found, expected = draft.names(), set(names)
        if missing := sorted(expected - found):
            raise self._not_shared(f"the first pod cannot see {missing[0]}, which another wrote")
        return found - expected

    def _read_back(self, step: int, tensor: str, part: torch.Tensor) -> None:
        """Finds, verifies and reads the only checkpoint, as a restart would."""
        names, name = self._coordinator.run_on_leader(self._complete), manifest.folder_name(step)
        try:
            if names != [name]:
                raise Damaged("it is not listed")
            stored = self._open(self._root / name, self.run)
            if not stored.parts().read(tensor, torch.Size([len(part) * self._coordinator.size])).equal(part):
                raise Damaged("a part of a file differs")
        except Damaged as problem:
            start = f"{self._job.place(manifest.CHECKPOINTS)}: a trial checkpoint does not read back: {problem}."
            remedy = "Check the storage, and turn off any cache of its listings or files."
            raise JobError(Reason.STORAGE_ERROR, f"{start} {remedy}") from None
        self._coordinator.barrier()

    def _remove_all(self) -> None:
        for folder in manifest.stored_checkpoints(self._destination):
            folder.set_aside(MANIFEST)
        # A network file system keeps a deleted file's name until the last pod has let go of it.
        for pause in (0, 1, 2, 4):
            time.sleep(pause)
            self.discard_all_but(set())
            for leftover in fnmatch.filter(self._root.names(), claim.DRAFTS):
                self._root.remove(leftover)
            if not any(self._root.has(name) for name in self._root.names()):
                return
        raise unfit(self._job, "a checkpoint that was deleted is still there")

    def rehearse(self, checkpoint_bytes: int) -> None:
        """Saves, finds, verifies, reads and prunes a small checkpoint, in a folder of its own.

        If the real ones will go to a bucket in parts, so does this one.
        """
        folder, coordinator = drafts.trial_folder(self._job, self._root), self._coordinator
        trial = Store(self._job, coordinator, folder)
        trial.run = self.run.model_copy(update={"has_checkpoint": True})
        part = torch.arange(min(checkpoint_bytes // coordinator.size, PIECE_BYTES) // 4 + 1.0) + coordinator.rank
        state = CheckpointMetadata(step=0, synced=False, optimizer_steps={})
        trial.save(state, [("weight/trial", part)], save({}), {0}, coordinator)
        trial._read_back(0, "weight/trial", part)
        coordinator.run_on_leader(trial._remove_all)
        coordinator.run_on_leader(lambda: self._root.remove(folder.name))

    def _worth_keeping(self, checks: Sequence[Check]) -> set[int]:
        spec = self._job.spec
        return {*sorted(self.steps)[-spec.checkpoint.keep :], *steps_to_keep(checks, self.steps, spec.output.best)}

    def count_in(self, state: CheckpointMetadata) -> set[int]:
        """Notes a checkpoint that is about to be saved. Returns the steps to keep once it is complete."""
        self.steps = self.steps | {state.step}
        self.count_out(state.checks)
        return self.steps

    def count_out(self, checks: Sequence[Check]) -> bool:
        """Drops from `steps` those that are no longer worth keeping, and returns whether there were any."""
        before, self.steps = self.steps, self._worth_keeping(checks)
        return self.steps != before

    def discard_all_but(self, steps: set[int]) -> None:
        """For one rank to call, while no rank is writing a checkpoint."""
        kept = set(map(manifest.folder_name, steps))
        damaged = [self._root / name for name in self._set_aside()]
        for old in (*manifest.step_folders(self._destination), *damaged):
            if old.name not in kept:
                old.discard(MANIFEST)
        if self._root.has(manifest.REF_LOGPS_CACHE):
            self._root.remove(manifest.REF_LOGPS_CACHE)

    def save(
        self,
        state: CheckpointMetadata,
        slices: Iterable[tuple[str, torch.Tensor]],
        algorithm_state: bytes,
        kept: set[int],
        ranks: Meetings,
    ) -> Folder:
        """Writes a checkpoint, which appears only once it is whole, and then deletes all but the `kept` steps.

        It runs no collective of its own, so any thread may call it, with that thread's `ranks`.
        """
        folder = self._root / manifest.folder_name(state.step)
        writer = PartWriter(draft := drafts.begin(self._job, folder, MANIFEST))
        writer.write(slices)
        if ranks.rank == 0:
            writer.checksums[manifest.REF_LOGPS] = write_file(draft, manifest.REF_LOGPS, [algorithm_state])
        checksums = {name: checksum for mine in ranks.gather(writer.checksums) for name, checksum in mine.items()}
        if ranks.rank == 0:
            # In a bucket, an attempt with more ranks may have begun the same step.
            for stale in self._check_all_arrived(draft, checksums):
                folder.remove(stale)
            run = self.run.model_copy(update={"has_checkpoint": True, "export": None})
            listed = Manifest(run=run, state=state, ranks=ranks.size, parts=writer.parts, checksums=checksums)
            (draft.path / MANIFEST).write_text(json.dumps(listed.to_json()) + "\n")
            draft.add(draft.path / MANIFEST)
            draft.publish()
            self.discard_all_but(kept)
        draft.leave()
        ranks.barrier()
        if not self.run.has_checkpoint:
            self.run = self.run.model_copy(update={"has_checkpoint": True})
            ranks.run_on_leader(lambda: write_run(self._job, self.run))
        return folder
