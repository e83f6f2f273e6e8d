"""Runs examples through the model, spread over the ranks."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from dpojob_trainer.data.example import Example, completions_in_each
from dpojob_trainer.data.microbatches import micro_batches
from dpojob_trainer.data.trees import Tree, trees_of
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.logprobs.base import LogprobsComputer
from dpojob_trainer.logprobs.rope import can_share_a_pass

_FILLER = Example((0, 0), ((0,), (0,)))

LossOf = Callable[[torch.Tensor], torch.Tensor]
"""Gives a loss from log-probabilities."""


def _places(trees: Sequence[Tree]) -> tuple[list[int], list[int]]:
    """The places in the batch that these trees fill, and for each of them, which of the trees' completions does."""
    places, columns, first = list[int](), list[int](), 0
    for tree in trees:
        places += tree.places
        columns += (first + column for column in tree.columns)
        first += len(tree.example.completions)
    return places, columns


def _loss_in_place(
    loss_of: LossOf, others: torch.Tensor, places: list[int], columns: list[int], logps: torch.Tensor
) -> torch.Tensor:
    whole = others.flatten().clone()
    whole[places] = logps[columns]
    return loss_of(whole.view_as(others))


@dataclass(frozen=True)
class ModelRunner:
    """Runs a batch through the model, in micro-batches that are spread over the ranks.

    Every rank gets the log-probabilities of all the examples, on the host, as [examples, completions].
    """

    engine: Engine
    computer: LogprobsComputer
    budget: int
    """The most tokens that a rank takes in a micro-batch."""
    router_weight: float = 0

    @property
    def row_budget(self) -> int:
        """The most tokens in a micro-batch, over the ranks that share it."""
        return self.budget * self.computer.dims.sp_size

    def get_logprobs(
        self, examples: Sequence[Example], chunks: Iterable[list[int]], into: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The log-probabilities of the rows in `chunks`, computed without gradients or dropout."""
        logps = torch.zeros(len(examples), completions_in_each(examples[:1])) if into is None else into
        with self.engine.evaluating():
            for rows in chunks:
                batch = [examples[row] for row in rows]
                logps[rows] = self._run(self._trees(batch), self._zeros(batch)).cpu()
        return logps

    def learn(self, examples: Sequence[Example], loss_of: LossOf, others: torch.Tensor) -> torch.Tensor:
        """Runs the forward and backward passes of a step.

        Each micro-batch differentiates the whole step's loss, with the log-probabilities in `others` as constants in
        the places that it does not compute. Those must be the true ones only if the loss couples examples.
        """
        trees, others = self._trees(examples), others.clone(memory_format=torch.contiguous_format)
        if cut := [tree for tree in trees if tree.is_cut and others.shape[1] > 1]:
            # An answer's gradient depends on the other answer of its pair.
            places, _ = _places(cut)
            with self.engine.evaluating():
                others.view(-1)[places] = self._run(cut, self._zeros(examples)).view(-1)[places]
        return self._run(trees, self._zeros(examples), functools.partial(_loss_in_place, loss_of, others)).cpu()

    def _zeros(self, examples: Sequence[Example]) -> torch.Tensor:
        return torch.zeros(len(examples), completions_in_each(examples), device=self.engine.device.where)

    def _trees(self, examples: Sequence[Example]) -> list[Tree]:
        return trees_of(examples, self._budget(examples), self.computer.cost)

    def _budget(self, examples: Sequence[Example]) -> int:
        longest = max((example.length for example in examples), default=0)
        return self.row_budget if can_share_a_pass(self.engine.model, longest) else 0

    def _own_micro_batches(self, trees: Sequence[Tree]) -> Iterator[list[Tree]]:
        examples, dims = [tree.example for tree in trees], self.computer.dims
        plan = micro_batches(examples, dims.dp_size, self._budget(examples), self.computer.cost)
        return ([trees[member] for member in members] for members in plan[dims.dp_rank])

    def _run(
        self, trees: Sequence[Tree], logps: torch.Tensor, loss_in_place: Callable[..., torch.Tensor] | None = None
    ) -> torch.Tensor:
        """Fills the trees' places in `logps`, which starts as zeros."""
        with self.engine.resident_weights():
            for batch in self._own_micro_batches(trees):
                places, columns = _places(batch)
                loss_of = functools.partial(loss_in_place, places, columns) if loss_in_place else None
                found = self.run_one([tree.example for tree in batch], loss_of, len(places) / logps.numel())
                # The ranks that share a row all have its results.
                if self.computer.dims.sp_rank == 0:
                    logps.view(-1)[places] = found[columns]
        dist.all_reduce(logps)
        return logps

    def run_one(self, batch: Sequence[Example], loss_of: LossOf | None, share: float = 1) -> torch.Tensor:
        """Runs one micro-batch of this rank, which is that share of its step, and gives its log-probabilities in a row.

        An empty one runs a filler, to take part in ZeRO's collectives.
        """
        routed = bool(loss_of and self.router_weight)
        logps, balance = self.computer.get_logprobs(self.engine, batch or [_FILLER], routed=routed)
        if loss_of:
            # A rank with only a filler runs backward too: ZeRO communicates inside it.
            loss = loss_of(logps)
            self.engine.backward(loss if balance is None else loss + balance * (self.router_weight * share))
        return logps.detach()
