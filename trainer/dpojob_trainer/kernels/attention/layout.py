"""Where each prompt and completion lies in a packed row."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple


class PackedLayout(NamedTuple):
    """The lengths of a packed row's segments: the lead, and then each example's prompt and completions."""

    lead: int
    """The tokens that every prompt begins with, such as a system prompt. They come first, and only once."""
    examples: tuple[tuple[int, ...], ...]
    """The lengths of the rest of each prompt, and of each of its completions."""

    def lengths(self) -> list[int]:
        return [self.lead, *itertools.chain(*self.examples)]

    def longest(self) -> int:
        """The most tokens that any token sees."""
        return self.lead + max(prompt + max(completions) for prompt, *completions in self.examples)

    def bounds(self) -> Iterator[tuple[int, ...]]:
        """For each example: where its prompt starts, where each completion starts, and where the last one ends."""
        start = self.lead
        for lengths in self.examples:
            yield tuple(itertools.accumulate(lengths, initial=start))
            start += sum(lengths)
