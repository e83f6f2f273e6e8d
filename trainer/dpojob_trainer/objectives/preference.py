"""The objective for pairs: a weighted sum of losses."""

from collections.abc import Callable, Sequence

import torch

from dpojob_api.spec.loss import BY_QUANTILE, pairs_need_reference
from dpojob_api.status.status import Metrics
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.records import Mapped
from dpojob_trainer.objectives import dpo, dpop, length_control, orpo, sft, simpo
from dpojob_trainer.objectives.base import LossInputs, Objective, finite, gap
from dpojob_trainer.objectives.pairs import Pairs

_TERMS: dict[str, Callable[[Pairs], torch.Tensor]] = {
    **dict(dpo.LOSSES.items()),
    "dpop": dpop.loss,
    "simpo": simpo.loss,
    "orpo": orpo.loss,
    "sft": lambda pairs: sft.negative_log_likelihood(pairs.whole),
}


class Preference(Objective):
    """Makes each pair's chosen answer more likely than its rejected one."""

    @property
    def needs_reference(self) -> bool:
        return pairs_need_reference(self.settings.types)

    @property
    def _third(self) -> Callable[[Example], Example] | None:
        """What adds a third completion to a pair. The spec's rules allow only one of them."""
        if self.settings.ld_alpha is not None:
            return length_control.with_tail
        return orpo.with_prompt_scored if self.settings.uses(["orpo"]) else None

    @property
    def columns(self) -> str:
        return "tails" if self.settings.ld_alpha is not None else "prompts" if self._third else ""

    @property
    def known_ahead(self) -> Sequence[int]:
        return range(2 + bool(self._third)) if self.settings.uses(BY_QUANTILE) else ()

    @property
    def comparable(self) -> set[str]:
        return {"loss", "rewardAccuracy", "rewardMargin", "likelihoodAccuracy"}

    def to_score(self, split: Sequence[Example]) -> Sequence[Example]:
        return Mapped(split, self._third) if self._third else split

    def _pairs(self, inputs: LossInputs) -> Pairs:
        alpha = self.settings.ld_alpha
        policy, reference = (
            logps[:, :2] if alpha is None else length_control.discounted(logps, inputs, alpha)
            for logps in (inputs.policy, inputs.reference)
        )
        return Pairs(policy, reference, self.settings, inputs)

    def loss(self, inputs: LossInputs) -> torch.Tensor:
        pairs, settings = self._pairs(inputs), self.settings
        terms = [(term.type, term.weight) for term in settings.terms] if settings.terms else [(settings.type, 1.0)]
        first, *rest = (
            weight * _TERMS[name](pairs) for name, weight in (*terms, ("sft", settings.sft_weight)) if weight
        )
        return inputs.mean(sum(rest, first))

    def rewards(self, inputs: LossInputs) -> torch.Tensor:
        pairs = self._pairs(inputs)
        return pairs.rewards if self.needs_reference else pairs.beta * pairs.per_token

    def metrics(self, inputs: LossInputs) -> Metrics:
        pairs, rewards = self._pairs(inputs), self.rewards(inputs)
        return Metrics(
            loss=finite(self.loss(inputs)),
            reward_accuracy=int((gap(rewards) > 0).sum()) / len(rewards),
            reward_margin=finite(gap(rewards).mean()),
            reward_chosen=finite(rewards[:, 0].mean()),
            reward_rejected=finite(rewards[:, 1].mean()),
            logp_chosen=finite(pairs.policy[:, 0].mean()),
            logp_rejected=finite(pairs.policy[:, 1].mean()),
            likelihood_accuracy=int((gap(pairs.per_token) > 0).sum()) / len(rewards),
        )
