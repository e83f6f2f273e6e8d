"""The processes that share a piece of work: a job's ranks, or one command on its own."""

from collections.abc import Callable
from typing import Any, Protocol


class Ranks(Protocol):
    """What loading and exporting need of the coordinator. Every process must make the same calls, in the same order."""

    rank: int
    local_rank: int
    node: int
    size: int

    def barrier(self) -> None: ...

    def run_on_leader(self, produce: Callable[[], Any], *, group: int | None = None) -> Any: ...

    def gather(self, value: Any) -> list[Any]: ...

    def all_gather(self, value: Any) -> list[Any]: ...


class Alone:
    """Stands for the ranks in `dpojob validate`, `plan` and `export`."""

    rank = local_rank = node = 0
    size = 1

    def barrier(self) -> None:
        """There is nobody to wait for."""

    def run_on_leader(self, produce: Callable[[], Any], *, group: int | None = None) -> Any:
        return produce()

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def all_gather(self, value: Any) -> list[Any]:
        return [value]
