"""The DPO loss and its metrics. Log-probabilities are [pairs, 2]: the chosen answer, then the rejected one."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from dpojob_api.spec import Loss
from dpojob_api.status import Metrics
from dpojob_trainer.data.pair import Pair


def _margins(policy: torch.Tensor, reference: torch.Tensor, beta: float) -> torch.Tensor:
    ratios = policy - reference
    return beta * (ratios[:, 0] - ratios[:, 1])


def pair_losses(policy: torch.Tensor, reference: torch.Tensor, loss: Loss) -> torch.Tensor:
    """The sigmoid loss of Rafailov et al., "Direct Preference Optimization" (2023), equation 7."""
    return -F.logsigmoid(_margins(policy, reference, loss.beta))


def finite(value: float | torch.Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None


def measure(pairs: Sequence[Pair], policy: torch.Tensor, reference: torch.Tensor, loss: Loss) -> Metrics:
    margins = _margins(policy, reference, loss.beta)
    per_token = policy / policy.new_tensor([(len(it.chosen), len(it.rejected)) for it in pairs])
    return Metrics(
        loss=finite(pair_losses(policy, reference, loss).mean()),
        reward_accuracy=int((margins > 0).sum()) / len(pairs),
        reward_margin=finite(margins.mean()),
        likelihood_accuracy=int((per_token[:, 0] > per_token[:, 1]).sum()) / len(pairs),
    )
