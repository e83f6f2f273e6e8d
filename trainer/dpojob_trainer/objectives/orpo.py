"""ORPO, from Hong et al. (2024). It needs no reference."""

from dataclasses import replace

import torch
from torch.nn.functional import softplus

from dpojob_trainer.data.example import Example
from dpojob_trainer.objectives.base import gap
from dpojob_trainer.objectives.pairs import Pairs
from dpojob_trainer.objectives.sft import negative_log_likelihood

# An answer of probability 1 would have infinite odds.
_NEARLY_CERTAIN = -1e-7


def with_prompt_scored(pair: Example) -> Example:
    """The pair with a third completion, which scores all of the prompt and the chosen answer that the first does not.

    Only a completion is scored, so all of the prompt but its first token moves into each one.
    """
    rest, masks = pair.prompt[1:], [mask or b"\1" * len(answer) for answer, mask in pair.with_masks()]
    chosen, rejected = ((*rest, *answer) for answer in pair.completions)
    others = b"\1" * len(rest) + bytes(not is_scored for is_scored in masks[0])
    own = (bytes(len(rest)) + bytes(mask) for mask in masks)
    return replace(pair, prompt=pair.prompt[:1], completions=(chosen, rejected, chosen), masks=(*own, others))


def loss(pairs: Pairs) -> torch.Tensor:
    """The supervised loss on the prompt and the chosen answer, and beta times the logistic loss on the log odds."""
    per_token = pairs.per_token.clamp(max=_NEARLY_CERTAIN)
    log_odds = per_token - (-per_token.expm1()).log()
    return negative_log_likelihood(pairs.whole, slice(0, 3, 2)) + pairs.beta * softplus(-gap(log_odds))
