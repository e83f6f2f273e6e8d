"""One request to an S3 server: retried through a short outage, and explained when it is refused.

botocore finds the keys and reads the user's settings. Its own retries are off, because they count tries where we must
count seconds, say nothing while they wait, and do not cover the download of a body.
"""

import errno
import functools
import io
import os
import threading
import time
from concurrent.futures import Future, wait
from typing import Any

import botocore.session
import tenacity
import urllib3
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from dpojob_api.schema import Json
from dpojob_api.status.failures import STORAGE_FULL_REMEDY, JobError, Reason
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.runtime.redaction import redact
from dpojob_trainer.runtime.warning_log import warn
from dpojob_trainer.storage.errors import Conflict, Unsupported

_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in workers.env or workers.envFrom"
_RETRYABLE_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    exceptions.FlexibleChecksumError,
    ResponseParserError,
    # botocore wraps only some of the errors that come while a body is downloaded.
    urllib3.exceptions.HTTPError,
    ConnectionError,
    TimeoutError,
)
_RETRYABLE_CODES = ("RequestTimeout", "SlowDown", "InternalError", "IncompleteBody", "BadDigest", "OperationAborted")
_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchUpload")
_FULL = ("QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded")
# A read returns only once it has this much, so a slow download shows progress at these steps.
_READ_BYTES = 2**16
_SILENT_TRIES = 3
_warned_at = float("-inf")


@functools.cache
def _botocore_client(settings: frozenset[tuple[str, str]], quiet_seconds: float, at_once: int) -> Any:
    """The client that all threads share. `settings` are the AWS_* variables."""
    variables = dict(settings)
    config = Config(
        retries={"total_max_attempts": 1},
        # urllib3 also applies this one to each block of an upload.
        connect_timeout=quiet_seconds,
        read_timeout=quiet_seconds,
        max_pool_connections=2 * at_once,
        # Many servers other than Amazon's refuse the trailing checksums that botocore would otherwise send.
        request_checksum_calculation=variables.get("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required"),
        response_checksum_validation=variables.get("AWS_RESPONSE_CHECKSUM_VALIDATION", "when_required"),
        # botocore alone of the AWS libraries knows only AWS_DEFAULT_REGION.
        region_name=variables.get("AWS_REGION"),
    )
    return botocore.session.Session().create_client("s3", config=config)


class _Timer:
    """When a call's bytes last moved, and when it is to be given up."""

    def __init__(self, patience: float) -> None:
        self._patience, self._moved_at = patience, time.monotonic()
        self._deadline: float | None = None

    def begin_try(self) -> None:
        self._moved_at = time.monotonic()

    def note_progress(self) -> None:
        self._moved_at = time.monotonic()
        heartbeat.tick("the object store")

    def note_failure(self) -> None:
        """An outage counts from the last progress before the first failure."""
        self._deadline = self._deadline or self._moved_at + self._patience

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._moved_at

    @property
    def has_run_out(self) -> bool:
        return time.monotonic() >= (self._deadline or self._moved_at + self._patience)


class _Upload(io.BytesIO):
    """A request's body. Each read is progress, because the connection reads only as fast as the server takes it."""

    def __init__(self, content: bytes, timer: _Timer) -> None:
        super().__init__(content)
        self._timer = timer

    def read(self, size: int | None = -1) -> bytes:
        self._timer.note_progress()
        return super().read(size)


def _answer(error: BaseException) -> tuple[int, str] | None:
    """The HTTP status and S3's code. The server's own words are left out, as they may repeat the key."""
    if not isinstance(error, exceptions.ClientError):
        return None
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), error.response["Error"].get("Code")


def _is_retryable(error: BaseException) -> bool:
    if (answer := _answer(error)) is None:
        # A header that cannot be sent, or a certificate that is not trusted, is a ValueError in a connection's error.
        wrapped = getattr(error, "kwargs", {}).get("error")
        causes = wrapped.args if isinstance(wrapped, urllib3.exceptions.SSLError) else (wrapped,)
        return isinstance(error, _RETRYABLE_ERRORS) and not any(isinstance(cause, ValueError) for cause in causes)
    status, code = answer
    return code in _RETRYABLE_CODES or status in (408, 429) or (status >= 500 and status not in (501, 507))


def _cause(error: BaseException) -> str:
    if answer := _answer(error):
        return f"HTTP {answer[0]}" + f" {answer[1]}" * (str(answer[0]) != str(answer[1]))
    return " ".join(redact(str(error)).split())[:300].rstrip(".") or type(error).__name__


def _refusal(error: Exception, url: str, method: str) -> Exception:
    """What to raise for an error that no retry can mend."""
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


def _exchange(send: Any, options: Json, timer: _Timer) -> Json:
    """Sends one request with that method of botocore's, and reads the whole answer."""
    if "Body" in options:
        options = options | {"Body": _Upload(options["Body"], timer)}
    answer: Json = send(**options)
    if (stream := answer.get("Body")) is not None:
        pieces = []
        try:
            for piece in stream.iter_chunks(_READ_BYTES):
                timer.note_progress()
                pieces.append(piece)
        finally:
            stream.close()
        answer["Body"] = b"".join(pieces)
    timer.note_progress()
    return answer


class Client:
    """Makes requests to one bucket.

    It gives up before the stall watchdog would, so that an outage is named as one.
    """

    def __init__(self, bucket: str, stall_seconds: float, at_once: int) -> None:
        self.bucket, self._patience, self._quiet = bucket, stall_seconds / 2, stall_seconds / 4
        self._settings = frozenset((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
        self._at_once = at_once

    def url(self, key: str) -> str:
        return f"s3://{self.bucket}/{key}"

    def _try(self, method: str, options: Json, timer: _Timer) -> Json:
        """One try, which the socket's timeouts end if the server is silent.

        They do not cover the look-up of a name, and they start anew for each of its addresses. So the request has a
        thread, which is left behind once the whole call's time is up. That is never followed by another try, which
        a late request could undo.
        """
        client, pending = _botocore_client(self._settings, self._quiet, self._at_once), Future[Json]()

        def exchange() -> None:
            try:
                pending.set_result(_exchange(getattr(client, method), {"Bucket": self.bucket, **options}, timer))
            except Exception as error:
                pending.set_exception(error)

        # Making the client takes a while the first time, and none of that is the server's.
        timer.begin_try()
        threading.Thread(target=exchange, daemon=True).start()
        while not wait([pending], 0.25).done:
            if timer.silent_seconds >= self._quiet and timer.has_run_out:
                raise TimeoutError(f"no answer for {self._quiet:g} s")
        # botocore calls an upload that timed out a closed connection.
        if isinstance(pending.exception(), exceptions.HTTPClientError) and timer.silent_seconds >= self._quiet:
            # The pool's other connections may be as dead as this one. The client opens new ones as it needs them.
            client.close()
            raise TimeoutError(f"no answer for {self._quiet:g} s")
        return pending.result()

    def _report_wait(self, url: str, state: tenacity.RetryCallState) -> None:
        """Warns of an outage that outlasts the first tries, once for all the requests that it holds up."""
        global _warned_at
        error = state.outcome.exception() if state.outcome else None
        if error and state.attempt_number > _SILENT_TRIES and time.monotonic() - _warned_at > self._patience:
            _warned_at = time.monotonic()
            warn(f"{url}: {_cause(error)}. Trying again for up to {self._patience:g} s.")

    def call(self, method: str, **options: Any) -> Json:
        """Makes one request, with retries. `method` and `options` are botocore's, but bodies go and come as bytes."""
        url, timer = self.url(options.get("Key", options.get("Prefix", ""))), _Timer(self._patience)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_retryable),
            after=lambda _: timer.note_failure(),
            stop=lambda _: timer.has_run_out,
            wait=tenacity.wait_exponential(0.1, max=min(5, self._quiet / 4)),
            before_sleep=functools.partial(self._report_wait, url),
            reraise=True,
        )
        try:
            return retrying(self._try, method, options, timer)
        except Exception as error:
            if not _is_retryable(error):
                raise _refusal(error, url, method) from None
            message = f"{url}: the object store has failed for {self._patience:g} s ({_cause(error)})."
            remedy = "Check it and AWS_ENDPOINT_URL. To wait longer, raise timeouts.stallSeconds."
            raise JobError(Reason.STORAGE_ERROR, f"{message} {remedy}") from None
