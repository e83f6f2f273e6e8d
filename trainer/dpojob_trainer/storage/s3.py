"""One request to an S3 server: retried through an outage, and explained when it is refused.

botocore finds the keys and reads the user's settings. Its own retries are off, because they count tries where we must
count seconds, say nothing while they wait, and do not cover the download of a body.
"""

import errno
import functools
import io
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from typing import Any

import botocore.session
from botocore import exceptions
from botocore.config import Config

from dpojob_api.schema import Json
from dpojob_api.status.failures import STORAGE_FULL_REMEDY, JobError, Reason
from dpojob_trainer.runtime.outages import Outage, Patience, in_brief
from dpojob_trainer.runtime.retryable import answer_in, is_temporary
from dpojob_trainer.storage.errors import REHEARSED, Conflict, Unsupported

_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in workers.env or workers.envFrom"
_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchUpload")
_FULL = ("QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded")
# A read returns only once it has this much, so a slow download shows progress at these steps.
_READ_BYTES = 2**16
# Short, so that the lease is renewed soon after an outage.
_LONGEST_BACKOFF = 4
# The share of timeouts.stallSeconds to wait for a server that has never answered, whose address may be wrong.
_FIRST_PATIENCE = 1 / 2
# And to try again what is refused after the rehearsal. Keys that have changed reach only the next attempt.
_REFUSAL_PATIENCE = 1 / 10
_has_answered = weakref.WeakSet[Any]()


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


class _Upload(io.BytesIO):
    """A request's body. Each read is progress, because the connection reads only as fast as the server takes it."""

    def __init__(self, content: bytes, patience: Patience) -> None:
        super().__init__(content)
        self._patience = patience

    def read(self, size: int | None = -1) -> bytes:
        self._patience.note_progress()
        return super().read(size)


def _answer(error: BaseException) -> tuple[int, str]:
    """The HTTP status and S3's code, or 0 if no answer came."""
    return (answer.status, answer.code) if (answer := answer_in(error)) else (0, "")


def _cause(error: BaseException) -> str:
    """The server's own words are left out, as they may repeat the key."""
    status, code = _answer(error)
    return f"HTTP {status}" + f" {code}" * (code not in ("", str(status))) if status else in_brief(error)


def _refusal(error: BaseException, url: str, method: str) -> BaseException:
    """What to raise for an error that no retry can mend."""
    if isinstance(error, JobError):
        return error
    status, code = _answer(error)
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
    # A gateway with no server behind it may answer 404 too, but with no code of S3's. Nor has any answer to HEAD one.
    if status == 404 and not (REHEARSED.is_set() and code in ("", "404") and method != "head_object"):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    if status == 501 or code == "NotImplemented" or method == "upload_part_copy":
        return Unsupported(Reason.BAD_SPEC, f"{start} Use a server that has this part of S3, or a volume.")
    if status == 507 or code in _FULL:
        return JobError(Reason.STORAGE_FULL, f"{start} {STORAGE_FULL_REMEDY}")
    if code == "ExpiredToken":
        return JobError(Reason.STORAGE_ERROR, f"{start} Renew AWS_SESSION_TOKEN, which each attempt reads anew.")
    if status in (401, 403):
        return JobError(Reason.BAD_SPEC, f"{start} Check {_KEYS}, and what those keys may do in this bucket.")
    return JobError(Reason.BAD_SPEC, f"{start} Check the location, AWS_ENDPOINT_URL and AWS_REGION.")


def _is_unexpected(refusal: BaseException) -> bool:
    """Whether it blames the spec for what worked in the rehearsal, as a server may while its keys or rules change."""
    blames_the_spec = isinstance(refusal, JobError) and refusal.failure.reason == Reason.BAD_SPEC
    return REHEARSED.is_set() and blames_the_spec and not isinstance(refusal, Unsupported)


def _lasting(outage: Outage, url: str, method: str) -> JobError:
    error = outage.__cause__ or outage
    if not is_temporary(error):
        return JobError(Reason.STORAGE_ERROR, f"{_refusal(error, url, method)} It worked before step 1.")
    message = f"{url}: the object store has failed for {outage.seconds:g} s ({_cause(error)})."
    suspect = "the node's clock" if _answer(error)[1] == "RequestTimeTooSkewed" else "it and AWS_ENDPOINT_URL"
    return JobError(Reason.STORAGE_ERROR, f"{message} Check {suspect}. To wait longer, raise timeouts.stallSeconds.")


def _exchange(send: Any, options: Json, patience: Patience) -> Json:
    """Sends one request with that method of botocore's, and reads the whole answer."""
    if "Body" in options:
        options = options | {"Body": _Upload(options["Body"], patience)}
    answer: Json = send(**options)
    if (stream := answer.get("Body")) is not None:
        pieces = []
        try:
            for piece in stream.iter_chunks(_READ_BYTES):
                patience.note_progress()
                pieces.append(piece)
        finally:
            stream.close()
        answer["Body"] = b"".join(pieces)
    patience.note_progress()
    return answer


class Client:
    """Makes requests to one bucket, and waits up to `outage_seconds` for a server that has answered before."""

    def __init__(self, bucket: str, stall_seconds: float, outage_seconds: float, at_once: int) -> None:
        self.bucket, self._stall, self._outage, self._quiet = bucket, stall_seconds, outage_seconds, stall_seconds / 4
        self._settings = frozenset((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
        self._at_once = at_once

    def url(self, key: str) -> str:
        return f"s3://{self.bucket}/{key}"

    def _try(self, method: str, options: Json, patience: Patience) -> Json:
        """One try, which the socket's timeouts end if the server is silent.

        They do not cover the look-up of a name, and they start anew for each of its addresses. So the request has a
        thread, which is left behind once the whole call's time is up. That is never followed by another try, which
        a late request could undo.
        """
        client, pending = _botocore_client(self._settings, self._quiet, self._at_once), Future[Json]()

        def exchange() -> None:
            try:
                pending.set_result(_exchange(getattr(client, method), {"Bucket": self.bucket, **options}, patience))
            except Exception as error:
                pending.set_exception(error)

        # Making the client takes a while the first time, and none of that is the server's.
        patience.note_progress()
        threading.Thread(target=copy_context().run, args=(exchange,), daemon=True).start()
        while not wait([pending], 0.25).done:
            if patience.silent_seconds >= self._quiet and patience.has_run_out:
                raise TimeoutError(f"no answer for {self._quiet:g} s")
        # botocore calls an upload that timed out a closed connection.
        if isinstance(pending.exception(), exceptions.HTTPClientError) and patience.silent_seconds >= self._quiet:
            # The pool's other connections may be as dead as this one. The client opens new ones as it needs them.
            client.close()
            raise TimeoutError(f"no answer for {self._quiet:g} s")
        if (error := pending.exception()) is None or (answer_in(error) and not is_temporary(error)):
            _has_answered.add(client)
        return pending.result()

    def call(self, method: str, *, before_retry: Callable[[], object] | None = None, **options: Any) -> Json:
        """Makes one request, with retries. `method` and `options` are botocore's, but bodies go and come as bytes."""
        url, tries = self.url(options.get("Key", options.get("Prefix", ""))), itertools.count()
        patience = Patience("the object store", self._stall * _FIRST_PATIENCE, longest_backoff=_LONGEST_BACKOFF)

        def send() -> Json:
            if next(tries) and before_retry:
                before_retry()
            return self._try(method, options, patience)

        def is_retryable(error: BaseException) -> bool:
            if is_temporary(error):
                is_known = _botocore_client(self._settings, self._quiet, self._at_once) in _has_answered
                patience.seconds = self._outage if is_known else self._stall * _FIRST_PATIENCE
                return True
            patience.seconds = self._stall * _REFUSAL_PATIENCE
            # The caller of a HEAD asks again, in a way that gives the reason.
            return method != "head_object" and _is_unexpected(_refusal(error, url, method))

        try:
            return patience.call(send, lambda error: f"{url}: {_cause(error)}", is_retryable)
        except Outage as outage:
            raise _lasting(outage, url, method) from None
        except Exception as error:
            raise _refusal(error, url, method) from None
