"""Chooses the fastest way to generate that gives the model's own result."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from itertools import cycle, islice

import torch

from dpojob_api.status.failures import Reason
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.generation.batch import NewBatch
from dpojob_trainer.generation.continuous import ContinuousBatch
from dpojob_trainer.generation.fused_layers import FusedLayers
from dpojob_trainer.generation.padded import PaddedBatch, UncachedBatch
from dpojob_trainer.kernels import lora
from dpojob_trainer.logprobs.probe import TOLERANCE, shared
from dpojob_trainer.logprobs.rope import RopeScaling
from dpojob_trainer.runtime.diagnosis import diagnose

# Some models give the tokens of images the lowest logit there is.
_UNLIKELY = -100
# Ordinary words: after tokens that a model has hardly trained on, its own result in bf16 can be 40% off that in fp32.
TRIAL_TEXT = "the small cat sleeps under a big red sun and the green dog runs today"
# Its first pass has room for two of the trial's prompts, so the third starts beside rows that go on.
_CONTINUOUS = functools.partial(ContinuousBatch, cached_tokens=1000, read_tokens=7)
_TRIALS = 4
_DIFFERS = "the model's result would change"


class Batching(Enum):
    CONTINUOUS = auto()
    PADDED = auto()
    UNCACHED = auto()


@dataclass(frozen=True)
class Choice:
    """How a model generates."""

    batching: Batching
    note: str
    """For the log."""
    fused: FusedLayers | None = None

    def layers(self) -> AbstractContextManager[None]:
        """Puts the fused layers, if any, in the model. Enter it without gradients."""
        return self.fused.in_the_model() if self.fused else nullcontext()


def _is_close(engine: Engine, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return bool((ours - theirs).norm() <= TOLERANCE[engine.device.precision][0] * theirs.norm())


def _trial(engine: Engine, text: Sequence[int], new_batch: NewBatch) -> tuple[list[list[int]], list[torch.Tensor]]:
    """Three passes, in which rows start, move, end and grow. Returns their sequences, and each pass's logits."""
    words = list(islice(cycle(text), 13))
    prompts = words[:5], [words[0], words[5]], [words[0], words[6]]
    batch, waiting = new_batch(engine, prompts, 2, 3), [prompt for prompt in prompts for _ in range(2)]
    rows, sequences, logits = list[list[int]](), list[list[int]](), list[torch.Tensor]()
    for kept in (None, [3, 1, 0], None):
        if kept:
            batch.keep(kept)
            rows = [rows[row] for row in kept]
        tokens = words[7:][: len(rows)]
        logits.append(batch.advance(tokens))
        rows = [[*row, token] for row, token in zip(rows, tokens, strict=True)]
        rows += [waiting.pop(0) for _ in logits[-1][len(tokens) :]]
        sequences += rows
    return sequences, logits


def _centered(logits: torch.Tensor) -> torch.Tensor:
    logps = logits.log_softmax(1).clamp(min=_UNLIKELY)
    return logps - logps.mean(1, keepdim=True)


def _matches_whole_passes(
    engine: Engine, text: Sequence[int], new_batch: NewBatch, fused: FusedLayers | None, *, is_sharded: bool
) -> bool:
    # Cleaning up after ZeRO-3 would free the weights that were gathered behind its back.
    apart = engine.no_grad_sync if is_sharded else nullcontext
    with apart(), engine.generating(), fused.in_the_model() if fused else nullcontext():
        sequences, found = _trial(engine, text, new_batch)
    with apart(), engine.generating():
        expected = UncachedBatch(engine, sequences, 1, 1).advance([]).split(list(map(len, found)))
    both = zip(found, expected, strict=True)
    return all(_is_close(engine, _centered(ours), _centered(theirs)) for ours, theirs in both)


def _adapters_match(engine: Engine, fused: FusedLayers) -> bool:
    """Compares a layer's projections with PEFT's, under random adapters. A new adapter adds nothing to a whole pass."""
    random = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=random).to(engine.device.where, engine.device.dtype)

    # An adapter may be on only some of the layers.
    layers = (module for module in engine.model.modules() if module in fused.layers)
    groups = fused.groups(max(layers, key=lambda layer: sum(map(lora.is_adapted_linear, layer.modules()))))
    ups = [layer.lora_B["default"].weight for group in groups for layer in filter(lora.is_adapted_linear, group)]
    held = [up.data for up in ups]
    try:
        for up in ups:
            up.data = noise(*up.shape)
        with engine.evaluating():
            for group in groups:
                rows = noise(3, group[0].in_features)
                theirs = torch.cat([type(layer).forward(layer, rows) for layer in group], 1)
                if not _is_close(engine, fused.projection(group)(rows).float(), theirs.float()):
                    return False
        return True
    finally:
        for up, data in zip(ups, held, strict=True):
            up.data = data


def _problem(engine: Engine, matches: Callable[[], bool]) -> str | None:
    """Why a check fails on any rank, or None. It is collective."""
    try:
        problem = None if matches() else _DIFFERS
    except Exception as error:
        if diagnose(error).reason != Reason.CRASHED:
            raise
        problem = f"the model fails that way ({type(error).__name__}: {str(error)[:200]})"
    return shared(engine, problem)


def _trial_problem(
    engine: Engine, text: Sequence[int], new_batch: NewBatch, fused: FusedLayers | None, *, is_sharded: bool
) -> str | None:
    """The problem of the last trial, if none matches.

    In 16 bits, a model's own result for an odd sequence can hang on one rounding. A fault shows in any words.
    """
    for number in range(1 if engine.device.precision == "fp32" else _TRIALS):
        words = text[3 * number :] or text
        matches = functools.partial(_matches_whole_passes, engine, words, new_batch, fused, is_sharded=is_sharded)
        if not (problem := _problem(engine, matches)):
            break
    return problem


def _own_cache_is_smaller(engine: Engine, text: Sequence[int], *, is_sharded: bool) -> bool:
    """Slots hold what attention reads. A model may cache less: a compressed latent, or keys that layers share."""
    batches = _CONTINUOUS(engine, [text[:2]], 1, 1), PaddedBatch(engine, [text[:2]], 1, 1)
    for batch in batches:
        with engine.no_grad_sync() if is_sharded else nullcontext(), engine.generating():
            batch.advance([])
    return batches[0].cache_width() > batches[1].cache_width() > 0


def _obstacle(engine: Engine, text: Sequence[int], *, is_sharded: bool) -> str | None:
    """A reason against continuous batching that a trial of its result would miss."""
    if engine.attention.replacement is None:
        # Packing has been checked for what a batch in one row needs too: only attention may mix tokens.
        return "the job does not pack its rows"
    if RopeScaling.of(engine.model) != RopeScaling():
        return "the model's rotary embedding changes with a sequence's length"
    # If either pass fails, the trials will say so.
    if not _problem(engine, lambda: _own_cache_is_smaller(engine, text, is_sharded=is_sharded)):
        return "the model's own cache takes less memory"
    return None


def choose(engine: Engine, text: Sequence[int], fused: FusedLayers | None, *, is_sharded: bool) -> Choice:
    """Tries each way against whole passes through the model's own code. All ranks come to the same choice.

    `text` is the tokens of `TRIAL_TEXT`.
    """
    tried = functools.partial(_trial_problem, engine, text, is_sharded=is_sharded)
    if not (obstacle := _obstacle(engine, text, is_sharded=is_sharded)):
        note = "in a continuous batch"
        if fused and fused.layers:
            problem = tried(_CONTINUOUS, fused) or _problem(engine, lambda: _adapters_match(engine, fused))
            if not problem:
                return Choice(Batching.CONTINUOUS, f"{note}, with fused layers", fused)
            note += f"; no fast kernel for its decoder layers, because {problem}"
        if not (obstacle := tried(_CONTINUOUS, None)):
            return Choice(Batching.CONTINUOUS, note)
    if problem := tried(PaddedBatch, None):
        return Choice(Batching.UNCACHED, f"with no cache, which is far slower, because {problem}")
    return Choice(Batching.PADDED, f"in padded batches, because {obstacle}")
