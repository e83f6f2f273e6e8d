"""Which rows are held out. No held-out row has a prompt that trains."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dpojob_trainer.data.example import Example
from dpojob_trainer.data.formats.messages import said
from dpojob_trainer.data.formats.turns import has_several_turns
from dpojob_trainer.data.order import as_sortable, stable_hash
from dpojob_trainer.data.text_example import DatasetFormat, TextExample


def lowest_share(drawn: NDArray[np.bytes_], fraction: float) -> NDArray[np.bool_]:
    """Which rows are held out: those of about `fraction` of the prompts.

    At least one prompt is held out and, if there are two or more, at least one is left to train on.
    """
    ordered = np.sort(drawn)
    is_new = np.concatenate(([True], ordered[1:] != ordered[:-1]))
    prompts = int(is_new.sum())
    count = max(1, min(round(prompts * fraction), prompts - 1))
    return np.asarray(drawn <= ordered[np.flatnonzero(is_new)[count - 1]])


def _as_written(row: TextExample) -> str:
    """The prompt before any template or truncation, so that neither the date nor a length can change it."""
    messages = [said("user", row.prompt)] if isinstance(row.prompt, str) else row.prompt
    parts = [
        [
            message["role"],
            message.get("content", "").strip(),
            [call["function"] for call in message.get("tool_calls", ())],
        ]
        for message in messages
    ]
    return json.dumps([parts, row.template_arguments.get("tools")], default=str)


class PromptKeys:
    """Hashes of each row's prompt, as it is written and as the model gets it."""

    def __init__(self, seed: int, *, splits_by_tokens: bool) -> None:
        self._seed, self.splits_by_tokens = seed, splits_by_tokens
        self._sort_keys, self._of_text, self._of_tokens = bytearray(), bytearray(), bytearray()

    def add(self, row: TextExample, example: Example) -> None:
        ids = example.prompt
        if row.format == DatasetFormat.DOCUMENT:
            row, ids = replace(row, prompt=row.chosen), example.chosen
        elif row.rejected is None and row.chosen and has_several_turns(row):
            # Conversations that all open alike differ in their later questions.
            row, ids = replace(row, prompt=row.prompt + row.chosen[:-1]), [*ids, *example.chosen]
        self._of_text += stable_hash(self._seed, _as_written(row))
        self._of_tokens += hashlib.blake2b(array("i", ids), digest_size=8).digest()
        if self.splits_by_tokens:
            self._sort_keys += stable_hash(self._seed, list(ids))

    def held_out(self, fraction: float, sizes: Sequence[int]) -> NDArray[np.bool_]:
        """Holds out that share of each source, and its prompts wherever else they are. `sizes` has their rows."""
        keys = as_sortable(self._sort_keys if self.splits_by_tokens else self._of_text)
        sources = np.split(keys, np.cumsum(sizes)[:-1])
        is_held = np.concatenate([lowest_share(source, fraction) for source in sources])
        return np.isin(keys, keys[is_held]) if sizes[1:] else is_held

    def also_trained(self, is_held: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which of the held-out rows have the prompt of a training row. Truncation can make two prompts one."""
        of_text, of_tokens = np.frombuffer(self._of_text, np.uint64)[::2], np.frombuffer(self._of_tokens, np.uint64)
        found = np.zeros(int(is_held.sum()), np.bool_)
        for keys in (of_text, of_tokens):
            trained = np.sort(keys[~is_held])
            found |= trained[np.searchsorted(trained[:-1], keys[is_held])] == keys[is_held]
        return found
