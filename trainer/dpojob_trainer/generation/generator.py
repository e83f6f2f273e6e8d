"""Generates the policy's completions, spread over the ranks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from sys import maxsize
from typing import Any

from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.microbatches import micro_batches
from dpojob_trainer.distributed.context import RankContext
from dpojob_trainer.generation.batch import NewBatch, Prompts
from dpojob_trainer.generation.choice import TRIAL_TEXT, Batching, choose
from dpojob_trainer.generation.continuous import ContinuousBatch
from dpojob_trainer.generation.fused_layers import FusedLayers
from dpojob_trainer.generation.padded import PaddedBatch, UncachedBatch
from dpojob_trainer.generation.sampling import Draw, Sampler
from dpojob_trainer.generation.text import Completion, Decoder
from dpojob_trainer.generation.weights import GenerationWeights
from dpojob_trainer.logprobs.rope import RopeScaling, can_share_a_pass


class Generator:
    """Generates at one temperature, where 0 is greedy. Use it inside `weights.frozen()`. Every method is collective.

    A rank's cache may hold `room` times microBatchTokens. If it generates `in_every_step`, it may keep a second copy of
    the frozen weights where that is faster, and a continuous batch takes its whole cache at once, as it rehearses.
    """

    def __init__(
        self,
        context: RankContext,
        tokenizer: Any,
        weights: GenerationWeights,
        temperature: float,
        room: int,
        never_generated: frozenset[int] = frozenset(),
        *,
        in_every_step: bool = False,
    ) -> None:
        self._coordinator, self._weights, self._decoder = context.coordinator, weights, Decoder(tokenizer)
        # The policy's generation config has every stop token, as the export's will.
        declared, online = weights.engine.model.generation_config.eos_token_id, context.job.spec.online
        self._stops = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
        where = weights.choose(online.gather_weights if online else None)
        with weights.frozen(), weights.policy():
            # A fused layer stacks some of its weights before the first pass, so they must be whole by then.
            fused = None if weights.in_step else FusedLayers(weights.engine.model)
            if fused and in_every_step:
                fused.block(weights.trainable, weights.room_for_copies())
            self._choice = choose(weights.engine, tokenizer.encode(TRIAL_TEXT), fused, is_sharded=weights.in_step)
        self.how = f"{where}; {self._choice.note}"
        """A line for the log."""
        batching, tokens = self._choice.batching, context.budget.micro_batch_tokens
        self.is_slow = batching is Batching.UNCACHED or weights.in_step
        continuous = partial(ContinuousBatch, cached_tokens=room * tokens, read_tokens=tokens, grows=not in_every_step)
        ways: dict[Batching, tuple[NewBatch, int]] = {
            # It takes a rank's whole share, and keeps to the budget itself.
            Batching.CONTINUOUS: (continuous, maxsize),
            Batching.PADDED: (PaddedBatch, room * tokens),
            Batching.UNCACHED: (UncachedBatch, tokens),
        }
        new_batch, self._budget = ways[batching]
        anyone = weights.anywhere if weights.in_step else bool
        self._sampler = Sampler(
            weights.engine, temperature, len(tokenizer), self._stops, anyone, never_generated, new_batch
        )

    def _draws(self, sampler: Sampler, prompts: Prompts, seeds: Sequence[int], most: int) -> list[Draw]:
        each = len(seeds) // len(prompts)

        def cost(batch: Sequence[Example]) -> int:
            return each * len(batch) * (max(len(example.prompt) for example in batch) + most)

        budget = self._budget * can_share_a_pass(self._weights.engine.model, max(map(len, prompts)) + most)
        plan = micro_batches([Example(ids, ()) for ids in prompts], self._coordinator.size, budget, cost)
        mine: dict[int, Draw] = {}
        with self._weights.policy(), self._weights.engine.generating(), self._choice.layers():
            for members in plan[self._coordinator.rank]:
                if members or self._weights.in_step:
                    places = [each * member + number for member in members for number in range(each)]
                    batch, its_seeds = [prompts[member] for member in members], [seeds[place] for place in places]
                    mine |= zip(places, sampler.sample(batch, its_seeds, most), strict=True)
        draws = {place: draw for share in self._coordinator.all_gather(mine) for place, draw in share.items()}
        return [draws[place] for place in range(len(seeds))]

    def rehearse(self, prompts: Prompts, each: int, most: int) -> None:
        """Takes as much memory as `generate` could, without generating to the limit."""
        is_continuous = self._choice.batching is Batching.CONTINUOUS
        sampler = replace(self._sampler, stops=(), rehearses=is_continuous)
        if not is_continuous:
            # These caches grow with their rows, so longer prompts stand in for the answers.
            switches, longest = RopeScaling.of(self._weights.engine.model).switches, max(map(len, prompts)) + most
            if self._choice.batching is Batching.PADDED and any(switch < longest for switch in switches):
                sampler = replace(sampler, new_batch=partial(PaddedBatch, rereads=True))
            prompts, most = [[ids[-1]] * (most - 2) + [*ids] for ids in prompts], min(2, most)
        self._draws(sampler, prompts, range(each * len(prompts)), most)

    def completion(self, ids: list[int], log_probability: float = 0) -> Completion:
        ended = ids[-1] in self._stops
        text = self._decoder.text(ids[: len(ids) - ended])
        return Completion(ids, text, ended, log_probability, self._decoder.separator)

    def generate(
        self, prompts: Prompts, seeds: Sequence[int], most: int, between_tokens: Callable[[], None] = lambda: None
    ) -> list[Completion]:
        """A completion for each seed, on every rank. Each prompt has equally many seeds, in a row.

        `between_tokens` is called only while the ranks generate in step, so it may be collective.
        """

        def anyone(flag: bool) -> bool:
            if self._weights.in_step:
                between_tokens()
            return self._sampler.anyone(flag)

        draws = self._draws(replace(self._sampler, anyone=anyone), prompts, seeds, most)
        if not all(math.isfinite(draw.log_probability) for draw in draws):
            message = "The model's probabilities are not finite while it writes. Lower training.learningRate."
            raise JobError(Reason.NON_FINITE_LOSS, message)
        return [self.completion(draw.ids, draw.log_probability) for draw in draws]
