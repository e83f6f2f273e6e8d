"""Reads and writes `.lock`, in a bucket and on a volume."""

import contextlib
import fcntl
import json
import os
import socket
import time
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import BinaryIO, Protocol

from dpojob_api.schema import Json
from dpojob_api.status.status import now
from dpojob_trainer.destination.claim import LOCK, Claim, parse
from dpojob_trainer.storage.bucket import BucketFolder
from dpojob_trainer.storage.errors import Conflict

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class Reading:
    """What `.lock` held at one moment."""

    version: str
    """Changes with every write."""
    claim: Claim | None
    fields: Json
    age: float = 0
    """The seconds since the last write, where a server can tell."""
    holder_lives: bool | None = None
    """None where only renewals can tell."""

    @classmethod
    def of(cls, content: bytes, version: str) -> "Reading":
        signature = parse(content)
        return cls(version, signature, json.loads(content) if signature else {})

    @property
    def lease(self) -> str | None:
        """Names the process that holds it."""
        return self.fields.get("lease")

    @property
    def is_released(self) -> bool:
        if self.claim is None:
            return not self.holder_lives
        return "lease" in self.fields and self.lease is None


class LockFile(Protocol):
    """The storage of `.lock`."""

    def read(self) -> Reading | None: ...

    def replace(self, seen: Reading | None, fields: Json) -> bool:
        """Takes the lock, unless it has changed since it was seen."""

    def rewrite(self, seen: Reading, fields: Json) -> None:
        """Renews or releases the holder's own lock. It never writes over that of one that has taken over."""

    def close(self) -> None: ...


class BucketLockFile:
    """`.lock` in a bucket, where a conditional write decides between rivals."""

    def __init__(self, folder: BucketFolder) -> None:
        self._objects, self._key = folder.objects, folder.prefix + LOCK

    def read(self) -> Reading | None:
        try:
            answer = self._objects.call("get_object", Key=self._key)
        except FileNotFoundError:
            return None
        date = answer["ResponseMetadata"]["HTTPHeaders"].get("date")
        age = ((parsedate_to_datetime(date) if date else now()) - answer["LastModified"]).total_seconds()
        return replace(Reading.of(answer["Body"], answer["ETag"]), age=age)

    def replace(self, seen: Reading | None, fields: Json) -> bool:
        try:
            body = json.dumps(fields).encode()
            self._objects.if_unchanged("put_object", self._key, seen.version if seen else None, Body=body)
        except Conflict:
            return False
        return True

    def rewrite(self, seen: Reading, fields: Json) -> None:
        self.replace(seen, fields)

    def close(self) -> None:
        """Nothing stays open."""


def _is_flocked(file: BinaryIO) -> bool | None:
    """Whether another open file holds its flock. None on a volume without flock."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    return False


def _mount_of(file: BinaryIO) -> str:
    """Names the scope in which an flock is sure to be seen: one mount of the volume, under one running kernel."""
    kernel = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()
    return f"{kernel}/{os.fstat(file.fileno()).st_dev}"


class VolumeLockFile:
    """`.lock` on a volume. The holder also keeps an flock, which spares others the wait for its lease.

    An flock that is held shows that the holder lives. One that is free shows that it died only on the holder's own
    mount, because NFS and FUSE may grant each node the same lock.
    """

    def __init__(self, folder: Path, patience_seconds: float) -> None:
        self._path, self._draft = folder / LOCK, folder / f".{LOCK}.partial"
        self._patience, self._blocked_since = patience_seconds, dict[int, float]()
        self._file: BinaryIO | None = None
        self._mount: str | None = None

    def read(self) -> Reading | None:
        try:
            with self._path.open("rb") as file:
                content, is_flocked, mount = file.read(), _is_flocked(file), _mount_of(file)
        except FileNotFoundError:
            return None
        seen = Reading.of(content, content.hex())
        if "lease" in seen.fields:
            return replace(seen, holder_lives=is_flocked if is_flocked or seen.fields.get("mount") == mount else None)
        # A running job keeps its image, whose trainer may hold no lease. Without flock, only its status shows life.
        with contextlib.suppress(FileNotFoundError):
            seen = replace(seen, version=f"{seen.version}/{self._path.with_name('status.json').stat().st_mtime_ns}")
        return replace(seen, holder_lives=is_flocked)

    def _new_draft(self) -> BinaryIO | None:
        """Creates the draft of the next lock, or returns None if another process has it.

        One that a killed process left is removed in time.
        """
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            return self._draft.open("xb")
        with contextlib.suppress(FileNotFoundError):
            since = self._blocked_since.setdefault(self._draft.stat().st_mtime_ns, time.monotonic())
            if time.monotonic() - since > self._patience:
                self._draft.unlink()
        return None

    def _flock_draft(self, draft: BinaryIO) -> str | None:
        """Takes the draft's flock. Returns the mount on which that can be seen, if it can."""
        with contextlib.suppress(OSError):
            fcntl.flock(draft, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with self._draft.open("rb") as again:
            return _mount_of(draft) if _is_flocked(again) else None

    def replace(self, seen: Reading | None, fields: Json) -> bool:
        """Takes the lock with a new file, because an earlier attempt may go on writing to the old one for ever."""
        if (draft := self._new_draft()) is None:
            return False
        with contextlib.ExitStack() as undo:
            undo.callback(self._draft.unlink, missing_ok=True)
            undo.callback(draft.close)
            current = self.read()
            if (current and current.version) != (seen and seen.version):
                return False
            # A holder that has just begun removes every draft.
            with contextlib.suppress(FileNotFoundError):
                self._file, self._mount = draft, self._flock_draft(draft)
                self._write(fields)
                self._draft.replace(self._path)
                undo.pop_all()
                return True
        return False

    def _write(self, fields: Json) -> None:
        """Writes in place. A renewal changes only hex digits, so a concurrent read still finds the signature."""
        assert self._file
        content = json.dumps(fields | {"mount": self._mount}).encode().ljust(self._file.tell())
        self._file.seek(0)
        self._file.write(content)
        self._file.flush()
        os.fsync(self._file.fileno())

    def rewrite(self, seen: Reading, fields: Json) -> None:
        self._write(fields)

    def close(self) -> None:
        if self._file:
            self._file.close()
