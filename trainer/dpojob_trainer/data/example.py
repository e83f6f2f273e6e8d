"""What the model trains on, as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dpojob_api.schema import Json


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt and its completions. None of them is empty."""

    prompt: Sequence[int]
    completions: tuple[Sequence[int], ...]
    """Of a preference pair: the chosen one, and then the rejected one."""

    @classmethod
    def of(cls, prompt: Sequence[int], *completions: Sequence[int]) -> "Example":
        return cls(prompt, completions)

    @property
    def chosen(self) -> Sequence[int]:
        return self.completions[0]

    @property
    def rejected(self) -> Sequence[int]:
        return self.completions[1]

    @property
    def length(self) -> int:
        """The prompt and the longest completion."""
        return len(self.prompt) + max(map(len, self.completions))

    @property
    def tokens(self) -> int:
        return len(self.prompt) + sum(map(len, self.completions))


# What a rank runs when it has no pair, so that it still takes part in ZeRO's collectives.
FILLER = Example((0, 0), ((0,), (0,)))


@dataclass(frozen=True, slots=True)
class Prompt:
    """What online training has in place of a pair."""

    ids: Sequence[int]
    """Not empty, and ready for an answer to follow."""
    given: Any
    """The text, or the list of messages, before any truncation."""
    columns: Json
    """The row's other columns."""
