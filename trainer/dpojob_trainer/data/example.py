"""A tokenized preference pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dpojob_api.schema import Json


@dataclass(frozen=True, slots=True)
class Pair:
    """Token ids. None of the three is empty."""

    prompt: Sequence[int]
    chosen: Sequence[int]
    rejected: Sequence[int]

    @property
    def length(self) -> int:
        """The prompt and the longer answer."""
        return len(self.prompt) + max(len(self.chosen), len(self.rejected))

    @property
    def tokens(self) -> int:
        return len(self.prompt) + len(self.chosen) + len(self.rejected)


# What a rank runs when it has no pair, so that it still takes part in ZeRO's collectives.
FILLER = Pair((0, 0), (0,), (0,))


@dataclass(frozen=True, slots=True)
class Prompt:
    """What online training has in place of a pair."""

    ids: Sequence[int]
    """Not empty, and ready for an answer to follow."""
    given: Any
    """The text, or the list of messages, before any truncation."""
    columns: Json
    """The row's other columns."""
