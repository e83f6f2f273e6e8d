"""Pairs packed into one row with no padding, each as `prompt | chosen | rejected`.

The prompt's last token is repeated before each answer, so that every position predicts exactly one token. An answer's
last token predicts nothing, and is left out.
"""

from collections.abc import Sequence

import torch

from dpojob_trainer.data.pair import Pair
from dpojob_trainer.engine import Engine
from dpojob_trainer.scoring.scorer import Scored, router_arguments

_UNSCORED = -100


class PackedPairs:
    def cost(self, pairs: Sequence[Pair]) -> int:
        return sum(pair.tokens - 1 for pair in pairs)

    def score(self, engine: Engine, pairs: Sequence[Pair], *, routed: bool = False) -> Scored:
        ids: list[int] = []
        positions: list[int] = []
        labels: list[int] = []
        segments: list[int] = []
        for pair in pairs:
            *shared, last = pair.prompt
            ids += shared
            positions += range(len(shared))
            labels += [_UNSCORED] * len(shared)
            segments.append(len(shared))
            for answer in (pair.chosen, pair.rejected):
                ids += [last, *answer[:-1]]
                positions += range(len(shared), len(shared) + len(answer))
                labels += answer
                segments.append(len(answer))
        row = torch.tensor([[ids], [positions], [labels]], device=engine.device.where)
        output = engine(
            input_ids=row[0],
            position_ids=row[1],
            shift_labels=row[2],
            fused_lm_head=True,
            pair_segments=segments,
            **router_arguments(routed),
        )
        sums = torch.stack([it.sum() for it in output.log_probs[0].split(segments)])
        return Scored(sums.view(-1, 3)[:, 1:], output.aux_loss if routed else None)
