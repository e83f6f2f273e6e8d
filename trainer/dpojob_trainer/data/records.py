"""Pairs and prompts on disk. The ranks of a pod map the same files, so the pod holds them once."""

import json
import mmap
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar, overload

from dpojob_trainer.data.example import Example, Prompt

Item = TypeVar("Item")

RECORDS = "records"
_WORD = array("i").itemsize


def pair_record(pair: Example) -> bytes:
    parts = ((len(pair.prompt), len(pair.chosen)), pair.prompt, pair.chosen, pair.rejected)
    return b"".join(array("i", it).tobytes() for it in parts)


def read_pair(record: bytes) -> Example:
    words = array("i", record)
    chosen = 2 + words[0]
    rejected = chosen + words[1]
    return Example(words[2:chosen], (words[chosen:rejected], words[rejected:]))


def prompt_record(prompt: Prompt) -> bytes:
    return array("i", [len(prompt.ids), *prompt.ids]).tobytes() + json.dumps([prompt.given, prompt.columns]).encode()


def read_prompt(record: bytes) -> Prompt:
    end = _WORD * (1 + array("i", record[:_WORD])[0])
    return Prompt(array("i", record[_WORD:end]), *json.loads(record[end:]))


def _mapped(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""


class Records(Sequence[Item]):
    """The file named `part` holds the start and the end of each of its records, as 64-bit numbers."""

    def __init__(self, folder: Path, part: str, read: Callable[[bytes], Item]) -> None:
        self._bytes, self._read = _mapped(folder / RECORDS), read
        self._bounds = memoryview(_mapped(folder / part)).cast("q")

    def __len__(self) -> int:
        return len(self._bounds) // 2

    def _item(self, number: int) -> Item:
        return self._read(self._bytes[self._bounds[2 * number] : self._bounds[2 * number + 1]])

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        numbers = range(len(self))[index]
        return self._item(numbers) if isinstance(numbers, int) else list(map(self._item, numbers))

    def __iter__(self) -> Iterator[Item]:
        return map(self._item, range(len(self)))
