"""A packed row cut into blocks of tokens, each of which sees one stretch of keys."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from dpojob_trainer.kernels.attention.layout import PackedLayout

_TOKENS = 64


class _Query(NamedTuple):
    """A token of the row, and the stretch of the lined-up keys that it sees."""

    token: int
    start: int
    end: int


class Block(NamedTuple):
    """Some queries, and the stretch of keys that they see between them."""

    queries: slice
    keys: slice
    masked: slice
    """The part of those keys that `mask` covers. Every query sees all the others."""
    mask: torch.Tensor


def _line_up(layout: PackedLayout) -> tuple[list[int], list[list[_Query]]]:
    """Orders the keys so that each query sees one unbroken stretch of them. Returns them, and the queries in runs.

    Two branches share one copy of the start that they have in common: the rest of the first lies backwards before it,
    and the rest of the second follows it. The queries that use one copy make a run.
    """
    keys, runs = list[int](), list[list[_Query]]()
    left = list(zip(layout.branches, layout.paths, strict=True))[::-1]
    while left:
        branch, path = left.pop()
        tokens = list(itertools.chain(*path.segments))
        fork, before, after = len(tokens), list[int](), range(0)
        if left and left[-1][0].shared >= branch.shared:
            (fork, _), second = left.pop()
            before, after = tokens[fork:], second.queries
        keys += reversed(before)
        start, end = len(keys), len(keys) + fork
        keys += (*tokens[:fork], *after)
        run = [_Query(tokens[place], start, start + place + 1) for place in range(branch.shared, fork)]
        run += [_Query(token, start - count, end) for count, token in enumerate(before, 1)]
        run += [_Query(token, start, end + count) for count, token in enumerate(after, 1)]
        runs.append(run)
    return keys, runs


def _cut(queries: list[_Query], ways: int) -> Iterator[list[_Query]]:
    """Cuts a run of queries into blocks. The last query may be repeated, so that each block divides into `ways`."""
    queries = queries + queries[-1:] * (-len(queries) % ways)
    count, units = -(-len(queries) // _TOKENS), len(queries) // ways
    for first, last in itertools.pairwise(units * cut // count * ways for cut in range(count + 1)):
        yield queries[first:last]


def _block(queries: list[_Query], first_row: int, heads: int, groups: int) -> Block:
    _, starts, ends = zip(*queries, strict=True)
    keys = slice(min(starts), max(ends))
    first = min(ends) if max(starts) == keys.start else keys.start
    last = max(starts) if min(ends) == keys.stop else keys.stop
    columns, bounds = torch.arange(first, max(first, last)), torch.tensor([starts, ends])[..., None, None]
    mask = torch.where((columns < bounds[0]) | (columns >= bounds[1]), -torch.inf, 0.0)
    masked = slice(first - keys.start, last - keys.start)
    return Block(slice(first_row, first_row + len(queries) * heads * groups), keys, masked, mask)


class Arrangement:
    """A row's blocks, for one number of heads.

    Its indices take rows from a tensor of [tokens * heads, size], in the order that the blocks need them.
    """

    def __init__(self, layout: PackedLayout, heads: int, groups: int) -> None:
        self.heads, self.groups = heads, groups
        # Threads take whole matmuls from a batch, and an odd number would leave some waiting.
        self.ways = 2 if heads % 2 and torch.get_num_threads() > 1 else 1
        keys, runs = _line_up(layout)
        self.key_tokens = torch.tensor(keys)
        self.keys = (self.key_tokens * heads + torch.arange(heads).repeat_interleave(self.ways)[:, None]).flatten()
        self.blocks, queries, every = list[Block](), [], torch.arange(heads * groups).view(heads, 1, groups)
        for piece in (piece for run in runs for piece in _cut(run, self.ways)):
            self.blocks.append(_block(piece, self.blocks[-1].queries.stop if self.blocks else 0, heads, groups))
            queries.append((torch.tensor([[query.token * heads * groups] for query in piece]) + every).flatten())
        self.queries = torch.cat(queries)
        places = torch.arange(len(self.queries))
        self.back = places.new_empty(layout.tokens * heads * groups).scatter_(0, self.queries, places)
        self.counted = (self.back[self.queries] == places)[:, None].float()
        """Zero for a repeated query."""


class Blocks:
    """One pass's arrangements, which its layers share."""

    def __init__(self, layout: PackedLayout) -> None:
        self.arranged = functools.cache(functools.partial(Arrangement, layout))
