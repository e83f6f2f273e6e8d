"""Runs examples through the model, spread over the ranks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from dpojob_trainer.data.example import Example, completions_in_each
from dpojob_trainer.data.microbatches import micro_batches
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.logprobs.base import LogprobsComputer
from dpojob_trainer.logprobs.rope import can_share_a_pass

Objective = Callable[[list[int], torch.Tensor], torch.Tensor]
"""Gives the loss, from a micro-batch's indices and its log-probabilities."""


@dataclass(frozen=True)
class ModelRunner:
    """Runs a batch through the model, in micro-batches that are spread over the ranks.

    Every rank gets the log-probabilities of all the examples, on the host, as [examples, completions].
    """

    engine: Engine
    computer: LogprobsComputer
    budget: int
    router_weight: float = 0

    def get_logprobs(
        self, examples: Sequence[Example], chunks: Iterable[list[int]], into: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The log-probabilities of the rows in `chunks`, computed without gradients or dropout."""
        logps = torch.zeros(len(examples), completions_in_each(examples[:1])) if into is None else into
        with self.engine.evaluating():
            for rows in chunks:
                logps[rows] = self.run([examples[row] for row in rows])
        return logps

    def run(self, examples: Sequence[Example], objective: Objective | None = None) -> torch.Tensor:
        """Runs the forward passes, and with an objective also the backward passes."""
        logps = torch.zeros(len(examples), completions_in_each(examples), device=self.engine.device.where)
        longest = max((example.length for example in examples), default=0)
        budget = self.budget if can_share_a_pass(self.engine.model, longest) else 0
        with self.engine.resident_weights():
            for members in micro_batches(examples, dist.get_world_size(), budget, self.computer.cost)[dist.get_rank()]:
                logps[members] = self.run_one(examples, members, objective)
        dist.all_reduce(logps)
        return logps.cpu()

    def run_one(self, examples: Sequence[Example], members: list[int], objective: Objective | None) -> torch.Tensor:
        """Runs one micro-batch of this rank. An empty one runs a filler, to take part in ZeRO's collectives."""
        routed = bool(objective and self.router_weight)
        batch = [examples[member] for member in members] or [Example((0, 0), ((0,),) * completions_in_each(examples))]
        policy, balance = self.computer.get_logprobs(self.engine, batch, routed=routed)
        policy = policy[: len(members)]
        if objective:
            # A rank with only a filler runs backward too: ZeRO communicates inside it.
            loss = objective(members, policy)
            if balance is not None:
                loss = loss + balance * (self.router_weight * len(members) / len(examples))
            self.engine.backward(loss)
        return policy.detach()
