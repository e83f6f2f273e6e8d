"""Batches of padded rows, which run the model's own attention. All their prompts start in the first pass."""

import inspect
from typing import Any

import torch

from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.generation.batch import Prompts, without_router_loss
from dpojob_trainer.generation.cache import make_room
from dpojob_trainer.logprobs.rope import RopeScaling, scaled_for


class UncachedBatch:
    """For a model whose cache cannot be used. Each token takes a whole pass, laid out as in training."""

    def __init__(self, engine: Engine, prompts: Prompts, each: int, most: int) -> None:
        self._engine, self._each, self._has_started = engine, each, False
        self._sequences = [list(prompt) for prompt in prompts or [[0]]]
        self._is_filler = not prompts
        """Whether its one row is there only for the passes that other ranks need this one to join."""

    def _read(self) -> torch.Tensor:
        """The logits that follow each whole sequence."""
        rows, where = self._sequences, self._engine.device.where
        width, lengths = max(map(len, rows)), torch.tensor([len(row) for row in rows], device=where)
        ids = torch.tensor([row + [0] * (width - len(row)) for row in rows], device=where)
        mask = torch.arange(width, device=where) < lengths[:, None]
        with scaled_for(self._engine.model, [[len(row)] for row in rows]):
            logits: torch.Tensor = self._engine(input_ids=ids, attention_mask=mask.long(), use_cache=False).logits
        return logits[range(len(rows)), lengths - 1].float()

    def _read_last_tokens(self) -> torch.Tensor:
        return self._read()

    def _select(self, rows: list[int]) -> None:
        self._sequences = [list(self._sequences[row]) for row in rows]

    def advance(self, tokens: list[int]) -> torch.Tensor:
        if self._has_started:
            for sequence, token in zip(self._sequences, tokens or [0], strict=True):
                sequence.append(token)
            logits = self._read_last_tokens()
        else:
            logits, self._has_started = self._read(), True
            if self._each > 1:
                self._select(rows := [row for row in range(len(logits)) for _ in range(self._each)])
                logits = logits[rows]
        return logits[:0] if self._is_filler else logits

    def keep(self, rows: list[int]) -> None:
        self._select(rows or [0])
        self._is_filler = not rows


class PaddedBatch(UncachedBatch):
    """Sequences that are padded on the left, in the model's own cache.

    `rereads` is for a rehearsal: each token refills the cache, as happens when a sequence passes LongRoPE's limit.
    """

    def __init__(self, engine: Engine, prompts: Prompts, each: int, most: int, *, rereads: bool = False) -> None:
        super().__init__(engine, prompts, each, most)
        self._takes, self._rereads = inspect.signature(engine.model.forward).parameters, rereads
        # A model with its own code may still have the older name.
        self._name = "past_key_values" if "past_key_values" in self._takes and "cache" not in self._takes else "cache"
        self._scaling = RopeScaling.of(engine.model)

    def _read(self) -> torch.Tensor:
        """Fills a new cache."""
        self._cache: Any = None
        rows, where = self._sequences, self._engine.device.where
        width = max(map(len, rows))
        self._mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=where)
        logits = self._forward(torch.tensor([[0] * (width - len(row)) + row for row in rows], device=where))
        make_room(self._cache)
        return logits

    def _forward(self, ids: torch.Tensor) -> torch.Tensor:
        positions = (self._mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        optional = {"position_ids": positions, "logits_to_keep": 1}
        with scaled_for(self._engine.model, [[len(sequence)] for sequence in self._sequences]):
            output = self._engine(
                input_ids=ids,
                attention_mask=self._mask,
                use_cache=True,
                **{self._name: self._cache} | without_router_loss(self._engine.model),
                **{name: value for name, value in optional.items() if name in self._takes},
            )
        self._cache = getattr(output, self._name)
        logits: torch.Tensor = output.logits[:, -1].float()
        return logits

    def cache_width(self) -> int:
        """The numbers in the keys and values of one token, after a pass. It is 0 for a cache of another kind."""
        layers = getattr(self._cache, "layers", ())
        tensors = (getattr(layer, name, None) for layer in layers for name in ("keys", "values"))
        return sum(tensor[:1, ..., :1, :].numel() for tensor in tensors if tensor is not None and tensor.numel())

    def _has_switched(self) -> bool:
        """Whether LongRoPE has outdated the cached keys. Under dynamic scaling alone they stay, as in `generate`."""
        scale = self._scaling.scale
        return bool(self._scaling.switches) and any(
            scale(len(sequence)) != scale(len(sequence) - 1) for sequence in self._sequences
        )

    def _read_last_tokens(self) -> torch.Tensor:
        if self._rereads or self._has_switched():
            return self._read()
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._forward(torch.tensor([sequence[-1:] for sequence in self._sequences], device=self._mask.device))

    def _select(self, rows: list[int]) -> None:
        super()._select(rows)
        index = torch.tensor(rows, device=self._mask.device)
        self._cache.reorder_cache(index)
        self._mask = self._mask[index]
