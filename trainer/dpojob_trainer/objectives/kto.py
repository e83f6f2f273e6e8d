"""KTO, from Ethayarajh et al. (2024), for answers that are labelled good or bad. It needs a reference."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dpojob_api.status.status import Metrics
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.records import OnDemand
from dpojob_trainer.objectives.base import LossInputs, Objective, finite
from dpojob_trainer.runtime import heartbeat


class _WithMismatches(OnDemand[Example]):
    """Each example with a second completion: the answer of the row before it.

    Where several rows in a run have one prompt, that would be no mismatch. Each then looks back by the run's length.
    """

    def __init__(self, split: Sequence[Example], room: int) -> None:
        self._split, self._room, self._distances = split, room, array("i")
        for _, run in itertools.groupby(example.prompt for example in split):
            heartbeat.tick("the data")
            length = sum(1 for _ in run)
            self._distances.extend([length] * length)

    def __len__(self) -> int:
        return len(self._split)

    def _item(self, number: int) -> Example:
        example = self._split[number]
        ((answer, mask),) = self._split[number - self._distances[number]].with_masks()
        room = max(len(example.chosen), self._room - len(example.prompt))
        return example.with_completion(answer[:room], mask and mask[:room])


def _mean(values: torch.Tensor) -> float | None:
    return finite(values.mean())


@dataclass(frozen=True)
class Kto(Objective):
    """Raises a good answer's reward above a baseline, and lowers a bad one's below it."""

    room: int
    """The most tokens in a prompt and a mismatched answer."""

    @property
    def columns(self) -> str:
        return f"mismatches within {self.room}"

    @property
    def known_ahead(self) -> Sequence[int]:
        return (1,)

    @property
    def comparable(self) -> set[str]:
        return {"loss", "rewardAccuracy", "rewardMargin"}

    def to_score(self, split: Sequence[Example]) -> Sequence[Example]:
        return _WithMismatches(split, self.room)

    def to_train(self, example: Example) -> Example:
        return example.only([0])

    def in_backward_passes(self, split: Sequence[Example]) -> Sequence[Example]:
        return split

    def _kl(self, inputs: LossInputs) -> torch.Tensor:
        """The baseline. It is a mean over the whole step, so that no rank or micro-batch has its own."""
        return inputs.mean((inputs.policy - inputs.reference)[:, 1]).clamp(min=0).detach()

    def rewards(self, inputs: LossInputs) -> torch.Tensor:
        return self.settings.beta * (inputs.policy - inputs.reference)[:, :1]

    def loss(self, inputs: LossInputs) -> torch.Tensor:
        gains = self.rewards(inputs)[:, 0] - self.settings.beta * self._kl(inputs)
        if_good = (self.settings.desirable_weight or 1) * (-gains).sigmoid()
        if_bad = (self.settings.undesirable_weight or 1) * gains.sigmoid()
        return inputs.mean(torch.where(inputs.is_desirable, if_good, if_bad))

    def metrics(self, inputs: LossInputs) -> Metrics:
        rewards, logps, is_good = self.rewards(inputs)[:, 0], inputs.policy[:, 0], inputs.is_desirable
        good, bad = rewards[is_good], rewards[~is_good]
        beaten = int(torch.searchsorted(bad.sort().values, good).sum())
        return Metrics(
            loss=finite(self.loss(inputs)),
            reward_accuracy=beaten / (len(good) * len(bad)) if len(good) and len(bad) else None,
            reward_margin=finite(good.mean() - bad.mean()),
            reward_chosen=_mean(good),
            reward_rejected=_mean(bad),
            logp_chosen=_mean(logps[is_good]),
            logp_rejected=_mean(logps[~is_good]),
            kl=finite(self._kl(inputs)),
        )
