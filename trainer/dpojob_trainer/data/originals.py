"""The original of each record, on disk. They have files of their own, because checkpoints hold the records' digest.

An original is a JSON list: the row's number, and then the fields of its `Prompt` after `ids`. The record has the ids.
"""

import json
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from dpojob_trainer.data.example import Example, Original, Prompt
from dpojob_trainer.data.records import OnDemand, Records
from dpojob_trainer.data.traits import NONE

ORIGINALS = "originals"
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def index_of(part: str) -> str:
    """The file that says where the originals of a split are."""
    return f"{part}-{ORIGINALS}"


class OriginalWriter:
    """Appends an original to the file for each record."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._ends = file, array("q", [0])

    def add(self, row: int, prompt: Prompt | None) -> None:
        """`prompt` is None where the record is that very prompt."""
        fields = [row, prompt.given, prompt.columns, prompt.text] if prompt else [row]
        self._ends.append(self._ends[-1] + self._file.write(_encode(fields).encode(errors="surrogatepass")))

    def bounds(self) -> NDArray[np.int64]:
        """The start and the end of each original in the file."""
        return np.lib.stride_tricks.sliding_window_view(np.frombuffer(self._ends, np.int64), 2)


class Originals(OnDemand[Original]):
    """The originals of one split's `items`."""

    def __init__(self, folder: Path, part: str, items: Sequence[Any], traits: NDArray[Any] | None) -> None:
        self._items, self._stored = items, Records(folder, index_of(part), json.loads, ORIGINALS)
        self._traits = traits

    def __len__(self) -> int:
        return len(self._items)

    def _item(self, number: int) -> Original:
        item, (row, *fields) = self._items[number], self._stored[number]
        ids = item.prompt if isinstance(item, Example) else item.ids
        mix = NONE if self._traits is None else int(self._traits[number]["mix"])
        return Original(row, Prompt(ids, *fields) if fields else item, None if mix == NONE else mix)
