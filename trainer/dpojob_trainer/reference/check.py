"""Whether the model in `reference.source` can score the policy's tokens. It reads no weight, and serves `validate`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch

from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.example import Prompt
from dpojob_trainer.logprobs.obstacles import check_rows_can_be_shared
from dpojob_trainer.model.load import check_tokens
from dpojob_trainer.model.loader import ModelLoader
from dpojob_trainer.runtime import heartbeat

Shapes = Mapping[str, torch.Size]

_REMEDY = "Use a reference with the same tokenizer, or remove reference.source."


def check_can_be_averaged(reference: ModelLoader, theirs: Shapes, ours: Shapes) -> None:
    """Refuses a reference whose weights TR-DPO cannot mix with the policy's."""
    if differing := {name for name, _ in ours.items() ^ theirs.items()}:
        message = f"cannot be averaged with the model: they differ in {min(differing)}. Remove reference.sync."
        raise reference.source.error(message)


def _shapes(loader: ModelLoader) -> Shapes:
    # Only the weights can tell whether a head is really tied, so here it counts either way.
    parameters = loader.build_meta(torch.float32).named_parameters(remove_duplicate=False)
    return {name: parameter.shape for name, parameter in parameters}


def _sequences(data: Dataset[Any]) -> Iterator[Sequence[int]]:
    for item in chain(data.train, data.eval):
        heartbeat.tick("the data")
        yield from (item.ids,) if isinstance(item, Prompt) else (item.prompt, *item.completions)


class ReferenceCheck:
    """Making one checks all that does not depend on the data.

    The reference is given the policy's token ids, so each id that it may meet must stand for the same token in both.
    """

    def __init__(self, reference: ModelLoader, policy: ModelLoader, remedy: str | None = None) -> None:
        """`remedy` is for a model that is checked in the same way, and is not the reference."""
        self._reference, self._remedy, spec, shapes = reference, remedy, reference.spec, _shapes(reference)
        check_rows_can_be_shared(reference)
        if spec.sync:
            check_can_be_averaged(reference, shapes, _shapes(policy))
        self._theirs: dict[str, int] = reference.load_tokenizer().get_vocab()
        ours: dict[str, int] = policy.tokenizer.get_vocab()
        self._foreign = {number: token for token, number in ours.items() if self._theirs.get(token) != number}
        self.never_generated: frozenset[int] = frozenset()
        """The padding token, if the reference lacks it. It stands for no text, so online training can do without."""
        if spec.online:
            self._check_generation(policy)

    def _refuse(self, number: int, use: str) -> None:
        token = self._foreign[number]
        there = f"has the id {self._theirs[token]:,} there" if token in self._theirs else "is missing there"
        problem = f"has another vocabulary than the model: {use} {token!r}, which has the id {number:,} and {there}."
        raise self._reference.tokenizer_source.error(f"{problem} {self._remedy or _REMEDY}")

    def _check_generation(self, policy: ModelLoader) -> None:
        """Online, the policy can generate any token that has a row in its head."""
        ours, theirs = (getattr(one.config.get_text_config(), "vocab_size", None) for one in (policy, self._reference))
        drawn = set(range(min(len(policy.tokenizer), ours or len(policy.tokenizer))))
        without_row = {number for number in drawn if theirs and number >= theirs}
        unscored = (drawn & self._foreign.keys()) | without_row
        self.never_generated = frozenset(unscored & ({policy.tokenizer.pad_token_id} - set(policy.stop_ids)))
        if unscored := unscored - self.never_generated:
            if (number := min(unscored)) in self._foreign:
                self._refuse(number, "in online training the model can generate")
            problem = f"has {theirs:,} embeddings, and in online training the model can generate token {number:,}."
            remedy = self._remedy or "Use a reference with as many, or remove reference.source."
            raise self._reference.source.error(f"{problem} {remedy}")

    def check_data(self, data: Dataset[Any]) -> None:
        foreign = set(self._foreign)
        for ids in _sequences(data) if foreign else ():
            if not foreign.isdisjoint(ids):
                self._refuse(min(foreign.intersection(ids)), "the data holds")
        check_tokens(self._reference.source, self._reference.config, data)
