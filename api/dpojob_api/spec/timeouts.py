"""`spec.timeouts`, and every timer of torch, NCCL and Kubernetes that follows from it."""

from pydantic import Field

from dpojob_api.schema import Section

_WEEK = 7 * 24 * 3600
KUBELET_SECONDS = 30


class Timeouts(Section):
    """The three limits that a user sets. The properties are the timers that follow from them."""

    startup_seconds: int = Field(default=1800, ge=1, le=_WEEK)
    """How long the pods may take to be scheduled, start and connect to each other, at each start or restart of the job.
    Time in a Kueue queue, or held back by a policy or a quota, does not count."""
    stall_seconds: int = Field(default=300, ge=1, le=_WEEK)
    """How long the job may go without progress before it counts as stalled. Progress is any small piece of work on any
    rank, such as a forward pass or a row of data read."""
    shutdown_seconds: int = Field(default=120, ge=1, le=_WEEK)
    """How long the ranks have after SIGTERM to finish their step, finish any checkpoint that is being written, and
    save a new one. If they need longer, the job later resumes from the newest complete checkpoint."""

    @property
    def join_seconds(self) -> int:
        """The supervisor's own limit, which backs up torchrun's rendezvous timeout."""
        return self.startup_seconds + 15

    @property
    def silence_seconds(self) -> int:
        """How long the other pods wait for pod 0 to name a stalled rank."""
        return self.stall_seconds + 5

    @property
    def collective_seconds(self) -> int:
        """The timeout of every process group. It names no rank, so it only backs up the watchdog."""
        return self.stall_seconds + 30

    @property
    def kill_seconds(self) -> int:
        """torchrun's shutdown timeout. It is short, because torchrun is stopped only once nothing is left to save."""
        return 5

    @property
    def grace_seconds(self) -> int:
        """The pod's grace period. The pod outlives its ranks, so that the supervisor can record why they ended."""
        return self.shutdown_seconds + self.kill_seconds + 10

    @property
    def dead_node_seconds(self) -> int:
        """How long after it was told to stop a pod that is still there is taken to be on a dead node."""
        return self.grace_seconds + KUBELET_SECONDS

    def nccl_env(self) -> dict[str, str]:
        """The variables that set NCCL's watchdog and flight recorder."""
        return {
            # End the process on a timeout. Aborting the communicator first can itself hang.
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
            # The monitor ends a process whose watchdog is stuck too, so it fires after the watchdog would have.
            "TORCH_NCCL_ENABLE_MONITORING": "1",
            "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": str(self.collective_seconds + 30),
            # On a timeout, save the flight recorder's last collectives.
            "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
            "TORCH_FR_BUFFER_SIZE": "2000",
        }
