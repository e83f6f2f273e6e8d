"""Spreads a step's pairs over ranks and micro-batches."""

import heapq
from collections.abc import Callable, Sequence

from dpojob_trainer.data.pair import Pair

Cost = Callable[[Sequence[Pair]], int]


def _first_fit(pairs: Sequence[Pair], members: list[int], budget: int, cost: Cost) -> list[list[int]]:
    batches: list[list[int]] = []
    for member in members:
        for batch in batches:
            if cost([pairs[it] for it in (*batch, member)]) <= budget:
                batch.append(member)
                break
        else:
            batches.append([member])
    return batches


def micro_batches(pairs: Sequence[Pair], ranks: int, budget: int, cost: Cost) -> list[list[list[int]]]:
    """For each rank, its micro-batches as indices into `pairs`.

    All ranks get the same number, because ZeRO communicates in every pass; an empty one stands for a filler.
    """
    sizes = [cost([pair]) for pair in pairs]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for member in sorted(range(len(pairs)), key=lambda it: -sizes[it]):
        load, rank = loads[0]
        shares[rank].append(member)
        heapq.heapreplace(loads, (load + sizes[member], rank))
    plan = [_first_fit(pairs, share, budget, cost) for share in shares]
    passes = max(map(len, plan))
    return [batches + [[] for _ in range(passes - len(batches))] for batches in plan]
