"""Continuous batching: as soon as answers end, waiting prompts take their place."""

import inspect
from collections import deque
from collections.abc import Sequence

import torch

from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.generation import slots
from dpojob_trainer.generation.batch import Prompts, without_router_loss
from dpojob_trainer.kernels import Kernel

# The cache is laid out anew once shorter sequences allow this many times its slots.
_GROWTH = 1.25
# A slot that grows gets room for a quarter more than the longest sequence, and at least for this many more tokens.
_LEAST_ROOM = 256
_FILLER = (0, 0)


class ContinuousBatch:
    """Keeps as many rows as `cached_tokens` allows, and reads up to `read_tokens` of new prompts in a pass.

    One prompt is always allowed. Give the longest first: a slot has room for the longest sequence that is still to end.
    With `grows`, slots take that memory only as their answers get long.
    """

    def __init__(
        self,
        engine: Engine,
        prompts: Prompts,
        each: int,
        most: int,
        *,
        cached_tokens: int,
        read_tokens: int,
        grows: bool = False,
    ) -> None:
        self._engine, self._waiting, self._each, self._most = engine, deque(prompts), each, most
        self._cached_tokens, self._read_tokens, self._grows = cached_tokens, read_tokens, grows
        self._cache, self._options = slots.SlotCache(), without_router_loss(engine.model)
        self._picks_logits = "logits_to_keep" in inspect.signature(engine.model.forward).parameters
        self._lengths, self._prompt_lengths = list[int](), list[int]()

    def cache_width(self) -> int:
        """The numbers in the keys and values of one token, after a pass."""
        return self._cache.width()

    def _full_length(self) -> int:
        return slots.aligned(max([*self._prompt_lengths, *map(len, self._waiting)]) + self._most)

    def _resize(self, count: int) -> None:
        length = self._full_length()
        if self._grows:
            longest = max([*self._lengths, *map(len, self._waiting)])
            length = min(length, slots.aligned(longest + max(_LEAST_ROOM, longest // 4)))
        self._cache.resize(count, length)

    def _make_room(self) -> None:
        wanted = len(self._lengths) + self._each * len(self._waiting)
        count = min(wanted, max(self._each, self._cached_tokens // self._full_length()))
        if count >= _GROWTH * self._cache.slots:
            self._resize(count)

    def _admit(self) -> list[Sequence[int]]:
        """Takes the prompts that start in this pass off the queue."""
        if not self._waiting:
            return []
        self._make_room()
        prompts, tokens = list[Sequence[int]](), 0
        for _ in range(min(len(self._waiting), (self._cache.slots - len(self._lengths)) // self._each)):
            tokens += len(self._waiting[0])
            if prompts and tokens > self._read_tokens:
                break
            prompts.append(self._waiting.popleft())
        return prompts

    def advance(self, tokens: list[int]) -> torch.Tensor:
        if self._cache.length in self._lengths:
            self._resize(self._cache.slots)
        engine, prompts = self._engine, self._admit()
        read, each = (prompts, self._each) if tokens or prompts else ([_FILLER], 0)
        pairwise_only = Kernel.ATTENTION not in engine.kernels.active
        step = slots.SlotPass(
            self._cache, tokens, self._lengths, read, each, engine.device.where, pairwise_only=pairwise_only
        )
        before = engine.attention.replacement
        engine.attention.use(slots.NAME)
        try:
            logits: torch.Tensor = engine(
                input_ids=step.ids[None],
                position_ids=step.positions[None],
                use_cache=False,
                slot_pass=step,
                **self._options | ({"logits_to_keep": step.last} if self._picks_logits else {}),
            ).logits[0]
        finally:
            engine.attention.use(before)
        new = [len(prompt) for prompt in prompts for _ in range(each)]
        self._lengths = [length + 1 for length in self._lengths] + new
        self._prompt_lengths += new
        return (logits if self._picks_logits else logits[step.last])[: len(self._lengths)].float()

    def keep(self, rows: list[int]) -> None:
        self._lengths = [self._lengths[row] for row in rows]
        self._prompt_lengths = [self._prompt_lengths[row] for row in rows]
        if moved := [place for place, row in enumerate(rows) if place != row]:
            self._cache.move([rows[place] for place in moved], moved, max(self._lengths[place] for place in moved))
