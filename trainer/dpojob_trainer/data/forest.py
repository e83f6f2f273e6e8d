"""Decides, as a source is read, which of its examples make up a tree. `trees.py` merges their tokens."""

from collections.abc import Iterator
from typing import NamedTuple

from dpojob_trainer.data.text_example import TextExample


class Root(NamedTuple):
    """A tree's number, and its first example. That one's prompt decides whether the whole tree is held out."""

    number: int
    example: TextExample


class Forest:
    """Gives the examples of one row the same tree. With `joins_rows`, a row that goes on from the last joins it too."""

    def __init__(self, numbers: Iterator[int], *, joins_rows: bool) -> None:
        self._numbers, self._joins_rows = numbers, joins_rows
        self._last: Root | None = None
        self.has_joined = False

    def new(self, example: TextExample) -> Root:
        return Root(next(self._numbers), example)

    def root_of(self, examples: list[TextExample]) -> Root | None:
        """The tree of a row with these examples, or None if it is in none."""
        if not examples or not (self._joins_rows or examples[1:]):
            return None
        start = self._last.example.prompt if self._last and self._joins_rows else None
        if not (start and examples[0].prompt[: len(start)] == start):
            self._last = self.new(examples[0])
            self.has_joined |= len(examples) > 1
        else:
            self.has_joined = True
        return self._last
