"""One padded row for each completion, through the model's own forward pass. It works for any model."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from dpojob_trainer.data.example import Example
from dpojob_trainer.distributed.parallel_dims import ParallelDims
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.logprobs.base import Logprobs, router_arguments
from dpojob_trainer.logprobs.rope import scaled_for


def _needs_a_row(example: Example) -> list[bool]:
    """For each completion, whether it differs from the one before it by more than its mask."""
    return [shared < len(completion) for completion, shared in example.with_shared()]


class PlainRows:
    """Computes log-probabilities from right-padded rows, and from the logits of every position."""

    dims = ParallelDims()

    def cost(self, examples: Sequence[Example]) -> int:
        return sum(sum(_needs_a_row(example)) for example in examples) * max(example.length for example in examples)

    def get_logprobs(self, engine: Engine, examples: Sequence[Example], *, routed: bool = False) -> Logprobs:
        where, width = engine.device.where, max(example.length for example in examples)
        answers = [(example.prompt, *masked) for example in examples for masked in example.with_masks()]
        is_new = [is_own for example in examples for is_own in _needs_a_row(example)]
        rows = [[*prompt, *completion] for prompt, completion, _ in itertools.compress(answers, is_new)]
        ids = torch.tensor([row + [0] * (width - len(row)) for row in rows], device=where)
        real = torch.arange(width) < torch.tensor([[len(row)] for row in rows])
        scored = torch.zeros(len(answers), width, dtype=torch.bool)
        for own, (prompt, completion, mask) in zip(scored, answers, strict=True):
            own[len(prompt) :][: len(completion)] = True if mask is None else torch.tensor(list(mask), dtype=torch.bool)
        real, scored = real.to(where), scored.to(where)
        with scaled_for(engine.model, [[len(row)] for row in rows]):
            output = engine(input_ids=ids, attention_mask=real.long(), use_cache=False, **router_arguments(routed))
        # torch's own code: this is what a job falls back to, and TRL's function would need Triton.
        losses = F.cross_entropy(output.logits[:, :-1].float().flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
        by_row = losses.view(len(rows), -1).unbind()
        by_answer = torch.stack([by_row[count - 1] for count in itertools.accumulate(is_new)])
        return Logprobs(-by_answer.masked_fill(~scored[:, 1:], 0).sum(1), output.aux_loss if routed else None)
