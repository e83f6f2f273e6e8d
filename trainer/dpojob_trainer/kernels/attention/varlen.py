"""One call of variable-length flash attention for the whole row, on GPUs in 16 bits.

Each completion is one sequence, whose keys are `prompt | completion`. Its queries are the completion, and for an
example's first completion also the prompt. The kernel aligns a sequence's queries with its last keys. So the queries
stay as they lie in the row, and only the prompt's keys are repeated.
"""

import functools
import inspect
import itertools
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
    seconds: torch.Tensor
    """Where among the keys the prompts' other copies are."""
    prompts: torch.Tensor
    """Where in the row those come from."""
    leads: torch.Tensor
    """[sequences, lead]: all the copies of the lead."""
    bounds: tuple[torch.Tensor, torch.Tensor, int, int]
    """The cumulative lengths of the queries and of the keys, and then the longest of each."""


@functools.lru_cache(maxsize=1)
def _sequences(layout: PackedLayout, device: torch.device) -> _Sequences:
    """The kernel's indices, on the device. They are cached, so only a pass's first layer waits for the copies."""
    keys, asking, seen, lead = list[int](), list[int](), [0], layout.lead
    firsts, seconds = list(range(lead)), list[int]()
    for start, fork, *stops in layout.bounds():
        for first, last in itertools.pairwise((fork, *stops)):
            keys += (*range(lead), *range(start, fork), *range(first, last))
            # The tokens that no earlier sequence holds: the completion, and with the first one its prompt.
            new = last - (start if first == fork else first)
            firsts += range(len(keys) - new, len(keys))
            seconds += range(seen[-1] + lead, len(keys) - new)
            asking.append(new)
            seen.append(len(keys))
    # The lead's queries go with the first sequence.
    asking[0] += lead
    leads = [list(range(start, start + lead)) for start in seen[:-1]]
    places = (keys, firsts, seconds, [keys[place] for place in seconds], leads)
    totals = [0, *itertools.accumulate(asking)], seen
    ends = (torch.tensor(total, dtype=torch.int32, device=device) for total in totals)
    # With a longest query of 1, the kernel would take its path for decoding.
    bounds = next(ends), next(ends), max(2, *asking), max(end - start for start, end in itertools.pairwise(seen))
    return _Sequences._make((*(torch.tensor(indices, dtype=torch.long, device=device) for indices in places), bounds))


class _Repeated(torch.autograd.Function):
    """Repeats the keys or values. The gradient of a plain `index_select` would sum the lead's copies in 16 bits."""

    @staticmethod
    def forward(ctx: Any, given: torch.Tensor, sequences: _Sequences) -> torch.Tensor:
        ctx.sequences = sequences
        return given.index_select(0, sequences.keys)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        copies, sequences = gradients[0], ctx.sequences
        total = copies.index_select(0, sequences.firsts)
        total.index_add_(0, sequences.prompts, copies.index_select(0, sequences.seconds))
        if lead := sequences.leads.shape[1]:
            torch.sum(copies[sequences.leads], 0, out=total[:lead])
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
