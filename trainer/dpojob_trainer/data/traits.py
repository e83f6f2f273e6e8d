"""What a record has besides its tokens. It has a file of its own, because checkpoints hold the records' digest."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpojob_trainer.data.example import Example
from dpojob_trainer.data.records import OnDemand

NONE = -1
_PACKED = struct.Struct("<qdh?")
_TYPE = np.dtype([("tree", "<i8"), ("weight", "<f8"), ("mix", "<i2"), ("is_desirable", "?")])


class Traits(NamedTuple):
    """The traits of one record. The defaults are those of a plain pair."""

    tree: int = NONE
    weight: float = 1
    mix: int = NONE
    is_desirable: bool = True

    def packed(self) -> bytes:
        return _PACKED.pack(*self)


def as_table(packed: bytes | bytearray) -> NDArray[Any]:
    """Packed traits as an array with a field for each."""
    return np.frombuffer(packed, _TYPE)


def write_traits(folder: Path, part: str, table: NDArray[Any]) -> None:
    """Stores a split's traits, unless all are the defaults."""
    if (table != as_table(Traits().packed())).any():
        table.tofile(folder / f"{part}-traits")


def read_traits(folder: Path, part: str) -> NDArray[Any] | None:
    path = folder / f"{part}-traits"
    return np.asarray(np.memmap(path, _TYPE, mode="r")) if path.exists() else None


class WithTraits(OnDemand[Any]):
    """The items of a split, in which each example has its traits."""

    def __init__(self, items: Sequence[Any], table: NDArray[Any]) -> None:
        self._items, self._table = items, table

    def __len__(self) -> int:
        return len(self._items)

    def _item(self, number: int) -> Any:
        item, traits = self._items[number], Traits(*self._table[number].item())
        if not isinstance(item, Example):
            return item
        tree = None if traits.tree == NONE else traits.tree
        return replace(item, tree=tree, weight=traits.weight, is_desirable=traits.is_desirable)
