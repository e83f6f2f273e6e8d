"""One padded row for each completion, through the model's own forward pass. It works for any model."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from dpojob_trainer.data.example import Example, completions_in_each
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.logprobs.base import Logprobs, router_arguments
from dpojob_trainer.logprobs.rope import scaled_for


class PlainRows:
    """Computes log-probabilities from right-padded rows, and from the logits of every position."""

    def cost(self, examples: Sequence[Example]) -> int:
        return len(examples) * len(examples[0].completions) * max(example.length for example in examples)

    def get_logprobs(self, engine: Engine, examples: Sequence[Example], *, routed: bool = False) -> Logprobs:
        where, count = engine.device.where, completions_in_each(examples)
        rows = [(example.prompt, completion) for example in examples for completion in example.completions]
        width = max(example.length for example in examples)
        padded = [[*prompt, *completion] + [0] * (width - len(prompt) - len(completion)) for prompt, completion in rows]
        ids = torch.tensor(padded, device=where)
        spans = [(len(prompt), len(prompt) + len(completion)) for prompt, completion in rows]
        starts, ends = torch.tensor([[[start], [end]] for start, end in spans]).unbind(1)
        columns = torch.arange(width)
        real, scored = columns < ends, (columns >= starts) & (columns < ends)
        for row, mask in enumerate(mask for example in examples for _, mask in example.with_masks()):
            if mask is not None:
                scored[row, slice(*spans[row])] = torch.tensor(list(mask), dtype=torch.bool)
        real, scored = real.to(where), scored.to(where)
        with scaled_for(engine.model, [[end] for _, end in spans]):
            output = engine(input_ids=ids, attention_mask=real.long(), use_cache=False, **router_arguments(routed))
        # torch's own code: this is what a job falls back to, and TRL's function would need Triton.
        losses = F.cross_entropy(output.logits[:, :-1].float().flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
        sums = -losses.view(len(rows), -1).masked_fill(~scored[:, 1:], 0).sum(1)
        return Logprobs(sums.view(-1, count), output.aux_loss if routed else None)
