"""LD-DPO, from Liu et al. (2024): the tokens by which one answer outlasts the other count less, in any DPO loss."""

import itertools

import torch

from dpojob_trainer.data.example import Example
from dpojob_trainer.objectives.base import LossInputs


def with_tail(pair: Example) -> Example:
    """The pair with a third completion, which scores the longer answer past the length of the shorter one."""
    lengths = pair.scored_lengths
    answer, given = list(pair.with_masks())[lengths.index(max(lengths))]
    mask, shorter = given or [True] * len(answer), min(lengths)
    counts = itertools.accumulate(mask)
    return pair.with_completion(answer, [own and count > shorter for own, count in zip(mask, counts, strict=True)])


def discounted(logps: torch.Tensor, inputs: LossInputs, alpha: float) -> torch.Tensor:
    """The two answers' log-probabilities, with the tail weighted by alpha."""
    lengths = inputs.counts[:, :2]
    return logps[:, :2] - (1 - alpha) * logps[:, 2:] * (lengths > lengths.flip(1))
