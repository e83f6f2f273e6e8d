"""One padded row for each answer, through the model's own forward pass. It works for any model."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from dpojob_trainer.data.example import Example
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.logprobs.base import Logprobs, router_arguments
from dpojob_trainer.logprobs.rope import scaled_for


class PlainRows:
    def cost(self, pairs: Sequence[Example]) -> int:
        return 2 * len(pairs) * max(pair.length for pair in pairs)

    def get_logprobs(self, engine: Engine, pairs: Sequence[Example], *, routed: bool = False) -> Logprobs:
        where = engine.device.where
        rows = [(pair.prompt, answer) for pair in pairs for answer in (pair.chosen, pair.rejected)]
        width = max(pair.length for pair in pairs)
        padded = [[*prompt, *answer] + [0] * (width - len(prompt) - len(answer)) for prompt, answer in rows]
        ids = torch.tensor(padded, device=where)
        starts, ends = torch.tensor([[[len(prompt)], [len(prompt) + len(answer)]] for prompt, answer in rows]).unbind(1)
        columns = torch.arange(width)
        real, scored = (columns < ends).to(where), ((columns >= starts) & (columns < ends)).to(where)
        with scaled_for(engine.model, [[len(prompt) + len(answer)] for prompt, answer in rows]):
            output = engine(input_ids=ids, attention_mask=real.long(), use_cache=False, **router_arguments(routed))
        # torch's own code: this is what a job falls back to, and TRL's function would need Triton.
        losses = F.cross_entropy(output.logits[:, :-1].float().flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
        sums = -losses.view(len(rows), -1).masked_fill(~scored[:, 1:], 0).sum(1)
        return Logprobs(sums.view(-1, 2), output.aux_loss if routed else None)
