"""Lists, reads and writes the objects of a bucket. Large ones move in pieces, several at a time."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from dpojob_api.schema import Json
from dpojob_api.spec.locations import bucket_and_key
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.storage.errors import Conflict, Unsupported
from dpojob_trainer.storage.folder import Fence, Fencing
from dpojob_trainer.storage.uploads import Uploads

if TYPE_CHECKING:
    from dpojob_trainer.storage.s3 import Client

Item = TypeVar("Item")
Result = TypeVar("Result")

PIECE_BYTES = 8 * 2**20
AT_ONCE = 8
OUTAGE_STALLS = 3
"""How long an outage is waited out, in multiples of `timeouts.stallSeconds`."""
# S3's limits on an upload in parts.
SMALLEST_PART, _LARGEST_COPY, _MOST_PARTS = 5 * 2**20, 2**32, 10_000
_CONFLICTS = 5


class Object(NamedTuple):
    """An object's entry in a listing."""

    key: str
    size: int
    etag: str


def _in_order(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Maps `work` over the items on several threads.

    Unlike Executor.map, it holds only a few results, and an error waits for nothing that is still running.
    """
    pool, pending = ThreadPoolExecutor(AT_ONCE), deque[Future[Result]]()
    try:
        for item in items:
            pending.append(pool.submit(copy_context().run, work, item))
            if len(pending) == AT_ONCE:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _pieces(span: range, size: int) -> list[range]:
    return [range(start, min(start + size, span.stop)) for start in span[::size]]


def _header(span: range) -> str:
    return f"bytes={span.start}-{span.stop - 1}"


def _bare(etag: str) -> str:
    """An ETag without its quotes, and without the `W/` that a proxy may add. It need not be a digest."""
    return etag.removeprefix("W/").strip('"')


class Objects:
    """The objects of one bucket. `home` is the folder that is written to: empty, or with a slash at its end."""

    def __init__(self, client: "Client", home: str = "") -> None:
        self.call, self.url, self.home = client.call, client.url, home
        self._client, self.uploads = client, Uploads(self, home)

    def within(self, name: str) -> "Objects":
        return Objects(self._client, f"{self.home}{name}/")

    def _listed(self, key: str) -> Object | None:
        return next((found for found in self.under(key, deep=False) if found.key == key), None)

    def find(self, key: str) -> Object | None:
        try:
            found = self.call("head_object", Key=key)
        except FileNotFoundError:
            return None
        except JobError as error:
            if error.failure.reason != Reason.BAD_SPEC:
                raise
            # The answer to HEAD has no body, so only another request can tell a passing fault from a wrong key.
            return self._listed(key)
        return Object(key, found["ContentLength"], found.get("ETag", ""))

    def _pages(self, prefix: str, **options: Any) -> Iterator[Json]:
        while True:
            yield (page := self.call("list_objects_v2", Prefix=prefix, **options))
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def under(self, prefix: str, *, deep: bool = True) -> Iterator[Object]:
        """The objects with that prefix, less the empty ones that some tools make to stand for folders."""
        for page in self._pages(prefix, **({} if deep else {"Delimiter": "/"})):
            found = (Object(entry["Key"], entry["Size"], entry.get("ETag", "")) for entry in page.get("Contents", ()))
            yield from (stored for stored in found if not stored.key.endswith("/"))

    def names(self, prefix: str) -> list[str]:
        """The names of the files and folders directly under that prefix."""
        pages = list(self._pages(prefix, Delimiter="/"))
        keys = [entry["Key"] for page in pages for entry in page.get("Contents", ())]
        keys += [entry["Prefix"] for page in pages for entry in page.get("CommonPrefixes", ())]
        return sorted({key.removeprefix(prefix).rstrip("/") for key in keys} - {""})

    def read(self, key: str, span: range, etag: str | None = None) -> Iterator[bytes]:
        """Yields that span of an object, in pieces. With `etag`, an object that has changed is an error."""

        def has_changed(answer: Json) -> bool:
            if not etag or _bare(answer.get("ETag", etag)) == _bare(etag):
                return False
            # Some servers list an object with another ETag than they send it with.
            return not (listed := self._listed(key)) or _bare(listed.etag) != _bare(etag)

        def piece(part: range) -> bytes:
            answer = self.call("get_object", Key=key, Range=_header(part))
            if len(answer["Body"]) != len(part) or has_changed(answer):
                message = f"{self.url(key)} changed while it was being read. Leave it as it is until the job ends."
                raise JobError(Reason.STORAGE_ERROR, message)
            return bytes(answer["Body"])

        return _in_order(piece, _pieces(span, PIECE_BYTES))

    def delete(self, keys: Iterable[str], fence: Fence | None = None) -> None:
        """Deletes those objects. A request that an outage has held up passes the fence before it is sent again."""

        def one(key: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self.call("delete_object", before_retry=fence, Key=key)

        deque(_in_order(one, keys), maxlen=0)

    def if_unchanged(self, method: str, key: str, etag: str | None, **options: Any) -> Json:
        """A write that raises Conflict unless the object has that ETag or, with None, is absent."""
        return self._change(method, key, **options, **({"IfNoneMatch": "*"} if etag is None else {"IfMatch": etag}))

    def _change(self, method: str, key: str, **options: Any) -> Json:
        try:
            return self.call(method, Key=key, **options)
        except FileNotFoundError:
            # The object or the upload has gone.
            raise Conflict(self.url(key)) from None

    def _commit(self, method: str, key: str, found: Object | None, fencing: Fencing | None, **options: Any) -> None:
        """Makes a write visible. `found` is what the object was before the fence that gave `fencing`.

        So however long the process sleeps after the fence, it cannot replace what another has written since.
        """
        if fencing in (None, Fencing.UPLOADS):
            self._change(method, key, **options)
        else:
            quote = '"' * (fencing == Fencing.QUOTED_ETAG)
            self.if_unchanged(method, key, f"{quote}{_bare(found.etag)}{quote}" if found else None, **options)

    def _copy_part(self, key: str, span: range, part: Json) -> str:
        source = {"CopySource": {"Bucket": self._client.bucket, "Key": key}, "CopySourceRange": _header(span)}
        if etag := self._change("upload_part_copy", key, **source, **part).get("CopyPartResult", {}).get("ETag"):
            return str(etag)
        raise Unsupported(Reason.BAD_SPEC, f"{self.url(key)}: the object store does not copy parts.")

    def _write_parts(self, key: str, size: int, read: Callable[[range], bytes], fence: Fence, keep: int) -> None:
        copies = _pieces(range(keep), math.ceil(keep / math.ceil(keep / _LARGEST_COPY))) if keep else []
        fresh = _pieces(range(size), max(PIECE_BYTES, math.ceil(size / (_MOST_PARTS - len(copies)))))
        with self.uploads.begun(key) as upload:

            def send(numbered: tuple[int, range]) -> Json:
                number, span = numbered
                part: Json = {"PartNumber": number, "UploadId": upload}
                if number > len(copies):
                    etag = self._change("upload_part", key, Body=read(span), **part)["ETag"]
                else:
                    etag = self._copy_part(key, span, part)
                return {"PartNumber": number, "ETag": etag}

            self.complete(key, upload, list(_in_order(send, enumerate([*copies, *fresh] or [range(0)], 1))), fence)

    def send_parts(self, key: str, upload: str, span: range, read: Callable[[range], bytes]) -> list[Json]:
        """Adds that span of the object to an upload that others add to as well. Returns what `complete` needs of it.

        It must begin at a multiple of PIECE_BYTES, and end at one or with the object.
        """

        def send(piece: range) -> Json:
            part: Json = {"PartNumber": piece.start // PIECE_BYTES + 1}
            return part | {"ETag": self._change("upload_part", key, Body=read(piece), UploadId=upload, **part)["ETag"]}

        return list(_in_order(send, _pieces(span, PIECE_BYTES)))

    def complete(self, key: str, upload: str, parts: list[Json], fence: Fence) -> None:
        """Makes an upload the object. Raises Conflict if another attempt has come in since the fence."""
        found, listed = self.find(key), {"Parts": parts}
        self._commit("complete_multipart_upload", key, found, fence(), MultipartUpload=listed, UploadId=upload)

    def write_once(self, key: str, content: bytes, fence: Fence, *, in_parts: bool = False) -> None:
        """Writes a small object. Raises Conflict if another attempt has come in since the fence."""
        if not in_parts:
            found = self.find(key)
            if (fencing := fence()) != Fencing.UPLOADS:
                return self._commit("put_object", key, found, fencing, Body=content)
        return self._write_parts(key, len(content), lambda span: content[span.start : span.stop], fence, 0)

    def write(self, key: str, size: int, read: Callable[[range], bytes], fence: Fence, *, keep: int = 0) -> None:
        """Writes an object from the `size` bytes that `read` gives.

        They follow the object's first `keep` bytes, which the server copies. `keep` is 0, or at least SMALLEST_PART.
        """
        # When the answer to a write is lost, its retry conflicts with it. So a conflict gets a few more tries.
        for _ in range(_CONFLICTS):
            with contextlib.suppress(Conflict):
                if not keep and size <= PIECE_BYTES:
                    return self.write_once(key, read(range(size)), fence)
                fence()
                return self._write_parts(key, size, read, fence, keep)
        message = f"{self.url(key)} keeps changing as it is written. Keep other jobs and programs away from it."
        raise JobError(Reason.STORAGE_ERROR, message)


def connect(bucket: str, stall_seconds: float, home: str = "", *, outage_seconds: float | None = None) -> Objects:
    # A job with no s3:// location never pays for loading botocore.
    from dpojob_trainer.storage.s3 import Client

    return Objects(Client(bucket, stall_seconds, outage_seconds or OUTAGE_STALLS * stall_seconds, AT_ONCE), home)


def connect_to(location: str, stall_seconds: float, *, outage_seconds: float | None = None) -> Objects:
    """Connects to a bucket, with the folder at an s3:// location as `home`."""
    bucket, key = bucket_and_key(location)
    return connect(bucket, stall_seconds, f"{key}/" if key else "", outage_seconds=outage_seconds)
