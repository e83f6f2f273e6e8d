"""Spreads a step's examples over ranks and micro-batches."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace

from dpojob_trainer.data.example import Example
from dpojob_trainer.data.trees import Cost, of_the_largest_trees, trees_of


def _first_fit(examples: Sequence[Example], members: list[int], budget: int, cost: Cost) -> list[list[int]]:
    batches: list[list[int]] = []
    for member in members:
        for batch in batches:
            if cost([examples[index] for index in (*batch, member)]) <= budget:
                batch.append(member)
                break
        else:
            batches.append([member])
    return batches


def _level(sizes: Sequence[int], members: Sequence[int], parts: int) -> list[list[int]]:
    """Divides the members into parts of about equal size: each, from the largest down, joins the lightest part."""
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for member in members:
        load, part = loads[0]
        shares[part].append(member)
        heapq.heapreplace(loads, (load + sizes[member], part))
    return shares


def micro_batches(examples: Sequence[Example], ranks: int, budget: int, cost: Cost) -> list[list[list[int]]]:
    """For each rank, its micro-batches as indices into `examples`.

    All ranks get the same number, because ZeRO communicates in every pass. For an empty one, a rank runs a filler.
    """

    def tokens(batch: list[int]) -> int:
        return cost([examples[member] for member in batch]) if batch else 0

    sizes = [cost([example]) for example in examples]
    shares = _level(sizes, sorted(range(len(examples)), key=lambda member: -sizes[member]), ranks)
    tight = [_first_fit(examples, share, budget, cost) for share in shares]
    passes, plan = max(map(len, tight)), []
    for share, batches in zip(shares, tight, strict=True):
        # The ranks wait for each other in every pass, so even micro-batches are better, unless they add padding.
        even = _level(sizes, share, passes)
        fits = all(len(batch) < 2 or tokens(batch) <= budget for batch in even)
        best = even if fits and sum(map(tokens, even)) <= sum(map(tokens, batches)) else batches
        plan.append(sorted(best, key=tokens, reverse=True) + [[] for _ in range(passes - len(best))])
    return plan


def _shortened(example: Example, share: float) -> Example:
    prompt, *completions = (ids[: max(1, int(len(ids) * share))] for ids in (example.prompt, *example.completions))
    return Example(prompt, tuple(completions), shared=tuple(int(count * share) for count in example.shared))


def largest_micro_batch(
    examples: Sequence[Example], batch_size: int, ranks: int, budget: int, cost: Cost
) -> list[Example]:
    """A micro-batch with as many tokens as any step can put in one pass, and with the longest example or tree.

    It has no masks: the output head needs memory for each scored token, and shorter examples may score all of theirs.
    """
    trees = trees_of(of_the_largest_trees(examples, batch_size, budget, cost), budget, cost)
    longest = sorted((replace(tree.example, masks=()) for tree in trees), key=lambda tree: -cost([tree]))
    # Balancing gives no rank more than the mean and one example.
    limit = min(budget, math.ceil(sum(cost([example]) for example in longest) / ranks) + cost(longest[:1]))
    batch = longest[:1]
    for example in longest[1:]:
        if cost([*batch, example]) > limit:
            rest = _shortened(example, max(0, limit - cost(batch)) / (cost([example]) + 1))
            return [*batch, rest] if cost([*batch, rest]) <= limit else batch
        batch.append(example)
    return batch
