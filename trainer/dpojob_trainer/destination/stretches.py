"""Files of a draft that one rank writes from its memory, or several ranks a stretch each.

For a file with several writers, the first opens it with `sharing`, each calls `write`, and then the first `complete`.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from dpojob_api.schema import Json
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.storage.bucket import BucketFolder
from dpojob_trainer.storage.errors import Conflict
from dpojob_trainer.storage.objects import PIECE_BYTES


def pieces_of(content: memoryview) -> Iterator[memoryview]:
    return (content[start : start + PIECE_BYTES] for start in range(0, len(content), PIECE_BYTES))


class VolumeStretches:
    """Ranks write at their own offsets of one file."""

    grain = 2**18
    """A stretch begins at a multiple of this."""
    # Two machines that write one file lose each other's bytes on Cloud Storage FUSE, and may on NFS.
    pods_can_share = False

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextlib.contextmanager
    def sharing(self, name: str) -> Iterator[str]:
        (self._path / name).touch()
        yield name

    def write(self, name: str, start: int, content: memoryview, shared_as: str | None) -> list[Json]:
        with (self._path / name).open("r+b" if shared_as else "wb") as stream:
            stream.seek(start)
            for piece in pieces_of(content):
                heartbeat.tick("a write")
                stream.write(piece)
            stream.flush()
            os.fsync(stream.fileno())
        return []

    def complete(self, name: str, shared_as: str, receipts: list[Json]) -> None:
        """Does nothing: the stretches are in their places."""

    def verify(self, name: str, start: int, content: memoryview) -> None:
        with (self._path / name).open("rb") as stream:
            stream.seek(start)
            for piece in pieces_of(content):
                heartbeat.tick("a checksum")
                if stream.read(len(piece)) != bytes(piece):
                    message = f"{self._path / name} does not read back as it was written. Check the volume."
                    raise JobError(Reason.STORAGE_ERROR, message)


class BucketStretches:
    """Ranks send their own parts of one upload. Nothing goes through the pod's disk."""

    # Some servers want all parts but the last to be of one size.
    grain = PIECE_BYTES
    pods_can_share = True

    def __init__(self, folder: BucketFolder) -> None:
        self._folder, self._objects = folder, folder.objects

    def sharing(self, name: str) -> contextlib.AbstractContextManager[str]:
        self._folder.fence()
        return self._objects.uploads.begun(self._folder.prefix + name)

    def write(self, name: str, start: int, content: memoryview, shared_as: str | None) -> list[Json]:
        def read(span: range) -> bytes:
            return bytes(content[span.start - start : span.stop - start])

        key = self._folder.prefix + name
        if not shared_as:
            self._objects.write(key, len(content), read, self._folder.fence)
            return []
        try:
            return self._objects.send_parts(key, shared_as, range(start, start + len(content)), read)
        except Conflict:
            self._folder.fence()
            message = f"The upload of {self._folder}/{name} was aborted. Keep other jobs and programs away from it."
            raise JobError(Reason.STORAGE_ERROR, message) from None

    def complete(self, name: str, shared_as: str, receipts: list[Json]) -> None:
        key = self._folder.prefix + name
        try:
            self._objects.complete(key, shared_as, receipts, self._folder.fence)
        except Conflict:
            # When the answer to a write is lost, its retry conflicts with it. Reading back tells whether that was all.
            self._folder.fence()
            self._objects.uploads.abort_noted(key)

    def _reads_as(self, key: str, start: int, content: memoryview) -> bool:
        found = self._objects.find(key)
        if not found or found.size < (stop := start + len(content)):
            return False
        done = 0
        try:
            for piece in self._objects.read(key, range(start, stop), found.etag):
                heartbeat.tick("a checksum")
                if piece != bytes(content[done : (done := done + len(piece))]):
                    return False
        except FileNotFoundError:
            # Another writer has found its own stretch wrong, and removed the object.
            return False
        return True

    def verify(self, name: str, start: int, content: memoryview) -> None:
        if not self._reads_as(self._folder.prefix + name, start, content):
            self._folder.remove(name)
            message = f"{self._folder}/{name} does not read back as it was written. Check the object store."
            raise JobError(Reason.STORAGE_ERROR, message)


Stretches = VolumeStretches | BucketStretches
