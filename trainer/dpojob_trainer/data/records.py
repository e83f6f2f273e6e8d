"""Examples and prompts on disk. The ranks of a pod map the same files, so the pod holds them once.

An example's record is made of 32-bit words, in one of two forms:

- A pair with no masks: the lengths of the prompt and of the chosen answer, then the tokens. Checkpoints hold a digest
  of the records, so this form cannot change.
- Any other: minus the number of completions, the lengths of the prompt and of each completion, then the tokens. If
  it has masks, one byte follows for each token of the completions.
"""

import itertools
import json
import mmap
from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar, overload

from dpojob_trainer.data.example import Example, Prompt

Item = TypeVar("Item")

RECORDS = "records"
_WORD = array("i").itemsize


def example_record(example: Example) -> bytes:
    parts = (example.prompt, *example.completions)
    lengths, count = list(map(len, parts)), len(example.completions)
    header = lengths[:2] if count == 2 and not example.masks else [-count, *lengths]
    record = b"".join(array("i", words).tobytes() for words in (header, *parts))
    if example.masks:
        record += b"".join(bytes(mask or [True] * len(completion)) for completion, mask in example.with_masks())
    return record


def _split(items: Sequence[int], lengths: Sequence[int]) -> list[Sequence[int]]:
    return [items[start:end] for start, end in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def read_example(record: bytes) -> Example:
    if (first := array("i", record[:_WORD])[0]) > 0:
        words = array("i", record)
        chosen = 2 + first
        rejected = chosen + words[1]
        return Example(words[2:chosen], (words[chosen:rejected], words[rejected:]))
    start = _WORD * (2 - first)
    lengths = array("i", record[_WORD:start])
    end = start + _WORD * sum(lengths)
    prompt, *completions = _split(array("i", record[start:end]), lengths)
    masks = _split(record[end:], lengths[1:]) if end < len(record) else ()
    return Example(prompt, tuple(completions), masks=tuple(masks))


def prompt_record(prompt: Prompt) -> bytes:
    rest = [prompt.given, prompt.columns, *[prompt.text] * (prompt.text is not None)]
    return array("i", [len(prompt.ids), *prompt.ids]).tobytes() + json.dumps(rest).encode()


def read_prompt(record: bytes) -> Prompt:
    end = _WORD * (1 + array("i", record[:_WORD])[0])
    return Prompt(array("i", record[_WORD:end]), *json.loads(record[end:]))


def _mapped(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""


class OnDemand(Sequence[Item]):
    """A sequence that makes each item when it is asked for."""

    @abstractmethod
    def _item(self, number: int) -> Item: ...

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        numbers = range(len(self))[index]
        return self._item(numbers) if isinstance(numbers, int) else list(map(self._item, numbers))

    def __iter__(self) -> Iterator[Item]:
        return map(self._item, range(len(self)))


class Mapped(OnDemand[Item]):
    """The items of a sequence, each changed by a function as it is asked for."""

    def __init__(self, items: Sequence[Item], change: Callable[[Item], Item]) -> None:
        self._items, self._change = items, change

    def __len__(self) -> int:
        return len(self._items)

    def _item(self, number: int) -> Item:
        return self._change(self._items[number])


class Records(OnDemand[Item]):
    """The items of one split, decoded on demand from the mapped `file`.

    The file named `part` holds the start and the end of each of its records, as 64-bit numbers.
    """

    def __init__(self, folder: Path, part: str, read: Callable[[bytes], Item], file: str = RECORDS) -> None:
        self._bytes, self._read = _mapped(folder / file), read
        self._bounds = memoryview(_mapped(folder / part)).cast("q")

    def __len__(self) -> int:
        return len(self._bounds) // 2

    def _item(self, number: int) -> Item:
        return self._read(self._bytes[self._bounds[2 * number] : self._bounds[2 * number + 1]])
