"""The order of an epoch's rows. It follows from the seed and the epoch's number."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


def stable_hash(*key: object) -> bytes:
    """A pseudo-random 16-byte hash of the key, which no library's version can change."""
    return hashlib.blake2b(repr(key).encode(), digest_size=16).digest()


def as_sortable(sort_keys: bytearray) -> NDArray[np.bytes_]:
    """Views concatenated hashes as an array that sorts as their bytes do."""
    return np.frombuffer(sort_keys, "S16")


def _shuffled(spans: Numbers, *key: object) -> Numbers:
    sort_keys = bytearray()
    for number in range(len(spans)):
        sort_keys += stable_hash(*key, number)
    return spans[as_sortable(sort_keys).argsort(kind="stable")]


def _edges(spans: Numbers) -> Numbers:
    """Where each span begins if they are laid end to end, and where the last one ends."""
    return np.concatenate(([0], np.cumsum(spans[:, 1] - spans[:, 0])))


def _window(spans: Numbers, start: int, end: int) -> Numbers:
    """The parts of the spans that lie between two places, if they are laid end to end."""
    edges = _edges(spans)
    within = np.stack([edges[:-1], edges[1:]], 1).clip(start, end)
    return np.asarray(within + (spans[:, :1] - edges[:-1, None]))[within[:, 0] < within[:, 1]]


class Share(NamedTuple):
    """One source's part of the training rows. The sources' rows follow each other."""

    rows: int
    per_epoch: int


class Order:
    """Shuffles the training rows, and keeps those of a tree together."""

    def __init__(self, shares: Sequence[Share], trees: Numbers | None = None) -> None:
        """`trees` has the number of each row's tree, which is below 0 for a row that is in none."""
        self._shares = shares
        self.rows, self.per_epoch = (sum(counts) for counts in zip(*shares, strict=True))
        self._trees = trees

    def _spans(self) -> Numbers:
        """Each tree's first row and its end. A row that is in none is a span of its own."""
        starts, trees = np.arange(self.rows), self._trees
        if trees is not None:
            starts = starts[(trees < 0) | (trees != np.concatenate(([-1], trees[:-1])))]
        return np.stack([starts, np.append(starts[1:], self.rows)], 1)

    def _taken(self, seed: int, epoch: int) -> Numbers:
        """The spans of an epoch. A source whose weight is no whole number goes on where the last epoch left it."""
        spans, taken, first = self._spans(), list[Numbers](), 0
        for number, (rows, per_epoch) in enumerate(self._shares):
            own, (times, rest) = _window(spans, first, first + rows), divmod(per_epoch, rows or 1)
            taken += [own] * times
            if rest:
                start = epoch * rest % rows
                taken.append(_window(np.tile(_shuffled(own, seed, "mix", number), (2, 1)), start, start + rest))
            first += rows
        return np.concatenate(taken)

    def of_epoch(self, seed: int, epoch: int) -> tuple[Numbers, Numbers]:
        """The epoch's rows, and the places among them at which a tree begins or ends."""
        spans = _shuffled(self._taken(seed, epoch), seed, epoch)
        edges = _edges(spans)
        return np.repeat(spans[:, 0] - edges[:-1], np.diff(edges)) + np.arange(edges[-1]), edges
