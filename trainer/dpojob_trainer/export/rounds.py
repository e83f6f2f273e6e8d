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
# The rest is left for the pages that are on their way to the disk, and for what the other ranks read.
_USABLE = 0.5


def room_of_pods(pods: Sequence[int], free: Sequence[Mapping[str, int]]) -> dict[int, int]:
    """The host memory that each pod's writers may take, given each rank's pod and its `free_memory`.

    Pods under one limit, such as those on one machine, get equal parts of it.
    """
    under: dict[str, set[int]] = {}
    for pod, limits in zip(pods, free, strict=True):
        for limit in limits:
            under.setdefault(limit, set()).add(pod)
    room: dict[int, int] = {}
    for pod, limits in zip(pods, free, strict=True):
        own = min(int(_USABLE * size / len(under[limit])) for limit, size in limits.items())
        room[pod] = min(own, room.get(pod, own))
    return room


def _divide(size: int, ranks: Sequence[int], loads: Counter[int], grain: int) -> Writers:
    """Cuts a file at multiples of `grain`, so that these ranks end with loads as even as they can."""
    grains: Counter[int] = Counter()
    for _ in range(math.ceil(size / grain)):
        grains[min(ranks, key=lambda rank: loads[rank] + grains[rank] * grain)] += 1
    stops = accumulate(count * grain for count in grains.values())
    return {rank: range(stop - grains[rank] * grain, min(stop, size)) for rank, stop in zip(grains, stops, strict=True)}


def _fits(files: Round, needs: Mapping[str, int], pods: Sequence[int], room: Mapping[int, int]) -> bool:
    ranks = [rank for writers in files.values() for rank in writers]
    held: dict[int, list[int]] = {}
    for name, writers in files.items():
        for rank in writers:
            held.setdefault(pods[rank], []).append(needs[name])
    return len(ranks) == len(set(ranks)) and all(len(own) == 1 or sum(own) <= room[pod] for pod, own in held.items())


def plan_rounds(
    sizes: Mapping[str, int],
    needs: Mapping[str, int],
    pods: Sequence[int],
    room: Mapping[int, int],
    grain: int,
    *,
    pods_can_share: bool,
) -> list[Round]:
    """Shares out files of these sizes, the largest first. `pods` has each rank's pod.

    `needs` is the host memory that each writer of a file may take. A pod's writers keep within its `room`, or else it
    has one at a time.
    """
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
            for rank in sorted(ranks, key=loads.__getitem__)[: max(1, room[pods[ranks[0]]] // needs[name])]
        ]
        first = min(idlest, key=loads.__getitem__)
        writers = {first: range(size)} if loads[first] + size <= limit else _divide(size, idlest, loads, grain)
        loads.update({rank: len(span) for rank, span in writers.items()})
        fitting = (files for files in rounds if _fits(files | {name: writers}, needs, pods, room))
        if (free := next(fitting, None)) is None:
            rounds.append(free := {})
        free[name] = writers
    return rounds
