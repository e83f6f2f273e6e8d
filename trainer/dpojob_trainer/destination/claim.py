"""`.lock` names the attempt that may write. A pod that was given up for dead, and wakes, finds another's name there."""

import hashlib
from pathlib import Path

from pydantic import ValidationError

from dpojob_api.failures import JobError, Reason
from dpojob_api.handoff import Handoff
from dpojob_api.schema import Record

LOCK = ".lock"
DRAFTS = ".*.partial"


class Claim(Record):
    job: str
    uid: str | None
    attempt: int

    @classmethod
    def of(cls, job: Handoff) -> "Claim":
        name = f"{job.namespace}/{job.name}" if job.namespace else job.name
        return cls(job=name, uid=job.history.uid, attempt=job.attempt)


def holder(destination: Path) -> Claim | None:
    try:
        return Claim.model_validate_json((destination / LOCK).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None


def is_ours(job: Handoff) -> bool:
    return holder(job.destination) == Claim.of(job)


def check(job: Handoff) -> None:
    """Call it before each write that others would see."""
    if not is_ours(job):
        message = f"output.destination: {job.spec.output.destination} is no longer this attempt's: its .lock changed."
        raise JobError(Reason.DESTINATION_IN_USE, f"{message} Keep other jobs and programs away from it.")


def draft(job: Handoff, path: Path) -> Path:
    """Where to build `path`. No two attempts share one."""
    return path.with_name(
        f".{path.name}.{hashlib.sha256(Claim.of(job).model_dump_json().encode()).hexdigest()[:8]}.partial"
    )
