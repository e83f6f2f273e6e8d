"""Lists, reads and writes the objects of a bucket. Large ones move in pieces, several at a time."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from dpojob_api.schema import Json
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.storage.errors import Conflict, Unsupported
from dpojob_trainer.storage.folder import Fence

if TYPE_CHECKING:
    from dpojob_trainer.storage.s3 import Client

Item = TypeVar("Item")
Result = TypeVar("Result")

PIECE_BYTES = 8 * 2**20
AT_ONCE = 8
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
            pending.append(pool.submit(work, item))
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


class Objects:
    """The objects of one bucket."""

    def __init__(self, client: "Client") -> None:
        self.call, self.url = client.call, client.url
        self._bucket = client.bucket

    def find(self, key: str) -> Object | None:
        try:
            found = self.call("head_object", Key=key)
        except FileNotFoundError:
            return None
        except JobError as error:
            # The answer to HEAD has no body, so only another request can tell an expired token from a wrong key.
            if error.failure.reason == Reason.BAD_SPEC:
                self.call("list_objects_v2", Prefix=key, MaxKeys=1)
            raise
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

        def piece(part: range) -> bytes:
            answer = self.call("get_object", Key=key, Range=_header(part))
            if len(answer["Body"]) != len(part) or (etag and answer.get("ETag", etag).strip('"') != etag.strip('"')):
                message = f"{self.url(key)} changed while it was being read. Leave it as it is until the job ends."
                raise JobError(Reason.STORAGE_ERROR, message)
            return bytes(answer["Body"])

        return _in_order(piece, _pieces(span, PIECE_BYTES))

    def delete(self, keys: Iterable[str]) -> None:
        def one(key: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self.call("delete_object", Key=key)

        deque(_in_order(one, keys), maxlen=0)

    def if_unchanged(self, method: str, key: str, etag: str | None, **options: Any) -> Json:
        """A write that raises Conflict unless the object has that ETag or, with None, is absent."""
        condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
        try:
            return self.call(method, Key=key, **options, **condition)
        except FileNotFoundError:
            raise Conflict(self.url(key)) from None
        except Unsupported:
            return self.call(method, Key=key, **options)

    def _commit(self, method: str, key: str, fence: Fence, **options: Any) -> None:
        """Calls the fence, and makes a write conditional on what the object was before that.

        So however long the process sleeps after the fence, it cannot replace what another has written since.
        """
        found = self.find(key)
        fence()
        self.if_unchanged(method, key, found.etag if found else None, **options)

    def _write_parts(self, key: str, size: int, read: Callable[[range], bytes], fence: Fence, keep: int) -> None:
        fence()
        upload = {"UploadId": self.call("create_multipart_upload", Key=key)["UploadId"]}
        copies = _pieces(range(keep), math.ceil(keep / math.ceil(keep / _LARGEST_COPY))) if keep else []
        fresh = _pieces(range(size), max(PIECE_BYTES, math.ceil(size / (_MOST_PARTS - len(copies)))))

        def send(numbered: tuple[int, range]) -> Json:
            number, span = numbered
            part = {"Key": key, "PartNumber": number, **upload}
            if number > len(copies):
                answer = self.call("upload_part", Body=read(span), **part)
            else:
                source = {"CopySource": {"Bucket": self._bucket, "Key": key}, "CopySourceRange": _header(span)}
                answer = self.call("upload_part_copy", **source, **part)["CopyPartResult"]
            return {"PartNumber": number, "ETag": answer["ETag"]}

        parts = list(_in_order(send, enumerate([*copies, *fresh], 1)))
        try:
            self._commit("complete_multipart_upload", key, fence, MultipartUpload={"Parts": parts}, **upload)
        except Conflict:
            self.abort(key, upload["UploadId"])
            raise

    def write(self, key: str, size: int, read: Callable[[range], bytes], fence: Fence, *, keep: int = 0) -> None:
        """Writes an object from the `size` bytes that `read` gives.

        They follow the object's first `keep` bytes, which the server copies. `keep` is 0, or at least SMALLEST_PART.
        """
        # When the answer to a write is lost, its retry conflicts with it. So a conflict gets a few more tries.
        for _ in range(_CONFLICTS):
            with contextlib.suppress(Conflict):
                if keep or size > PIECE_BYTES:
                    return self._write_parts(key, size, read, fence, keep)
                return self._commit("put_object", key, fence, Body=read(range(size)))
        message = f"{self.url(key)} keeps changing as it is written. Keep other jobs and programs away from it."
        raise JobError(Reason.STORAGE_ERROR, message)

    def abort(self, key: str, upload: str) -> None:
        """Ends an upload in parts, and drops its parts."""
        with contextlib.suppress(Conflict, FileNotFoundError):
            self.call("abort_multipart_upload", Key=key, UploadId=upload)

    def unfinished(self, prefix: str) -> list[tuple[str, str]]:
        """The key and id of the first thousand uploads in parts that were begun and never ended."""
        found = self.call("list_multipart_uploads", Prefix=prefix).get("Uploads", ())
        return [(upload["Key"], upload["UploadId"]) for upload in found]


def connect(bucket: str, stall_seconds: float) -> Objects:
    # A job with no s3:// location never pays for loading botocore.
    from dpojob_trainer.storage.s3 import Client

    return Objects(Client(bucket, stall_seconds, AT_ONCE))
