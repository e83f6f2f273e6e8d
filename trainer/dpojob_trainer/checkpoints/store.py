"""The checkpoints at the destination. Every function is collective, and waits for disks through the store."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from dpojob_api.failures import JobError, Reason
from dpojob_api.handoff import Handoff
from dpojob_trainer.checkpoints import manifest
from dpojob_trainer.checkpoints.manifest import Damaged, Manifest, Progressed
from dpojob_trainer.checkpoints.parts import PartWriter, write_file
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.files import discard, publish, replace_text
from dpojob_trainer.destination.identity import Run
from dpojob_trainer.gang import Gang
from dpojob_trainer.progress import Progress

_DAMAGED = "damaged-"


@dataclass(frozen=True)
class Stored:
    folder: Path
    manifest: Manifest


class Store:
    def __init__(self, job: Handoff, gang: Gang, run: Run) -> None:
        self._job, self._gang, self._run = job, gang, run
        self._root = job.destination / manifest.CHECKPOINTS

    def _check_my_share(self, folder: Path, found: Manifest) -> str:
        for name, expected in sorted(found.checksums.items())[self._gang.rank :: self._gang.size]:
            if not (folder / name).exists():
                return f"{name} is missing"
            try:
                if manifest.checksum(folder / name) != expected:
                    return f"{name} is cut short or changed"
            except OSError as error:
                # Once, the storage may only have faltered, and the checkpoint is worth another attempt.
                earlier = self._job.history.last_failure
                if earlier is None or earlier.reason != Reason.STORAGE_ERROR:
                    raise
                return f"{name} cannot be read ({error.strerror})"
        return ""

    def _open(self, folder: Path) -> Stored:
        found = manifest.read_manifest(folder)
        if differences := found.run.differences(self._run):
            message = f"{folder} is of another run, which differs in {', '.join(differences)}. Move it away."
            raise JobError(Reason.DESTINATION_IN_USE, message)
        problems = self._gang.gather(self._check_my_share(folder, found))
        if problem := self._gang.announce(lambda: next(filter(None, problems), None)):
            raise Damaged(problem)
        return Stored(folder, found)

    def newest(self, progress: Progress) -> Stored | None:
        for name in self._gang.announce(lambda: [it.name for it in manifest.stored_checkpoints(self._job.destination)]):
            try:
                return self._open(self._root / name)
            except Damaged as problem:
                progress.warn(f"Skipped checkpoints/{name}: {problem}. Check the storage.")
                self._gang.wait_for_all()
                if self._gang.rank == 0:
                    claim.check(self._job)
                    publish(self._root / name, self._root / f"{_DAMAGED}{name}")
        return None

    def _draft(self, name: str) -> Path:
        draft = claim.draft(self._job, self._root / name)
        draft.mkdir(parents=True, exist_ok=True)
        return draft

    def _check_all_arrived(self, draft: Path, names: Iterable[str]) -> None:
        # Listing the folder gets past what a network file system remembers of it.
        if missing := sorted(set(names) - {it.name for it in draft.iterdir()}):
            raise JobError(
                Reason.BAD_SPEC,
                f"output.destination: the first pod cannot see {missing[0]}, which another wrote. "
                "Use a volume that all the pods share.",
            )

    def rehearse(self) -> None:
        draft, names = self._draft("rehearsal"), [manifest.part_name(it, 0) for it in range(self._gang.size)]
        write_file(draft / names[self._gang.rank], {"nothing": torch.zeros(1)})
        self._gang.wait_for_all()
        if self._gang.rank == 0:
            self._check_all_arrived(draft, names)
            shutil.rmtree(draft)

    def save(
        self, state: Progressed, slices: Iterable[tuple[str, torch.Tensor]], scores: dict[str, torch.Tensor]
    ) -> Path:
        folder = self._root / manifest.folder_name(state.step)
        writer = PartWriter(draft := self._draft(folder.name))
        writer.write(slices)
        if self._gang.rank == 0:
            writer.checksums[manifest.SCORES] = write_file(draft / manifest.SCORES, scores)
        checksums = {name: it for mine in self._gang.gather(writer.checksums) for name, it in mine.items()}
        if self._gang.rank == 0:
            self._check_all_arrived(draft, checksums)
            listed = Manifest(
                run=self._run, state=state, ranks=self._gang.size, parts=writer.parts, checksums=checksums
            )
            replace_text(draft / manifest.MANIFEST, json.dumps(listed.to_json()) + "\n", durable=True)
            claim.check(self._job)
            publish(draft, folder)
            older = manifest.stored_checkpoints(self._job.destination)[self._job.spec.checkpoint.keep :]
            for old in (*older, *self._root.glob(f"{_DAMAGED}step-*")):
                discard(old)
            (self._root / manifest.FIRST_SCORES).unlink(missing_ok=True)
        self._gang.wait_for_all()
        return folder
