"""Samples answers to prompts, a token for each live answer in each pass.

transformers' `generate` would read a prompt once for each of its answers, go on computing rows that have ended,
and draw from one random stream for the whole batch.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch

from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.generation.batch import NewBatch, Prompts
from dpojob_trainer.generation.padded import PaddedBatch


@dataclass
class Draw:
    """The tokens of one sampled completion."""

    ids: list[int] = field(default_factory=list)
    """With the token that ended it, if one did."""
    log_probability: float = 0
    """Of all its tokens, at temperature 1."""


def _closing_gaps(rows: list[int]) -> list[int]:
    """These ascending rows in the order that moves the fewest: the last take the places of those that are missing."""
    kept, last = set(rows), reversed(rows)
    return [place if place in kept else next(last) for place in range(len(rows))]


@dataclass(frozen=True)
class Sampler:
    """The generation loop of one rank."""

    engine: Engine
    temperature: float
    """At 0 the likeliest token is taken."""
    vocabulary: int
    """The tokenizer's size. A model can have more embeddings, but those stand for no text and are never drawn."""
    stops: Collection[int]
    anyone: Callable[[bool], bool]
    """Whether a flag holds on any of the ranks that must keep in step."""
    never_drawn: Collection[int] = ()
    """Tokens that the reference could not score."""
    new_batch: NewBatch = PaddedBatch
    rehearses: bool = False
    """End every answer after a pass that starts none. The batch is then as full as those prompts make it."""

    def _draw(self, logits: torch.Tensor, generators: list[torch.Generator]) -> tuple[list[int], list[float]]:
        """Draws the next tokens by Gumbel noise.

        Rounding in the logits changes that choice far less often than one from a cumulative sum.
        """
        scores = logits[:, : self.vocabulary]
        if self.never_drawn:
            scores = scores.index_fill(1, torch.tensor([*self.never_drawn], device=scores.device), -torch.inf)
        if self.temperature:
            noise = scores.new_empty(scores.shape)
            for row, generator in zip(noise, generators, strict=True):
                row.uniform_(generator=generator)
            scores = noise.log_().neg_().log_().neg_().add_(scores, alpha=1 / self.temperature)
        tokens = scores.argmax(1)
        log_probabilities = logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
        return tokens.tolist(), log_probabilities.tolist()

    def sample(self, prompts: Prompts, seeds: Sequence[int], most: int) -> list[Draw]:
        """A draw for each seed, of at most `most` tokens. Each prompt has equally many seeds, in a row.

        With no prompt, it only joins the other ranks' collectives.
        """
        batch = self.new_batch(self.engine, prompts, len(seeds) // max(1, len(prompts)), most)
        draws = [Draw() for _ in seeds]
        generators = [torch.Generator(self.engine.device.where).manual_seed(seed) for seed in seeds]
        live, started, goes_on = list[int](), 0, True
        while goes_on:
            logits = batch.advance([draws[number].ids[-1] for number in live])
            new = len(logits) - len(live)
            live, started = [*live, *range(started, started + new)], started + new
            is_cut_short = self.rehearses and not new
            if live:
                tokens, log_probabilities = self._draw(logits, [generators[number] for number in live])
                going = []
                for row, (number, token) in enumerate(zip(live, tokens, strict=True)):
                    draws[number].ids.append(token)
                    draws[number].log_probability += log_probabilities[row]
                    if token not in self.stops and len(draws[number].ids) < most and not is_cut_short:
                        going.append(row)
                if len(going) < len(live):
                    batch.keep(going := _closing_gaps(going))
                    live = [live[row] for row in going]
            del logits
            goes_on = self.anyone(bool(live) or started < len(seeds))
        return draws
