"""Where things lie in a packed row."""

from collections.abc import Iterator
from typing import NamedTuple


class PackedLayout(NamedTuple):
    lead: int
    """The tokens that every prompt begins with, such as a system prompt. They come first, and only once."""
    pairs: tuple[tuple[int, int, int], ...]
    """The lengths of the rest of each prompt, and of its two answers."""

    def lengths(self) -> list[int]:
        return [self.lead, *(it for pair in self.pairs for it in pair)]

    def longest(self) -> int:
        return self.lead + max(prompt + max(answers) for prompt, *answers in self.pairs)

    def bounds(self) -> Iterator[tuple[int, int, int, int]]:
        """Where each pair's prompt, chosen answer and rejected answer start, and where it ends."""
        start = self.lead
        for prompt, chosen, rejected in self.pairs:
            end = start + prompt + chosen + rejected
            yield start, start + prompt, end - rejected, end
            start = end
