"""Which tokens of a packed row see which. The row is a forest of prefixes, written out depth first."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Branch(NamedTuple):
    """A sequence that begins as the one before it does."""

    shared: int
    """How many of its first tokens are those of the sequence before it. They are in the row already."""
    own: int
    """How many tokens it adds to the row."""


class Path(NamedTuple):
    """Where a branch's tokens lie in the row, as segments in which no other branch starts."""

    shared: list[range]
    own: list[range]

    @property
    def segments(self) -> list[range]:
        return self.shared + self.own

    @property
    def queries(self) -> range:
        """Its own tokens, which lie together."""
        return range(self.own[0].start, self.own[-1].stop)


def _first(stretches: Iterable[range], count: int) -> Iterator[range]:
    for stretch in stretches:
        if count > 0:
            yield stretch[:count]
        count -= len(stretch)


@dataclass(frozen=True)
class PackedLayout:
    """The branches of a packed row. A token sees the earlier tokens of its own branch, shared or not."""

    branches: tuple[Branch, ...]

    @classmethod
    def of(cls, sequences: Iterable[tuple[int, int]]) -> "PackedLayout":
        """From each sequence's shared and own tokens. One that only continues the last becomes part of its branch."""
        branches: list[Branch] = []
        for shared, own in sequences:
            if branches and shared == sum(branches[-1]):
                branches[-1] = Branch(branches[-1].shared, branches[-1].own + own)
            elif own:
                branches.append(Branch(shared, own))
        return cls(tuple(branches))

    @property
    def tokens(self) -> int:
        return sum(branch.own for branch in self.branches)

    def longest(self) -> int:
        """The most tokens that any token sees."""
        return max(map(sum, self.branches))

    @cached_property
    def paths(self) -> list[Path]:
        uncut, last, start = list[list[range]](), list[range](), 0
        for shared, own in self.branches:
            uncut.append(last := [*_first(last, shared), range(start, start + own)])
            start += own
        edges = sorted({0, *(stretch.stop for stretches in uncut for stretch in stretches)})

        def cut(stretches: list[range]) -> list[range]:
            within = (
                edges[bisect.bisect_left(edges, each.start) : bisect.bisect(edges, each.stop)] for each in stretches
            )
            return [range(*ends) for inner in within for ends in itertools.pairwise(inner)]

        return [Path(cut(stretches[:-1]), cut(stretches[-1:])) for stretches in uncut]
