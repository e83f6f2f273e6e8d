"""Pairs packed into one row with no padding, each as `prompt | chosen | rejected`.

The prompt's last token is repeated before each answer, so that every position predicts exactly one token. An answer's
last token predicts nothing, and is left out. What all the row's prompts begin with comes once, before the first.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from dpojob_trainer.data.pair import Pair
from dpojob_trainer.engine import Engine
from dpojob_trainer.kernels import Kernel, lm_head
from dpojob_trainer.scoring.attention import kept
from dpojob_trainer.scoring.attention.blocks import Blocks
from dpojob_trainer.scoring.attention.layout import Layout
from dpojob_trainer.scoring.scorer import Scored, router_arguments


def layout_of(pairs: Sequence[Pair]) -> Layout:
    columns = zip(*(it.prompt[:-1] for it in pairs), strict=False)
    lead = len(list(itertools.takewhile(lambda it: len(set(it)) == 1, columns))) if len(pairs) > 1 else 0
    return Layout(lead, tuple((len(it.prompt) - 1 - lead, len(it.chosen), len(it.rejected)) for it in pairs))


class PackedPairs:
    def cost(self, pairs: Sequence[Pair]) -> int:
        """As if the prompts shared nothing, because attention may hold a copy of the lead for each answer."""
        return sum(pair.tokens - 1 for pair in pairs)

    def score(self, engine: Engine, pairs: Sequence[Pair], *, routed: bool = False) -> Scored:
        layout = layout_of(pairs)
        ids, positions = list(pairs[0].prompt[: layout.lead]), list(range(layout.lead))
        labels: list[int] = []
        scored: list[int] = []
        for pair in pairs:
            *shared, last = pair.prompt
            ids += shared[layout.lead :]
            positions += range(layout.lead, len(shared))
            for answer in (pair.chosen, pair.rejected):
                scored += range(len(ids), len(ids) + len(answer))
                ids += [last, *answer[:-1]]
                positions += range(len(shared), len(shared) + len(answer))
                labels += answer
        row, targets = (torch.tensor(it, device=engine.device.where) for it in ([[ids], [positions]], [scored, labels]))

        def keep_the_answers(_module: Any, _inputs: Any, output: Any) -> None:
            """On CPUs the fused head would score the prompts' positions too."""
            output.last_hidden_state = output.last_hidden_state.index_select(1, targets[0])

        fast = engine.kernels.active
        head = lm_head.in_place_of_trls() if Kernel.LM_HEAD in fast else contextlib.nullcontext()
        with engine.model.base_model.register_forward_hook(keep_the_answers), head:
            output = engine(
                input_ids=row[0],
                position_ids=row[1],
                shift_labels=targets[1:],
                fused_lm_head=True,
                pair_layout=layout,
                pairwise_only=Kernel.ATTENTION not in fast,
                pair_blocks=Blocks(layout) if kept.suits(engine.job) else None,
                **router_arguments(routed),
            )
        lengths = [len(answer) for pair in pairs for answer in (pair.chosen, pair.rejected)]
        sums = torch.stack([it.sum() for it in output.log_probs[0].split(lengths)])
        return Scored(sums.view(-1, 2), output.aux_loss if routed else None)
