"""A packed row cut into blocks of tokens, each of which sees one stretch of keys."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from dpojob_trainer.kernels.attention.layout import PackedLayout

_TOKENS = 64


class _Asker(NamedTuple):
    token: int
    start: int
    end: int


class Block(NamedTuple):
    queries: slice
    keys: slice
    masked: slice
    """Of those keys, the stretch that holds all that some query does not see."""
    mask: torch.Tensor


def _line_up(layout: PackedLayout) -> tuple[list[int], list[list[_Asker]]]:
    """The keys, and each pair's queries. With the chosen answer backwards before the prompt, none sees a gap."""
    keys, pairs = list[int](), list[list[_Asker]]()
    for prompt, chosen, rejected, end in layout.bounds():
        keys += reversed(range(chosen, rejected))
        start = len(keys)
        keys += (*range(layout.lead), *range(prompt, chosen))
        fork = len(keys)
        keys += range(rejected, end)
        askers = [_Asker(it, start, fork - (chosen - 1 - it)) for it in range(prompt if pairs else 0, chosen)]
        askers += [_Asker(it, start - (it + 1 - chosen), fork) for it in range(chosen, rejected)]
        askers += [_Asker(it, start, fork + (it + 1 - rejected)) for it in range(rejected, end)]
        pairs.append(askers)
    return keys, pairs


def _cut(askers: list[_Asker], ways: int) -> Iterator[list[_Asker]]:
    """The last may come twice, so that each block divides into `ways`."""
    askers = askers + askers[-1:] * (-len(askers) % ways)
    count, units = -(-len(askers) // _TOKENS), len(askers) // ways
    for first, last in itertools.pairwise(units * cut // count * ways for cut in range(count + 1)):
        yield askers[first:last]


def _block(askers: list[_Asker], first_row: int, heads: int, groups: int) -> Block:
    _, starts, ends = zip(*askers, strict=True)
    keys = slice(min(starts), max(ends))
    first = min(ends) if max(starts) == keys.start else keys.start
    last = max(starts) if min(ends) == keys.stop else keys.stop
    columns, bounds = torch.arange(first, max(first, last)), torch.tensor([starts, ends])[..., None, None]
    mask = torch.where((columns < bounds[0]) | (columns >= bounds[1]), -torch.inf, 0.0)
    masked = slice(first - keys.start, last - keys.start)
    return Block(slice(first_row, first_row + len(askers) * heads * groups), keys, masked, mask)


class Arrangement:
    """Its indices take rows from a tensor of [tokens * heads, size], in the order that the blocks need them."""

    def __init__(self, layout: PackedLayout, heads: int, groups: int) -> None:
        self.heads, self.groups = heads, groups
        # Threads take whole products from a batch, and an odd number would leave some waiting.
        self.ways = 2 if heads % 2 and torch.get_num_threads() > 1 else 1
        keys, pairs = _line_up(layout)
        self.key_tokens = torch.tensor(keys)
        self.keys = (self.key_tokens * heads + torch.arange(heads).repeat_interleave(self.ways)[:, None]).flatten()
        self.blocks, queries, every = list[Block](), [], torch.arange(heads * groups).view(heads, 1, groups)
        for askers in (it for pair in pairs for it in _cut(pair, self.ways)):
            self.blocks.append(_block(askers, self.blocks[-1].queries.stop if self.blocks else 0, heads, groups))
            queries.append((torch.tensor([[it.token * heads * groups] for it in askers]) + every).flatten())
        self.queries = torch.cat(queries)
        places = torch.arange(len(self.queries))
        self.back = places.new_empty(sum(layout.lengths()) * heads * groups).scatter_(0, self.queries, places)
        self.counted = (self.back[self.queries] == places)[:, None].float()
        """Zero for a repeated query."""


class Blocks:
    """One pass's arrangements, which its layers share."""

    def __init__(self, layout: PackedLayout) -> None:
        self.arranged = functools.cache(functools.partial(Arrangement, layout))
