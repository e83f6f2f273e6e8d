"""Runs pairs through the model, spread over the ranks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from dpojob_trainer.data.example import FILLER, Example
from dpojob_trainer.data.microbatches import micro_batches
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.logprobs.base import LogprobsComputer
from dpojob_trainer.logprobs.rope import can_share_a_pass

Objective = Callable[[list[int], torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class ModelRunner:
    """Every rank gets the log-probabilities of all the pairs, on the host."""

    engine: Engine
    computer: LogprobsComputer
    budget: int
    router_weight: float = 0

    def get_logprobs(
        self, pairs: Sequence[Example], chunks: Iterable[list[int]], into: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Without gradients or dropout, for the rows in `chunks`."""
        logps = torch.zeros(len(pairs), 2) if into is None else into
        with self.engine.evaluating():
            for rows in chunks:
                logps[rows] = self.run([pairs[row] for row in rows])
        return logps

    def run(self, pairs: Sequence[Example], objective: Objective | None = None) -> torch.Tensor:
        """With an objective, which takes a micro-batch's indices and scores, also the backward passes."""
        logps = torch.zeros(len(pairs), 2, device=self.engine.device.where)
        budget = self.budget if can_share_a_pass(self.engine.model, max((it.length for it in pairs), default=0)) else 0
        with self.engine.resident_weights():
            for members in micro_batches(pairs, dist.get_world_size(), budget, self.computer.cost)[dist.get_rank()]:
                logps[members] = self.run_one(pairs, members, objective)
        dist.all_reduce(logps)
        return logps.cpu()

    def run_one(self, pairs: Sequence[Example], members: list[int], objective: Objective | None) -> torch.Tensor:
        routed = bool(objective and self.router_weight)
        policy, balance = self.computer.get_logprobs(
            self.engine, [pairs[it] for it in members] or [FILLER], routed=routed
        )
        policy = policy[: len(members)]
        if objective:
            # A rank with only a filler runs backward too, for no pair: ZeRO communicates inside it.
            loss = objective(members, policy)
            if balance is not None:
                loss = loss + balance * (self.router_weight * len(members) / len(pairs))
            self.engine.backward(loss)
        return policy.detach()
