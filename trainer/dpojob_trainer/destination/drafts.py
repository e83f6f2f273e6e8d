"""A folder of the destination that is written a file at a time, and counts only once it is published."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.outbox import outbox
from dpojob_trainer.destination.stretches import BucketStretches, VolumeStretches
from dpojob_trainer.runtime.atomic import flush_to_disk
from dpojob_trainer.storage import moves
from dpojob_trainer.storage.bucket import BucketFolder
from dpojob_trainer.storage.folder import Folder, crc32, file_chunks
from dpojob_trainer.storage.volume import VolumeFolder


class VolumeDraft:
    """A draft that lies beside its folder, under a name of this attempt's own, and is published by a move."""

    def __init__(self, job: JobConfig, folder: VolumeFolder, marker: str) -> None:
        self._folder, self._marker = folder, marker
        self.checksums: dict[str, int] = {}
        """Of the files that were read back."""
        self.path = folder.path.with_name(claim.draft_name(job, folder.name))
        self.path.mkdir(parents=True, exist_ok=True)
        self.stretches = VolumeStretches(self.path)

    def clear(self, is_outdated: Callable[[str], bool]) -> None:
        """Does nothing: what is there stays until it is replaced."""

    def add(self, file: Path, *, read_back: bool = False) -> None:
        # safetensors makes files that only their owner can read, and the next reader may be another user.
        if file.suffix == ".safetensors":
            # SMB and FUSE may refuse, and then the mount sets every file's mode.
            with contextlib.suppress(OSError):
                file.chmod(self.path.stat().st_mode & 0o666)
        flush_to_disk(file)
        if read_back and file.is_file() and file.name not in self.checksums:
            self.checksums[file.name] = crc32(file_chunks(file))

    def names(self) -> set[str]:
        # Listing the folder gets past what a network file system remembers of it.
        return {file.name for file in self.path.iterdir()}

    def publish(self) -> None:
        self._folder.fence()
        moves.publish(self.path, self._folder.path, self._marker)

    def publish_over(self, is_outdated: Callable[[str], bool]) -> None:
        """Publishes into a folder that may exist. Files that others have put there stay."""
        folder, ours = self._folder, self.names()
        if not folder.path.exists():
            self.publish()
            return
        for name in (self._marker, *(name for name in folder.names() if name in ours or is_outdated(name))):
            folder.remove(name)
        moves.move_into(self.path, folder.path, self._marker)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def leave(self) -> None:
        """Does nothing: the other ranks' files are in the same place."""


class BucketDraft:
    """A draft whose files are uploaded to their final keys as they are added. The marker waits for `publish`."""

    def __init__(self, folder: BucketFolder, marker: str) -> None:
        self._folder, self._marker = folder, marker
        self.path = Path(tempfile.mkdtemp(prefix=".", dir=outbox()))
        self.stretches = BucketStretches(folder)
        self.checksums: dict[str, int] = {}

    def clear(self, is_outdated: Callable[[str], bool]) -> None:
        """Removes the marker and the outdated files. Files that others have put in the folder stay."""
        names = self._folder.names() if self._marker else []
        for name in [self._marker] * (self._marker in names) + list(filter(is_outdated, names)):
            self._folder.remove(name)

    def _send(self, file: Path, *, read_back: bool) -> None:
        self._folder.upload(file)
        if read_back:
            self.checksums[file.name] = crc32(file_chunks(file))
        if read_back and crc32(self._folder.chunks(file.name)) != self.checksums[file.name]:
            self._folder.remove(file.name)
            message = f"{self._folder}/{file.name} does not read back as it was written. Check the object store."
            raise JobError(Reason.STORAGE_ERROR, message)
        file.unlink()

    def add(self, file: Path, *, read_back: bool = False) -> None:
        if file.is_dir():
            inner = BucketDraft(self._folder / file.name, "")
            for child in list(file.iterdir()):
                inner.add(child, read_back=read_back)
            inner.close()
        elif file.name != self._marker:
            self._send(file, read_back=read_back)

    def names(self) -> set[str]:
        return set(self._folder.names())

    def publish(self) -> None:
        self._send(self.path / self._marker, read_back=True)

    def publish_over(self, is_outdated: Callable[[str], bool]) -> None:
        self.publish()

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def leave(self) -> None:
        self.close()


Draft = VolumeDraft | BucketDraft


def begin(job: JobConfig, folder: Folder, marker: str) -> Draft:
    """Opens a draft of `folder`. Write each file under its `path` and then `add` it, or through its `stretches`.

    One rank may `clear`, `publish` and `close`; the others `leave`.
    """
    if isinstance(folder, BucketFolder):
        return BucketDraft(folder, marker)
    assert isinstance(folder, VolumeFolder)
    return VolumeDraft(job, folder, marker)


def trial_folder(job: JobConfig, parent: Folder) -> Folder:
    """Where the rehearsal writes. It is named as a draft, so after a crash the next attempt removes it."""
    return parent / claim.draft_name(job, "rehearsal")
