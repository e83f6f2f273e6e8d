"""One call of variable-length flash attention for the whole row, on GPUs in 16 bits.

Each branch is one sequence, whose keys are all its tokens, and whose queries are its own. The kernel aligns a
sequence's queries with its last keys. So the queries stay as they lie in the row, and only shared keys are repeated.
"""

import functools
import inspect
import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.nn.attention.varlen import varlen_attn

from dpojob_trainer.kernels.attention.layout import PackedLayout

# torch 2.11 has no such argument, and takes fewer heads of keys than of queries without it.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class _Sequences(NamedTuple):
    keys: torch.Tensor
    """Where in the row each key comes from."""
    firsts: torch.Tensor
    """Where among the keys each token's first copy is."""
    others: list[tuple[torch.Tensor, torch.Tensor]]
    """For each number of further copies: the tokens that have so many, and where those are, as [copies, tokens]."""
    bounds: tuple[torch.Tensor, torch.Tensor, int, int]
    """The cumulative lengths of the queries and of the keys, and then the longest of each."""


@functools.lru_cache(maxsize=1)
def _sequences(layout: PackedLayout, device: torch.device) -> _Sequences:
    """The kernel's indices, on the device. They are cached, so only a pass's first layer waits for the copies."""
    keys, copies = list[int](), defaultdict[range, list[range]](list)
    for segment in (segment for path in layout.paths for segment in path.segments):
        copies[segment].append(range(len(keys), len(keys) + len(segment)))
        keys += segment

    def indices(places: list[Any], dtype: torch.dtype = torch.long) -> torch.Tensor:
        return torch.tensor(places, dtype=dtype, device=device)

    others = []
    for count in sorted(set(map(len, copies.values())) - {1}):
        segments = [segment for segment, found in copies.items() if len(found) == count]
        places = [[place for segment in segments for place in copies[segment][copy]] for copy in range(1, count)]
        others.append((indices(list(itertools.chain(*segments))), indices(places)))
    asking, seen = [branch.own for branch in layout.branches], list(map(sum, layout.branches))
    ends = (indices([0, *itertools.accumulate(lengths)], torch.int32) for lengths in (asking, seen))
    # With a longest query of 1, the kernel would take its path for decoding.
    bounds = next(ends), next(ends), max(2, *asking), max(seen)
    return _Sequences(
        indices(keys), indices([place for found in copies.values() for place in found[0]]), others, bounds
    )


class _Repeated(torch.autograd.Function):
    """Repeats the keys or values. A plain `index_select` would sum the copies' gradients in 16 bits, in any order."""

    @staticmethod
    def forward(ctx: Any, given: torch.Tensor, sequences: _Sequences) -> torch.Tensor:
        ctx.sequences = sequences
        return given.index_select(0, sequences.keys)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        copies, sequences = gradients[0], ctx.sequences
        total = copies.index_select(0, sequences.firsts)
        for tokens, places in sequences.others:
            total.index_add_(0, tokens, copies[places].sum(0) if len(places) > 1 else copies.index_select(0, places[0]))
        return total, None


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: PackedLayout, scale: float, window: int | None
) -> torch.Tensor:
    sequences = _sequences(layout, query.device)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    repeated = (_Repeated.apply(tensor, sequences) for tensor in (key, value))  # type: ignore[no-untyped-call]
    inputs = query.contiguous(), *repeated, *sequences.bounds
    kernel: Any = varlen_attn
    output: torch.Tensor = kernel(*inputs, scale=scale, window_size=((window or 0) - 1, 0), **_GROUPED)
    return output.unsqueeze(0)


def can_take(query: torch.Tensor) -> bool:
    size = query.shape[-1]
    if not (query.is_cuda and query.dtype.itemsize == 2 and size <= 256 and size % 8 == 0):
        return False
    return torch.cuda.get_device_capability(query.device) >= (8, 0)
