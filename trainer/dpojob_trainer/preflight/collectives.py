"""The bandwidth of ZeRO's collectives, and of the link from each pod to the next."""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.preflight.peers import Peers, synchronize
from dpojob_trainer.preflight.report import Collective, Link

_SMALLEST = 2**20
_LARGEST = {"cuda": 2**28, "cpu": 2**24}
_LONG_ENOUGH_SECONDS = 0.1
_REPEATS = 3


def _best_seconds(operation: Callable[[], object], device: torch.device) -> float:
    """The operation's best time. The first run does not count: it sets up connections and aligns the ranks."""
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        operation()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times[1:])


class _Buffers:
    def __init__(self, size: int, ranks: int, device: torch.device) -> None:
        self.part = torch.zeros(max(1, size // 4 // ranks), device=device)
        self.whole = torch.zeros(len(self.part) * ranks, device=device)

    def all_gather(self) -> None:
        dist.all_gather_into_tensor(self.whole, self.part)

    def reduce_scatter(self) -> None:
        dist.reduce_scatter_tensor(self.part, self.whole)

    def all_reduce(self) -> None:
        dist.all_reduce(self.whole)


def _verify(buffers: _Buffers, peers: Peers) -> None:
    """Checks the results of all three collectives. The sums are whole numbers, and so exact."""
    buffers.part.fill_(peers.rank % 3 + 1)
    buffers.all_gather()
    buffers.all_reduce()
    buffers.whole.div_(peers.size).round_()
    buffers.reduce_scatter()
    if not bool((buffers.part == (peers.rank % 3 + 1) * peers.size).all()):
        raise JobError(Reason.DEVICE_ERROR, "A collective gave a wrong sum. Check the node's devices and its network.")


def time_collectives(peers: Peers, device: torch.device) -> list[Collective]:
    """Measures each collective's bus bandwidth, as nccl-tests defines it.

    That can be compared with a link's speed for any number of ranks.
    """
    size = _SMALLEST
    buffers = _Buffers(size, peers.size, device)
    while peers.size > 1 and size < _LARGEST[device.type]:
        if max(peers.share(_best_seconds(buffers.all_reduce, device))) > _LONG_ENOUGH_SECONDS:
            break
        buffers = _Buffers(size := 4 * size, peers.size, device)
    operations = {
        "all-gather": (buffers.all_gather, 1),
        "reduce-scatter": (buffers.reduce_scatter, 1),
        "all-reduce": (buffers.all_reduce, 2),
    }
    results = []
    for name, (operation, trips) in operations.items() if peers.size > 1 else ():
        seconds = max(peers.share(_best_seconds(operation, device)))
        moved = buffers.whole.nbytes * trips * (peers.size - 1) / peers.size
        results.append(Collective(name=name, bytes=size, bus_gigabytes_per_second=moved / seconds / 1e9))
    _verify(buffers, peers)
    return results


def _turn_of(pod: int, pods: int) -> int:
    """When the link from `pod` to the next is timed. No pod is in two links at once."""
    return 2 if pods % 2 and pod == pods - 1 else pod % 2


def _there_and_back(buffer: torch.Tensor, other: int, *, is_first: bool) -> None:
    for sends in (is_first, not is_first):
        if sends:
            dist.send(buffer, other)
        else:
            dist.recv(buffer, other)


def time_link(peers: Peers, device: torch.device, size: int) -> Link | None:
    """Times the link from this rank to its counterpart in the next pod, around a ring.

    A bad adapter slows a collective for everyone, but here only two links. With two pods, those would be one link.
    """
    pod, pods = peers.rank // peers.per_pod, peers.size // peers.per_pod
    if pods < 3:
        return None
    following, previous = ((peers.rank + way * peers.per_pod) % peers.size for way in (1, -1))
    buffer, seconds = torch.zeros(size // 4, device=device), 0.0
    for turn in range(3):
        peers.share()
        if _turn_of(pod, pods) == turn:
            seconds = _best_seconds(partial(_there_and_back, buffer, following, is_first=True), device)
        elif _turn_of((pod - 1) % pods, pods) == turn:
            _best_seconds(partial(_there_and_back, buffer, previous, is_first=False), device)
    return Link(to_rank=following, gigabytes_per_second=2 * size / seconds / 1e9)
