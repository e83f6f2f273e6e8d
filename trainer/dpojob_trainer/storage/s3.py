"""One request to an S3 server: tried again through a short outage, and explained when it is refused.

s3fs holds the session, the keys and the user's settings. Its file methods are not used, because they report no
progress within a part, wait for ever on an upload that the server has stopped reading, and cannot write with If-Match.
"""

import asyncio
import errno
import functools
import io
import os
import time
from concurrent.futures import wait
from typing import Any

import aiohttp
import s3fs
from botocore import exceptions

from dpojob_api.schema import Json
from dpojob_api.status.failures import STORAGE_FULL_REMEDY, JobError, Reason
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.runtime.redaction import redact
from dpojob_trainer.storage.errors import Conflict, Unsupported

_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in workers.env or workers.envFrom"
_RETRYABLE_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    exceptions.FlexibleChecksumError,
    aiohttp.ClientError,
    ConnectionError,
    TimeoutError,
    *s3fs.core.S3_RETRYABLE_ERRORS,
)
_RETRYABLE_CODES = ("RequestTimeout", "SlowDown", "InternalError", "IncompleteBody", "BadDigest", "OperationAborted")
_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchUpload")
_FULL = ("QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded")
_warned_at = float("-inf")


@functools.cache
def _filesystem(settings: frozenset[tuple[str, str]], quiet_seconds: float, at_once: int) -> Any:
    variables = dict(settings)
    config = {
        "retries": {"total_max_attempts": 1},
        "connect_timeout": quiet_seconds,
        "read_timeout": quiet_seconds,
        "max_pool_connections": 2 * at_once,
        # Many servers other than Amazon's refuse the trailing checksums that botocore would otherwise send.
        "request_checksum_calculation": variables.get("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required"),
        "response_checksum_validation": variables.get("AWS_RESPONSE_CHECKSUM_VALIDATION", "when_required"),
        # botocore alone of the AWS libraries knows only AWS_DEFAULT_REGION.
        "region_name": variables.get("AWS_REGION"),
    }
    filesystem = s3fs.S3FileSystem(config_kwargs=config, skip_instance_cache=True)
    filesystem.retries = 1
    return filesystem


class _Motion:
    def __init__(self) -> None:
        self.at = time.monotonic()

    def note(self) -> None:
        self.at = time.monotonic()
        heartbeat.tick("the object store")


class _Body(io.RawIOBase):
    """The connection reads it only as fast as the server takes it."""

    def __init__(self, content: bytes, motion: _Motion) -> None:
        self._stream, self._motion = io.BytesIO(content), motion

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        self._motion.note()
        return self._stream.readinto(buffer)


def _answer(error: BaseException) -> tuple[int, str] | None:
    """The HTTP status and S3's code. The server's own words are left out, as they may repeat the key."""
    for it in (error, error.__cause__):
        if isinstance(it, exceptions.ClientError):
            return it.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), it.response["Error"].get("Code")
    return None


def _may_pass(error: Exception) -> bool:
    if (answer := _answer(error)) is None:
        # A header that cannot be sent, or a certificate that is not trusted, comes wrapped as a connection's error.
        wrapped = getattr(error, "kwargs", {}).get("error")
        return isinstance(error, _RETRYABLE_ERRORS) and not isinstance(wrapped, ValueError)
    status, code = answer
    return code in _RETRYABLE_CODES or status in (408, 429) or (status >= 500 and status not in (501, 507))


def _cause(error: Exception) -> str:
    if answer := _answer(error):
        return f"HTTP {answer[0]}" + f" {answer[1]}" * (str(answer[0]) != str(answer[1]))
    return " ".join(redact(str(error)).split())[:300].rstrip(".") or type(error).__name__


def _refusal(error: Exception, url: str, method: str) -> Exception:
    status, code = _answer(error) or (0, "")
    start = f"{url}: the object store refuses {method} ({_cause(error)})."
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return JobError(Reason.BAD_SPEC, f"{url}: there are no keys for the object store. Set {_KEYS}.")
    if not status:
        if isinstance(error, exceptions.BotoCoreError | ValueError):
            remedy = "Check AWS_ENDPOINT_URL, AWS_CA_BUNDLE and the keys, which must not end in a line break."
            return JobError(Reason.BAD_SPEC, f"{url}: no request can be made ({_cause(error)}). {remedy}")
        return error
    if code == "NoSuchBucket":
        return JobError(Reason.BAD_SPEC, f"{url}: there is no such bucket. Create it, or check AWS_ENDPOINT_URL.")
    if code in _CONFLICTS or status in (409, 412):
        return Conflict(url)
    if status == 404:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    if status == 501:
        return Unsupported(Reason.BAD_SPEC, f"{start} Use a server that has this part of S3, or a volume.")
    if status == 507 or code in _FULL:
        return JobError(Reason.STORAGE_FULL, f"{start} {STORAGE_FULL_REMEDY}")
    if code == "ExpiredToken":
        return JobError(Reason.STORAGE_ERROR, f"{start} Renew AWS_SESSION_TOKEN, which each attempt reads anew.")
    if status in (401, 403):
        return JobError(Reason.BAD_SPEC, f"{start} Check {_KEYS}, and what those keys may do in this bucket.")
    return JobError(Reason.BAD_SPEC, f"{start} Check the location, AWS_ENDPOINT_URL and AWS_REGION.")


def _warn(warning: str, every: float) -> None:
    global _warned_at
    if time.monotonic() - _warned_at > every:
        _warned_at = time.monotonic()
        print(f"Warning: {warning}", flush=True)


class Client:
    """It gives up before the stall watch would, so that an outage is named as one."""

    def __init__(self, bucket: str, stall_seconds: float, at_once: int) -> None:
        self.bucket, self._patience, self._quiet = bucket, stall_seconds / 2, stall_seconds / 4
        settings = frozenset(it for it in os.environ.items() if it[0].startswith("AWS_"))
        self._filesystem = _filesystem(settings, self._quiet, at_once)

    def url(self, key: str) -> str:
        return f"s3://{self.bucket}/{key}"

    async def _exchange(self, method: str, options: Json, motion: _Motion) -> Json:
        if "Body" in options:
            options = options | {"Body": _Body(options["Body"], motion), "ContentLength": len(options["Body"])}
        # In fsspec, the underscore marks a method's asynchronous form.
        answer: Json = await self._filesystem._call_s3(method, Bucket=self.bucket, **options)
        if stream := answer.get("Body"):
            pieces = []
            try:
                while piece := await stream.read(2**20):
                    motion.note()
                    pieces.append(piece)
            finally:
                stream.close()
            answer["Body"] = b"".join(pieces)
        return answer

    def _once(self, method: str, options: Json, motion: _Motion) -> Json:
        # Making the session takes a while the first time, and none of that is the server's.
        self._filesystem.connect()
        motion.at = time.monotonic()
        pending = asyncio.run_coroutine_threadsafe(self._exchange(method, options, motion), self._filesystem.loop)
        while not wait([pending], 0.25).done:
            if time.monotonic() - motion.at > self._quiet:
                pending.cancel()
                raise TimeoutError(f"no answer for {self._quiet:g} s")
        return pending.result()

    def call(self, method: str, **options: Any) -> Json:
        """`method` and `options` are botocore's. Bodies go and come as bytes."""
        url, deadline, pause = self.url(options.get("Key", options.get("Prefix", ""))), None, 0.1
        while True:
            motion = _Motion()
            try:
                answer = self._once(method, options, motion)
            except Exception as error:
                if not _may_pass(error):
                    raise _refusal(error, url, method) from None
                deadline = deadline or motion.at + self._patience
                if time.monotonic() >= deadline:
                    message = f"{url}: the object store has failed for {self._patience:g} s ({_cause(error)})."
                    remedy = "Check it and AWS_ENDPOINT_URL. To wait longer, raise timeouts.stallSeconds."
                    raise JobError(Reason.STORAGE_ERROR, f"{message} {remedy}") from None
                if pause > 0.5:
                    _warn(f"{url}: {_cause(error)}. Trying again for up to {self._patience:g} s.", self._patience)
                time.sleep(min(pause, self._quiet / 4))
                pause = min(2 * pause, 5)
            else:
                motion.note()
                return answer
