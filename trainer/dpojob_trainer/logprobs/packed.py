"""Examples packed into one row with no padding, each as `prompt | completion | completion ...`.

The prompt's last token is repeated before each completion, so that every position predicts exactly one token. A
completion's last token predicts nothing, and is left out. What all the row's prompts begin with comes once, before the
first, and so does what a tree's completions share. Sequences share tokens only if they have the same rotary embedding,
which in some models follows their length.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from dpojob_trainer.data.example import Example
from dpojob_trainer.distributed.parallel_dims import ParallelDims
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.kernels import Kernel, lm_head
from dpojob_trainer.kernels.attention import cpu_short
from dpojob_trainer.kernels.attention.blocks import Blocks
from dpojob_trainer.kernels.attention.layout import PackedLayout
from dpojob_trainer.logprobs.base import Logprobs, router_arguments
from dpojob_trainer.logprobs.rope import RopeScaling, scaled_for
from dpojob_trainer.logprobs.row_share import RowShare


def _lead(examples: Sequence[Example]) -> int:
    """How many tokens all the prompts begin with, not counting a prompt's last."""
    columns = zip(*(example.prompt[:-1] for example in examples), strict=False) if len(examples) > 1 else ()
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))


class _Row:
    """A packed row's inputs, and what the output head is asked for."""

    def __init__(self, examples: Sequence[Example], lead: int) -> None:
        self.ids, self.positions = list[int](), list[int]()
        self.sequence_lengths: list[int] = []
        """For each position, the length that decides its rotary embedding."""
        following, sequences, self._wanted = list[int](), [], list[list[int]]()
        for number, example in enumerate(examples):
            fork, places = len(example.prompt) - 1, list[int]()
            for column, (completion, shared) in enumerate(example.with_shared()):
                whole = [*example.prompt, *completion]
                start = fork + shared if column else lead if number else 0
                sequences.append((start, len(whole) - 1 - start))
                self.ids += whole[start:-1]
                following += whole[start + 1 :]
                self.positions += range(start, len(whole) - 1)
                places[shared:] = range(len(self.ids) - (len(completion) - shared), len(self.ids))
                mask = example.masks[column] if example.masks else None
                self._wanted.append(list(places if mask is None else itertools.compress(places, mask)))
            self.sequence_lengths += [example.length] * (len(self.ids) - len(self.sequence_lengths))
        self.layout = PackedLayout.of(sequences)
        self.scored = sorted(set().union(*self._wanted))
        """The positions that predict a scored token."""
        self.labels = [following[place] for place in self.scored]

    def _runs(self) -> Iterator[list[tuple[int, int]]]:
        """For each completion, the stretches of `scored` that are its own."""
        rank = {place: number for number, place in enumerate(self.scored)}
        for places in self._wanted:
            own = [rank[place] for place in places]
            breaks = [at for at in range(1, len(own)) if own[at] != own[at - 1] + 1]
            yield [(own[start], own[end - 1] + 1) for start, end in itertools.pairwise((0, *breaks, len(own))) if own]

    def sums(self, logps: torch.Tensor) -> list[torch.Tensor]:
        """Each completion's sum of `logps`. It takes no index, whose gradient would be summed in no fixed order."""
        runs = list(self._runs())
        edges = sorted({0, len(logps), *(edge for own in runs for run in own for edge in run)})
        number_of = {edge: number for number, edge in enumerate(edges)}
        pieces = [piece.sum() for piece in logps.split([end - start for start, end in itertools.pairwise(edges)])]
        parts = ([piece for start, end in own for piece in pieces[number_of[start] : number_of[end]]] for own in runs)
        return [own[0] if len(own) == 1 else torch.stack(own).sum() if own else logps[:0].sum() for own in parts]


@dataclass(frozen=True)
class PackedPairs:
    """Computes log-probabilities from one packed row. Only the scored tokens go through the output head."""

    scaling: RopeScaling = field(default_factory=RopeScaling)
    dims: ParallelDims = field(default_factory=ParallelDims)

    def _parts(self, example: Example) -> list[Sequence[int]]:
        """The example's columns, in one group for each rotary embedding. The last completion is in the last group."""
        scale, columns = self.scaling.scale, range(len(example.completions))
        if scale(len(example.prompt) + min(map(len, example.completions))) == scale(example.length):
            return [columns]
        scales = [scale(len(example.prompt) + len(completion)) for completion in example.completions]
        order = list(dict.fromkeys(reversed(scales)))[::-1]
        return [[column for column in columns if scales[column] == own] for own in order]

    def _row(self, examples: Sequence[Example]) -> _Row:
        parts = [example.only(columns) for example in examples for columns in self._parts(example)]
        return _Row(parts, _lead(parts) if len({self.scaling.scale(part.length) for part in parts}) == 1 else 0)

    def layout(self, examples: Sequence[Example]) -> PackedLayout:
        return self._row(examples).layout

    def cost(self, examples: Sequence[Example]) -> int:
        """The row's tokens if the prompts shared no lead, because attention may hold a copy for each completion."""
        return sum(example.only(columns).tokens - 1 for example in examples for columns in self._parts(example))

    def get_logprobs(self, engine: Engine, examples: Sequence[Example], *, routed: bool = False) -> Logprobs:
        row = self._row(examples)
        share = RowShare(row.scored, row.labels, self.dims)
        inputs = torch.tensor([[share.pick(row.ids)], [share.pick(row.positions)]], device=engine.device.where)
        targets = torch.tensor([share.scored, share.labels], device=engine.device.where)

        def keep_scored_positions(_module: Any, _inputs: Any, output: Any) -> None:
            """On CPUs the fused head would otherwise compute logits for every position."""
            output.last_hidden_state = output.last_hidden_state.index_select(1, targets[0])

        fast = engine.kernels.active
        head = lm_head.in_place_of_trls() if Kernel.LM_HEAD in fast else contextlib.nullcontext()
        rope = scaled_for(engine.model, [share.pick(row.sequence_lengths)])
        with engine.model.base_model.register_forward_hook(keep_scored_positions), head, rope:
            output = engine(
                input_ids=inputs[0],
                position_ids=inputs[1],
                shift_labels=targets[1:],
                fused_lm_head=True,
                pair_layout=row.layout,
                pair_dims=self.dims,
                pairwise_only=Kernel.ATTENTION not in fast,
                pair_blocks=Blocks(row.layout) if cpu_short.suits(engine.job, engine.longest) else None,
                **router_arguments(routed),
            )
        order = [
            (at, column) for at, example in enumerate(examples) for part in self._parts(example) for column in part
        ]
        sums = dict(zip(order, row.sums(share.joined(output.log_probs[0])), strict=True))
        balance = output.aux_loss / self.dims.sp_size if routed else None
        return Logprobs(torch.stack([sums[place] for place in sorted(order)]), balance)
