"""A KV cache with a slot for each row of a continuous batch, and the attention that fills and reads it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from dpojob_trainer.generation.batch import Prompts
from dpojob_trainer.kernels import attention
from dpojob_trainer.kernels.attention.layout import PackedLayout

NAME = "dpojob_slots"
# On a GPU, attention would pad a mask of any other length, anew in each layer.
_ALIGNMENT = 16


def aligned(length: int) -> int:
    return length + -length % _ALIGNMENT


class SlotCache:
    """For each attention layer, a tensor of [slots, length, width]. A token's entry is its keys and then its values.

    A slot is never cleared. What lies past its sequence's end is masked, and only has to be finite.
    """

    def __init__(self) -> None:
        self.slots = self.length = 0
        self._layers: list[torch.Tensor] = []

    def layer(self, number: int, entries: torch.Tensor) -> torch.Tensor:
        """That layer's tensor. The first pass makes it, for entries like these."""
        if number == len(self._layers):
            self._layers.append(entries.new_zeros(self.slots, self.length, entries.shape[1]))
        return self._layers[number]

    def width(self) -> int:
        """The numbers that it holds for one token."""
        return sum(layer.shape[2] for layer in self._layers)

    def resize(self, slots: int, length: int) -> None:
        """Changes the number of slots and their length. Only one layer at a time is held twice."""
        for number, layer in enumerate(self._layers):
            self._layers[number] = F.pad(layer, (0, 0, 0, length - self.length, 0, slots - self.slots))
        self.slots, self.length = slots, length

    def move(self, sources: list[int], targets: list[int], length: int) -> None:
        """Copies that many entries from the start of some slots to others."""
        source, target = torch.tensor([sources, targets], device=self._layers[0].device)
        for layer in self._layers:
            layer[target, :length] = layer[source, :length]


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two prompts begin with alike, not counting the last of either."""
    both = zip(first[:-1], second[:-1], strict=False)
    return len(list(itertools.takewhile(lambda tokens: tokens[0] == tokens[1], both)))


class SlotPass:
    """One pass, as a single packed row: a token for each live sequence, and then the prompts that start.

    The live sequences are in the first slots, and `lengths` of their tokens are cached. Each prompt is read once, less
    what it shares with the one before, and fills the next `each` slots.
    """

    def __init__(
        self,
        cache: SlotCache,
        tokens: list[int],
        lengths: list[int],
        prompts: Prompts,
        each: int,
        device: torch.device,
        *,
        pairwise_only: bool,
    ) -> None:
        self._cache, self._live, self._pairwise_only = cache, len(tokens), pairwise_only
        self._longest, self._calls = aligned(max(lengths, default=0) + 1), itertools.count()
        self._masks: dict[int | None, torch.Tensor] = {}
        ids, positions, slot = list(tokens), list(lengths), len(tokens)
        sources, last = list(range(slot)), list(range(slot))
        targets = [row * cache.length + length for row, length in enumerate(lengths)]
        branches, places = [], list[int]()
        for before, prompt in itertools.pairwise([(), *prompts]):
            shared = _shared(before, prompt)
            branches.append((shared, len(prompt) - shared))
            places[shared:] = range(len(ids), len(ids) + len(prompt) - shared)
            ids += prompt[shared:]
            positions += range(shared, len(prompt))
            for _ in range(each):
                sources += places
                targets += range(slot * cache.length, slot * cache.length + len(prompt))
                last.append(places[-1])
                slot += 1
        self._layout = PackedLayout.of(branches) if prompts else None
        # One copy to the device for them all.
        lists = ids, positions, last or [0], sources, targets
        on_device = torch.tensor([*itertools.chain(*lists)], device=device).split(list(map(len, lists)))
        self.ids, self.positions, self.last, self._sources, self._targets = on_device

    def _mask(self, window: int | None, dtype: torch.dtype) -> torch.Tensor:
        """What is added to the live sequences' attention scores. Layers with the same window share it."""
        if window not in self._masks:
            own = self.positions[: self._live, None, None, None]
            cached = torch.arange(self._longest, device=own.device)
            hidden = (cached > own) | (cached <= own - window) if window else cached > own
            self._masks[window] = hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[window]

    def attend(
        self,
        query: torch.Tensor,
        entries: torch.Tensor,
        key_heads: int,
        window: int | None,
        scale: float,
        softcap: float | None = None,
    ) -> torch.Tensor:
        """Caches the next layer's entries, and returns its attention. `query` is [tokens, heads, size], as that is."""
        layer, live, (_, heads, size) = self._cache.layer(next(self._calls), entries), self._live, query.shape
        layer.flatten(0, 1).index_copy_(0, self._targets, entries[self._sources] if self._layout else entries)

        def by_head(entries: torch.Tensor) -> list[torch.Tensor]:
            parts = entries.tensor_split([key_heads * size], -1)
            return [part.view(*part.shape[:2], key_heads, -1).transpose(1, 2) for part in parts]

        outputs = []
        if live:
            # The queries that share a head of keys stand in for that head's tokens, so no key is repeated.
            grouped, mask = query[:live].view(live, key_heads, -1, size), self._mask(window, query.dtype)
            keys, values = by_head(layer[:live, : self._longest])
            if softcap is None:
                output = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
            else:
                scores = torch.tanh(grouped @ keys.mT * (scale / softcap)) * softcap + mask
                output = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
            outputs.append(output.reshape(live, heads, -1))
        if self._layout:
            keys, values = by_head(entries[None, live:])
            output, _ = attention.packed_attention(
                torch.nn.Module(),
                query[None, live:].transpose(1, 2),
                keys,
                values,
                attention.Window(window),
                pair_layout=self._layout,
                pairwise_only=self._pairwise_only,
                scaling=scale,
                softcap=softcap,
            )
            outputs.append(output[0])
        return torch.cat(outputs) if outputs[1:] else outputs[0]


def _slot_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: attention.Window,
    *,
    slot_pass: SlotPass,
    scaling: float | None = None,
    softcap: float | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    """transformers' attention interface for a `SlotPass`."""
    entries = torch.cat([tensor[0].transpose(0, 1).flatten(1) for tensor in (key, value)], 1)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = attention_mask.size or extras.get("sliding_window")
    return slot_pass.attend(query[0].transpose(0, 1), entries, key.shape[1], window, scale, softcap)[None], None


AttentionInterface.register(NAME, _slot_attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()[attention.NAME])
