"""`spec.timeouts`, and every timer of torch, NCCL and Kubernetes that follows from it."""

from pydantic import Field

from dpojob_api.schema import Section

_WEEK = 7 * 24 * 3600
KUBELET_SECONDS = 30


class Timeouts(Section):
    startup_seconds: int = Field(default=1800, ge=1, le=_WEEK)
    """How long an attempt may take from admission until every rank has joined."""
    stall_seconds: int = Field(default=300, ge=1, le=_WEEK)
    """How long the ranks may go without progress: a micro-batch, a row, a tensor or a chunk of a file."""
    shutdown_seconds: int = Field(default=120, ge=1, le=_WEEK)
    """How long the ranks have after SIGTERM to finish their step and checkpoint. If it runs out, the last checkpoint
    stands."""

    @property
    def join_seconds(self) -> int:
        """The supervisor's own limit, which backs up torchrun's rendezvous timeout."""
        return self.startup_seconds + 15

    @property
    def silence_seconds(self) -> int:
        """Pod 0 names a stalled rank. After this long, the other pods stop waiting for it to."""
        return self.stall_seconds + 5

    @property
    def collective_seconds(self) -> int:
        """Of every process group. It names nobody, so it only backs up the stall watch."""
        return self.stall_seconds + 30

    @property
    def kill_seconds(self) -> int:
        """torchrun's shutdown timeout. It is told to stop only once there is nothing left to save."""
        return 5

    @property
    def grace_seconds(self) -> int:
        """The pod outlives its ranks, so that the supervisor can record why they ended."""
        return self.shutdown_seconds + self.kill_seconds + 10

    @property
    def dead_node_seconds(self) -> int:
        """A pod that is still there this long after it was told to stop is on a node that will not answer."""
        return self.grace_seconds + KUBELET_SECONDS

    def nccl_env(self) -> dict[str, str]:
        return {
            # End the process on a timeout. Aborting the communicator first can itself hang.
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
            # The monitor ends a process whose watchdog is stuck too, so it fires after the watchdog would have.
            "TORCH_NCCL_ENABLE_MONITORING": "1",
            "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": str(self.collective_seconds + 30),
            # The flight recorder's last collectives, for when it comes to that.
            "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
            "TORCH_FR_BUFFER_SIZE": "2000",
        }
