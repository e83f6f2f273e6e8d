"""Pairs packed into one row with no padding, each as `prompt | chosen | rejected`.

The prompt's last token is repeated before each answer, so that every position predicts exactly one token. An answer's
last token predicts nothing, and is left out. What all the row's prompts begin with comes once, before the first.
Sequences share tokens only if they have the same rotary embedding, which in some models follows their length.
"""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from dpojob_trainer.data.example import FILLER, Example
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.kernels import Kernel, lm_head
from dpojob_trainer.kernels.attention import cpu_short
from dpojob_trainer.kernels.attention.blocks import Blocks
from dpojob_trainer.kernels.attention.layout import PackedLayout
from dpojob_trainer.logprobs.base import Logprobs, router_arguments
from dpojob_trainer.logprobs.rope import RopeScaling, scaled_for


def layout_of(pairs: Sequence[Example], *, may_share: bool = True) -> PackedLayout:
    columns = zip(*(it.prompt[:-1] for it in pairs), strict=False) if may_share and len(pairs) > 1 else ()
    lead = len(list(itertools.takewhile(lambda it: len(set(it)) == 1, columns)))
    return PackedLayout(lead, tuple((len(it.prompt) - 1 - lead, len(it.chosen), len(it.rejected)) for it in pairs))


@dataclass(frozen=True)
class PackedPairs:
    scaling: RopeScaling = field(default_factory=RopeScaling)

    def _parts(self, pair: Example) -> list[Example]:
        """The pair itself or, if its answers cannot share the prompt, one for each with a stand-in for the other."""
        chosen, rejected = (self.scaling.scale(len(pair.prompt) + len(it)) for it in (pair.chosen, pair.rejected))
        if chosen == rejected:
            return [pair]
        return [
            Example(pair.prompt, (pair.chosen, FILLER.rejected)),
            Example(pair.prompt, (FILLER.chosen, pair.rejected)),
        ]

    def layout(self, pairs: Sequence[Example]) -> PackedLayout:
        parts = [part for pair in pairs for part in self._parts(pair)]
        return layout_of(parts, may_share=len({self.scaling.scale(it.length) for it in parts}) == 1)

    def cost(self, pairs: Sequence[Example]) -> int:
        """As if the prompts shared nothing, because attention may hold a copy of the lead for each answer."""
        return sum(part.tokens - 1 for pair in pairs for part in self._parts(pair))

    def get_logprobs(self, engine: Engine, pairs: Sequence[Example], *, routed: bool = False) -> Logprobs:
        layout, parts = self.layout(pairs), [self._parts(pair) for pair in pairs]
        ids, positions = list(pairs[0].prompt[: layout.lead]), list(range(layout.lead))
        labels: list[int] = []
        scored: list[int] = []
        sequence_lengths: list[int] = []
        for part in itertools.chain(*parts):
            *shared, last = part.prompt
            ids += shared[layout.lead :]
            positions += range(layout.lead, len(shared))
            for answer in (part.chosen, part.rejected):
                scored += range(len(ids), len(ids) + len(answer))
                ids += [last, *answer[:-1]]
                positions += range(len(shared), len(shared) + len(answer))
                labels += answer
            sequence_lengths += [part.length] * (len(ids) - len(sequence_lengths))
        row, targets = (torch.tensor(it, device=engine.device.where) for it in ([[ids], [positions]], [scored, labels]))

        def keep_the_answers(_module: Any, _inputs: Any, output: Any) -> None:
            """On CPUs the fused head would score the prompts' positions too."""
            output.last_hidden_state = output.last_hidden_state.index_select(1, targets[0])

        fast = engine.kernels.active
        head = lm_head.in_place_of_trls() if Kernel.LM_HEAD in fast else contextlib.nullcontext()
        rope = scaled_for(engine.model, [sequence_lengths])
        with engine.model.base_model.register_forward_hook(keep_the_answers), head, rope:
            output = engine(
                input_ids=row[0],
                position_ids=row[1],
                shift_labels=targets[1:],
                fused_lm_head=True,
                pair_layout=layout,
                pairwise_only=Kernel.ATTENTION not in fast,
                pair_blocks=Blocks(layout) if cpu_short.suits(engine.job) else None,
                **router_arguments(routed),
            )
        lengths = [len(answer) for part in itertools.chain(*parts) for answer in (part.chosen, part.rejected)]
        answers = output.log_probs[0].split(lengths)
        # A pair's chosen answer is the first of its parts' answers, and its rejected answer is the last.
        bounds = itertools.pairwise(itertools.accumulate((2 * len(it) for it in parts), initial=0))
        sums = torch.stack([answers[it].sum() for start, end in bounds for it in (start, end - 1)])
        return Logprobs(sums.view(-1, 2), output.aux_loss if routed else None)
