"""Copies a rank's slices to host memory, quickly, and with little of it pinned."""

import contextlib
import mmap
from collections import deque
from collections.abc import Iterable, Iterator

import torch

from dpojob_trainer.runtime import heartbeat

STAGING_BYTES = 32 * 2**20
"""The size of each of the two pinned buffers."""


def _empty(count: int) -> torch.Tensor:
    """fp32 values in a mapping of their own, which goes back to the kernel with them. malloc might keep it."""
    if not count:
        return torch.empty(0, dtype=torch.float32)
    pages = mmap.mmap(-1, 4 * count, flags=mmap.MAP_PRIVATE)
    # With small pages, the page faults take longer than the copy.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.float32)


class _PinnedBuffer:
    """Collects pieces of tensors from the GPU without waiting, and later passes each on to its place."""

    def __init__(self) -> None:
        self._values = torch.empty(STAGING_BYTES // 4, dtype=torch.float32, pin_memory=True)
        self._arrived = torch.cuda.Event()
        self._places: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.room = len(self._values)

    def take(self, piece: torch.Tensor, place: torch.Tensor) -> None:
        staged = self._values[len(self._values) - self.room :][: len(piece)]
        staged.copy_(piece.float(), non_blocking=True)
        self._arrived.record()
        self._places.append((staged, place))
        self.room -= len(piece)

    def pass_on(self) -> None:
        if self._places:
            self._arrived.synchronize()
        for staged, place in self._places:
            place.copy_(staged)
        self._places, self.room = [], len(self._values)


class _Staging:
    """Two pinned buffers. The GPU fills one while the CPU empties the other."""

    def __init__(self) -> None:
        self._filling, self._other = _PinnedBuffer(), _PinnedBuffer()

    def copy(self, part: torch.Tensor, place: torch.Tensor) -> None:
        while count := min(len(part), self._filling.room):
            self._filling.take(part[:count], place[:count])
            part, place = part[count:], place[count:]
            if not self._filling.room:
                self._filling, self._other = self._other, self._filling
                self._filling.pass_on()

    def finish(self) -> None:
        self._other.pass_on()
        self._filling.pass_on()


def copy_to_host(slices: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Copies all the slices now, in fp32. The result lets go of each copy as it yields it."""
    copies, staging = deque[tuple[str, torch.Tensor]](), None
    for name, part in slices:
        heartbeat.tick("a copy to host memory")
        copies.append((name, place := _empty(len(part))))
        if part.is_cuda:
            staging = staging or _Staging()
            staging.copy(part, place)
        else:
            place.copy_(part)
    if staging:
        staging.finish()
    return (copies.popleft() for _ in range(len(copies)))
