"""What has happened to a job, and the status that follows from it."""

from datetime import datetime
from typing import Any, Literal, Self

from dpojob_api.failures import Failure
from dpojob_api.resolved import Resolved
from dpojob_api.schema import Record
from dpojob_api.status import Condition, Phase, Status


class Attempt(Record):
    start_time: datetime
    job_uid: str | None = None
    running_time: datetime | None = None
    end_time: datetime | None = None
    failure: Failure | None = None
    abandoned: bool = False
    """The operator gave up on it, so its Job will not end by itself."""


class Waiting(Record):
    """Why an attempt is not running yet."""

    phase: Phase
    reason: str
    message: str


class History(Record):
    """The operator keeps this in an annotation, which pods cannot write, and trusts nothing in the status."""

    version: Literal[1] = 1
    uid: str | None = None
    resolved: Resolved
    attempts: list[Attempt]

    @property
    def attempt(self) -> Attempt:
        return self.attempts[-1]

    def noting(self, **changes: Any) -> Self:
        """This history, with changes to its last attempt."""
        return self.model_copy(update={"attempts": [*self.attempts[:-1], self.attempt.model_copy(update=changes)]})

    def status(self, waiting: Waiting | None = None, generation: int | None = None) -> Status:
        attempt, start = self.attempt, self.attempts[0].start_time
        if attempt.failure:
            phase, reason, message = Phase.FAILED, attempt.failure.reason, attempt.failure.message
        elif attempt.end_time:
            phase, reason, message = Phase.SUCCEEDED, "Succeeded", "Training finished, and the export is written."
        elif waiting:
            phase, reason, message = waiting.phase, waiting.reason, waiting.message
        else:
            phase, reason, message = Phase.RUNNING, "Running", "Every trainer is running."

        def condition(kind: str, holds: bool, changed: datetime | None) -> Condition:
            return Condition(
                type=kind,
                status="True" if holds else "False",
                reason=reason,
                message=message,
                last_transition_time=changed or start,
                observed_generation=generation,
            )

        ends = {"Succeeded": phase == Phase.SUCCEEDED, "Failed": phase == Phase.FAILED}
        ends["Finished"] = any(ends.values())
        running_changed = attempt.running_time and (attempt.end_time or attempt.running_time)
        return Status(
            phase=phase,
            message=message,
            conditions=[
                condition("Running", phase == Phase.RUNNING, running_changed),
                *(condition(kind, holds, attempt.end_time if holds else None) for kind, holds in ends.items()),
            ],
            restarts=len(self.attempts) - 1,
            observed_generation=generation,
            start_time=start,
            completion_time=attempt.end_time,
            resolved=self.resolved,
            last_failure=attempt.failure,
        )
