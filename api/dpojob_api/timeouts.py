"""`spec.timeouts`, and every timer of torch, NCCL and Kubernetes that follows from it."""

from pydantic import Field

from dpojob_api.schema import Section

_WEEK = 7 * 24 * 3600


class Timeouts(Section):
    startup_seconds: int = Field(default=1800, ge=1, le=_WEEK)
    """How long the job may take from admission until every rank has joined."""
    stall_seconds: int = Field(default=300, ge=1, le=_WEEK)
    """How long a rank waits for the others in one collective operation before the job fails."""
    shutdown_seconds: int = Field(default=120, ge=1, le=_WEEK)
    """How long a rank has to exit after SIGTERM before it is killed."""

    @property
    def grace_seconds(self) -> int:
        """The pod outlives its ranks, so that the supervisor can record why they ended."""
        return self.shutdown_seconds + 15

    def nccl_env(self) -> dict[str, str]:
        return {
            # End the process on a timeout. Aborting the communicator first can itself hang.
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
            # The monitor ends a process whose watchdog is stuck too, so it fires after the watchdog would have.
            "TORCH_NCCL_ENABLE_MONITORING": "1",
            "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": str(self.stall_seconds + 60),
        }
