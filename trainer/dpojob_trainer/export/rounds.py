"""Which rank writes which bytes of an export, and when. The files themselves are the same on any number of ranks."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate

Writers = dict[int, range]
"""The ranks that write a file, each with its stretch of the bytes, in the order of the stretches."""
Round = dict[str, Writers]
"""Files that are written at the same time. No rank has a part in two of them."""

# A file has several writers only where it would take a single one over this many shares.
_SHARES = 1.05
# Each writer may need a file's size in host memory. A pod's writers keep below this, unless one file is larger.
POD_BYTES = 16 * 2**30


def _divide(size: int, ranks: Sequence[int], loads: Counter[int], grain: int) -> Writers:
    """Cuts a file at multiples of `grain`, so that these ranks end with loads as even as they can."""
    grains: Counter[int] = Counter()
    for _ in range(math.ceil(size / grain)):
        grains[min(ranks, key=lambda rank: loads[rank] + grains[rank] * grain)] += 1
    stops = accumulate(count * grain for count in grains.values())
    return {rank: range(stop - grains[rank] * grain, min(stop, size)) for rank, stop in zip(grains, stops, strict=True)}


def _has_room(others: Round, writers: Writers, size: int, pods: Sequence[int]) -> bool:
    held: Counter[int] = Counter()
    for other in others.values():
        if other.keys() & writers.keys():
            return False
        for rank in other:
            held[pods[rank]] += max(span.stop for span in other.values())
    wanted = Counter(pods[rank] for rank in writers)
    return all(not held[pod] or held[pod] + count * size <= POD_BYTES for pod, count in wanted.items())


def plan_rounds(sizes: Mapping[str, int], pods: Sequence[int], grain: int, *, pods_can_share: bool) -> list[Round]:
    """Shares out files of these sizes, the largest first. `pods` has each rank's pod."""
    members: dict[int, list[int]] = {}
    for rank, pod in enumerate(pods):
        members.setdefault(pod, []).append(rank)
    limit, loads = _SHARES * sum(sizes.values()) / len(pods), Counter[int]()
    rounds: list[Round] = []
    for name, size in sorted(sizes.items(), key=lambda file: -file[1]):
        groups = sorted(members.values(), key=lambda ranks: sum(loads[rank] for rank in ranks) / len(ranks))
        idlest = [
            rank
            for ranks in (groups if pods_can_share else groups[:1])
            for rank in sorted(ranks, key=loads.__getitem__)[: max(1, POD_BYTES // size)]
        ]
        first = min(idlest, key=loads.__getitem__)
        writers = {first: range(size)} if loads[first] + size <= limit else _divide(size, idlest, loads, grain)
        loads.update({rank: len(span) for rank, span in writers.items()})
        if (free := next((files for files in rounds if _has_room(files, writers, size, pods)), None)) is None:
            rounds.append(free := {})
        free[name] = writers
    return rounds
