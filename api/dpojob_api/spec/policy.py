"""`spec.checkpoint` and `spec.runPolicy`."""

from typing import Annotated

from pydantic import Field

from dpojob_api.schema import Count, Section


class Checkpoint(Section):
    every_seconds: Count | None = None
    """Checkpoint at the first step that ends this long after the last checkpoint. Default: 900, unless everySteps is
    set."""
    every_steps: Count | None = None
    """Checkpoint at each step that is a multiple of this."""
    keep: Count = 2
    """How many checkpoints stay. An old one goes only once a newer one is complete."""


class RunPolicy(Section):
    suspend: bool = False
    """Checkpoint, and let the pods go until this is false again."""
    max_restarts: int = Field(default=3, ge=0, le=10000)
    """How often the job starts again after a failure. Preemption and suspension do not count."""
    active_deadline_seconds: Count | None = None
    """Fail once the attempts have taken this long in all. Time spent queued or suspended does not count."""
    ttl_seconds_after_finished: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    """Delete the DPOJob this long after it has succeeded or failed. The destination stays."""
