"""The few rows that every check uses. They follow from the data, and not from the seed or the ranks."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dpojob_api.spec.spec import Spec
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.example import Example, Original

PAIRS = 16
_CANDIDATES = 128
# With fewer prompts a collapse could not be told from chance, so training prompts make up the number.
_ENOUGH_PROMPTS = 8
# Longer prompts come last, because they cost much and show no more.
_LONG_PROMPT = 2048
# A longer prompt keeps so many tokens of its start and of its end. Ranks can share a row, but not a key-value cache.
_EACH_END = 8192
_LEAST_TOKENS, MOST_TOKENS = 16, 256


@dataclass(frozen=True)
class Sample:
    """Prompts to answer, and chosen answers to score."""

    prompts: list[Original]
    held_out: int
    """How many of the first prompts are held out."""
    chosen: list[Example]
    """Each has a prompt and its chosen answer alone."""
    max_new_tokens: int
    ample_tokens: int
    """Enough for an answer like the data's. `max_new_tokens` can be less, to save time."""
    room: float
    """The tokens that the model's context leaves after the longest prompt."""


def _drawn(count: int, most: int) -> list[int]:
    return random.Random(0).sample(range(count), min(count, most))


def _without_its_middle(original: Original) -> Original:
    if len(ids := original.prompt.ids) <= 2 * _EACH_END:
        return original
    return replace(original, prompt=replace(original.prompt, ids=[*ids[:_EACH_END], *ids[-_EACH_END:]]))


def _prompts(originals: Sequence[Original], count: int, longest: float) -> list[Original]:
    candidates = (originals[index] for index in _drawn(len(originals), max(_CANDIDATES, 4 * count)))
    distinct = {tuple(original.prompt.ids): original for original in candidates}.values()
    taken = sorted(distinct, key=lambda original: max(longest, len(original.prompt.ids)))[:count]
    return sorted(map(_without_its_middle, taken), key=lambda original: original.row)


def _first_turn(example: Example) -> int:
    """The tokens of the chosen answer up to the end of its first turn, which is where a generated one stops."""
    answer, mask = next(example.with_masks())
    return len(answer) if mask is None else len(bytes(mask).lstrip(b"\0").partition(b"\0")[0])


def _ample_tokens(spec: Spec, pairs: Sequence[Example]) -> int:
    """Twice the length that nine in ten of the chosen answers stay within."""
    if spec.online:
        return spec.online.max_new_tokens
    lengths = sorted(map(_first_turn, pairs))
    return max(_LEAST_TOKENS, 2 * lengths[len(lengths) * 9 // 10])


def take_sample(spec: Spec, data: Dataset[Any], context: int | None) -> Sample:
    """`context` is the model's positions, if its config gives them."""
    settings, source, positions = spec.evaluation_or_default, data.eval or data.train, context or math.inf
    pairs = [] if spec.online else [source[index] for index in _drawn(len(source), _CANDIDATES)]
    wanted = [example for example in pairs if example.is_desirable]
    ample = _ample_tokens(spec, wanted or pairs)
    most = settings.max_new_tokens or min(ample, MOST_TOKENS)
    longest = min(_LONG_PROMPT, positions - most)
    held_out = _prompts(data.eval_originals, settings.prompts, longest)
    count = min(settings.prompts, _ENOUGH_PROMPTS) if held_out else settings.prompts
    prompts = held_out + _prompts(data.train_originals, max(0, count - len(held_out)), longest)
    room = max(1, positions - max((len(original.prompt.ids) for original in prompts), default=0))
    chosen = [Example(pair.prompt, pair.completions[:1], masks=pair.masks[:1]) for pair in wanted[:PAIRS]]
    return Sample(prompts, len(held_out), chosen, int(min(most, room)), int(min(ample, room)), room)
