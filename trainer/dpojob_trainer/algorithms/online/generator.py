"""Samples the two completions of each prompt."""

from collections.abc import Sequence
from typing import Any

from dpojob_api.spec.online import Online
from dpojob_trainer.algorithms.online.rollout import Rollout
from dpojob_trainer.data.example import Prompt
from dpojob_trainer.data.order import stable_hash
from dpojob_trainer.distributed.context import RankContext
from dpojob_trainer.generation.generator import Generator
from dpojob_trainer.generation.text import Completion
from dpojob_trainer.generation.weights import GenerationWeights

# Generation may hold this many times microBatchTokens: a cached token takes far less memory than a trained one.
CACHED_FOR_EACH_TRAINED = 8


class RolloutGenerator:
    """Generates two completions for each prompt."""

    def __init__(self, context: RankContext, online: Online, tokenizer: Any, never_generated: frozenset[int]) -> None:
        self._context, self._tokenizer, self._never_generated = context, tokenizer, never_generated
        self._temperature, self.max_new_tokens = online.temperature, online.max_new_tokens

    def start(self, weights: GenerationWeights) -> str:
        """Gets ready to generate with these weights, and returns a line for the log."""
        self._generator = Generator(
            self._context,
            self._tokenizer,
            weights,
            self._temperature,
            CACHED_FOR_EACH_TRAINED,
            self._never_generated,
            in_every_step=True,
        )
        return self._generator.how

    def rehearse(self, longest: Sequence[Prompt]) -> None:
        """Fills the cache as far as any step can."""
        self._generator.rehearse([prompt.ids for prompt in longest], 2, self.max_new_tokens)

    def completion(self, ids: list[int]) -> Completion:
        return self._generator.completion(ids)

    def generate(self, prompts: Sequence[Prompt], rows: Sequence[int], step: int | None) -> list[Rollout]:
        """A rollout for each prompt, on every rank.

        The random draws follow from the row and the step, which is None for a held-out row.
        """
        seed = self._context.job.spec.training.seed
        seeds = [int.from_bytes(stable_hash(seed, "answer", step, row, side)[:7]) for row in rows for side in (0, 1)]
        completions = self._generator.generate([prompt.ids for prompt in prompts], seeds, self.max_new_tokens)
        return [
            Rollout(prompt, (completions[2 * index], completions[2 * index + 1]))
            for index, prompt in enumerate(prompts)
        ]
