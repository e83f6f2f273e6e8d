"""Merges examples that have text in common into trees, so that a pass computes each shared token once.

A tree is an `Example` too. Its completions are sorted, so each shares most with the one before it. Only the tokens
decide what is shared: where a chat template shows a turn otherwise once another follows, the tree forks there.
"""

import heapq
import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dpojob_trainer.data.example import Example, completions_in_each
from dpojob_trainer.data.text_example import shared_start
from dpojob_trainer.runtime import heartbeat

Cost = Callable[[Sequence[Example]], int]
"""The tokens that one pass over these examples computes."""


class Tree(NamedTuple):
    """What is computed in one piece, and which of a batch's log-probabilities it gives."""

    example: Example
    places: Sequence[int]
    """Places in the batch's [examples, completions], flattened."""
    columns: Sequence[int]
    """For each place, which completion of `example` belongs there."""
    is_cut: bool = False
    """Whether it is part of a larger tree, so that the two answers of a pair may be in different passes."""


def _merged(examples: Sequence[Example], places: Sequence[int]) -> Tree:
    first = examples[0].prompt
    prompt = first[: min(shared_start(first, example.prompt) for example in examples)]
    sequences = [
        (
            (*example.prompt[len(prompt) :], *completion),
            bytes(len(example.prompt) - len(prompt)) + (b"\1" * len(completion) if mask is None else bytes(mask)),
        )
        for example in examples
        for completion, mask in example.with_masks()
    ]
    column_of = {sequence: column for column, sequence in enumerate(sorted(set(sequences)))}
    completions, masks = zip(*column_of, strict=True)
    shared = (0, *itertools.starmap(shared_start, itertools.pairwise(completions)))
    tree = Example(array("i", prompt), completions, masks=masks, shared=shared)
    return Tree(tree, places, [column_of[sequence] for sequence in sequences])


def _within(tree: Tree, budget: float, cost: Cost) -> Iterator[Tree]:
    """The tree, or parts of it that keep to the budget as far as a single completion does."""
    whole, start = tree.example, 0
    if cost([whole]) <= budget:
        yield tree
        return
    for end in range(1, len(whole.completions) + 1):
        is_last = end == len(whole.completions)
        is_repeated = not is_last and whole.shared[end] == len(whole.completions[end])
        if is_last or (not is_repeated and cost([whole.only(range(start, end + 1))]) > budget):
            own = {place: at - start for place, at in zip(tree.places, tree.columns, strict=True) if start <= at < end}
            yield Tree(whole.only(range(start, end)), list(own), list(own.values()), is_cut=True)
            start = end


def _tokens(examples: Sequence[Example]) -> int:
    return sum(example.tokens for example in examples)


def _is_a_tree_already(example: Example) -> bool:
    """An objective's further completions repeat those of the pair, with other masks, and have yet to be merged."""
    return len(example.completions) <= 2


def trees_of(examples: Sequence[Example], budget: float = math.inf, cost: Cost = _tokens) -> list[Tree]:
    """A batch as trees. A single example stays whole, however long it is."""
    width, groups = completions_in_each(examples), defaultdict[object, list[int]](list)
    for number, example in enumerate(examples):
        groups[number if example.tree is None else (example.tree, example.prompt[0])].append(number)
    trees: list[Tree] = []
    for members in groups.values():
        own = [examples[member] for member in members]
        places = [member * width + column for member in members for column in range(width)]
        if own[1:]:
            trees += _within(_merged(own, places), budget, cost)
        else:
            trees.append(Tree(own[0], places, range(width)) if _is_a_tree_already(own[0]) else _merged(own, places))
    return trees


def _by_tree(examples: Sequence[Example], most: int) -> Iterator[list[Example]]:
    """A split's examples, with up to `most` of each tree together."""
    together: list[Example] = []
    for example in examples:
        if together and (example.tree is None or example.tree != together[0].tree or len(together) == most):
            yield together
            together = []
        together.append(example)
    yield together


def of_the_largest_trees(examples: Sequence[Example], count: int, budget: int, cost: Cost = _tokens) -> list[Example]:
    """The examples of the `count` trees of a split that have the largest pieces, from the largest down.

    `count` is also the size of a step, which takes no more examples than that of one tree.
    """

    def largest_piece(together: list[Example]) -> int:
        heartbeat.tick("the data")
        if len(together) == 1 and _is_a_tree_already(together[0]):
            return cost(together)
        return max(cost([tree.example]) for tree in trees_of(together, budget, cost))

    return list(itertools.chain(*heapq.nlargest(count, _by_tree(examples, count), key=largest_piece)))
