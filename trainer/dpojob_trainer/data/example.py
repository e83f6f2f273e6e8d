"""What the model trains on, as token ids."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from dpojob_api.schema import Json

Mask = Sequence[int]
"""For each token of a completion, whether it is scored: whether it counts in the completion's log-probability."""


class Kind(StrEnum):
    """What the items of a run's data are. The values appear in messages."""

    PAIR = "pair"
    ANSWER = "answer"
    LABELLED = "labelled answer"
    PROMPT = "prompt"


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt and its completions, none of them empty."""

    prompt: Sequence[int]
    completions: tuple[Sequence[int], ...]
    """Of a preference pair: the chosen one, and then the rejected one."""
    masks: tuple[Mask | None, ...] = field(default=(), kw_only=True)
    """One for each completion, or none at all. Without a mask, every token is scored.

    The model still reads a token that is not scored, such as a tool's output between two turns of the assistant.
    """
    shared: tuple[int, ...] = field(default=(), kw_only=True)
    """For each completion, how many of its first tokens are those of the one before it, and are computed only once.

    Only `trees.py` gives any.
    """
    is_desirable: bool = field(default=True, kw_only=True)
    """Whether the model is to learn toward the first completion. Only KTO's label can say otherwise."""
    weight: float = field(default=1, kw_only=True)
    tree: int | None = field(default=None, kw_only=True)
    """Examples with the same number have text in common, such as the pairs of one row. They lie together in a split."""

    def __post_init__(self) -> None:
        """Brings the masks to one form, so that equal examples compare equal and have the same record."""
        if not self.masks:
            return
        if any(mask is not None and len(mask) != len(completion) for completion, mask in self.with_masks()):
            raise ValueError("a mask must be as long as its completion")
        masks = tuple(None if mask is None or all(mask) else bytes(map(bool, mask)) for mask in self.masks)
        object.__setattr__(self, "masks", masks if any(masks) else ())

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
        """The tokens in the prompt and the longest completion."""
        return len(self.prompt) + max(map(len, self.completions), default=0)

    @property
    def tokens(self) -> int:
        """The tokens in the prompt and all the completions, with those that are shared counted once."""
        return len(self.prompt) + sum(map(len, self.completions)) - sum(self.shared)

    @property
    def scored_lengths(self) -> list[int]:
        """How many tokens of each completion are scored."""
        return [len(completion) if mask is None else sum(mask) for completion, mask in self.with_masks()]

    def with_masks(self) -> Iterator[tuple[Sequence[int], Mask | None]]:
        """Each completion with its mask."""
        return zip(self.completions, self.masks or [None] * len(self.completions), strict=True)

    def with_shared(self) -> Iterator[tuple[Sequence[int], int]]:
        """Each completion with the number of tokens that it shares with the one before it."""
        return zip(self.completions, self.shared or [0] * len(self.completions), strict=True)

    def only(self, columns: Sequence[int]) -> "Example":
        """The example with just these completions. The columns must ascend."""
        if len(columns) == len(self.completions):
            return self
        between = (self.shared[before + 1 : column + 1] for before, column in itertools.pairwise(columns))
        return replace(
            self,
            completions=tuple(self.completions[column] for column in columns),
            masks=tuple(self.masks[column] for column in columns) if self.masks else (),
            shared=(0, *map(min, between)) if self.shared else (),
        )

    def with_completion(self, completion: Sequence[int], mask: Mask | None) -> "Example":
        """The example with one more completion."""
        masks = (*(own for _, own in self.with_masks()), mask)
        return replace(self, completions=(*self.completions, completion), masks=masks)


def completions_in_each(examples: Sequence[Example]) -> int:
    """The columns of a batch's log-probabilities. An empty batch is taken to be one of pairs."""
    counts = {len(example.completions) for example in examples}
    if len(counts) > 1:
        raise ValueError(f"the examples of a batch must have equally many completions, and have {sorted(counts)}")
    return max(counts, default=2)


@dataclass(frozen=True, slots=True)
class Prompt:
    """An item of online training, where the model generates the completions."""

    ids: Sequence[int]
    """Not empty, and ready for a completion to follow."""
    given: Any
    """The text, or the list of messages, before any truncation."""
    columns: Json
    """The row's other columns."""
    text: str | None = None
    """The row's own text, where it became something else in `given` by default. A judge's code expects it as text."""


@dataclass(frozen=True, slots=True)
class Original:
    """Where a record came from, and its prompt as a reader or a judge gets it."""

    row: int
    """The row's number in its source, from 1. Dropped rows count too."""
    prompt: Prompt
    """Its `ids` are the record's prompt. Its `columns` are for `evaluation.judge` or else `online.judge`, if any."""
    mix: int | None = None
    """The place of the row's source in `data.mix`, if it is one of those."""
