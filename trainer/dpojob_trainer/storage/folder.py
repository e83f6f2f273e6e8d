"""A folder that may be on a volume or in a bucket, and need not exist."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import Self

from dpojob_trainer.runtime import heartbeat


class Fencing(StrEnum):
    """What keeps a write that passed its fence, and was then held up, from replacing a later attempt's object."""

    QUOTED_ETAG = "quotedEtag"
    """The write is conditional on the object's ETag, as in Amazon S3."""
    BARE_ETAG = "bareEtag"
    """The same without the quotes, which some versions of Ceph never match."""
    UPLOADS = "uploads"
    """Every write is an upload in parts that began before its fence, and the later attempt aborts those."""


Fence = Callable[[], Fencing | None]
"""Raises unless this process may still change the folder. In a bucket with a lock, it returns how to write."""


class Folder(ABC):
    """A folder on a volume or in a bucket.

    Reading what is not there raises FileNotFoundError. Every change calls the fence first.
    """

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @abstractmethod
    def names(self) -> list[str]:
        """The names of its files and folders."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def is_complete(self, marker: str) -> bool:
        """Whether its writer finished it. `marker` is the file that comes last where folders cannot be renamed."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def read(self, name: str, span: range | None = None) -> bytes: ...

    @abstractmethod
    def chunks(self, name: str) -> Iterator[bytes]: ...

    @abstractmethod
    def write(self, name: str, content: bytes, *, durable: bool = False) -> None:
        """Writes a file atomically: a reader sees the old content or the new, never a part."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Removes a file or a folder, if it is there."""

    @abstractmethod
    def set_aside(self, marker: str) -> None:
        """Makes the folder count as incomplete, and keeps its files."""

    @abstractmethod
    def discard(self, marker: str) -> None:
        """Removes the folder, in such a way that what a crash leaves of it never looks complete."""


def file_chunks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        while chunk := stream.read(2**23):
            yield chunk


def _times(first: int, second: int) -> int:
    """The product of two polynomials modulo CRC-32's. The highest bit is the lowest power."""
    product = 0
    for bit in reversed(range(32)):
        product ^= second * (first >> bit & 1)
        second = second >> 1 ^ 0xEDB88320 * (second & 1)
    return product


def crc32_of_both(first: int, second: int, second_size: int) -> int:
    """The checksum of two stretches in a row, from that of each. It is zlib's `crc32_combine`, which Python lacks."""
    shift = 1 << 23
    for bit in range(second_size.bit_length()):
        first = _times(shift, first) if second_size >> bit & 1 else first
        shift = _times(shift, shift)
    return first ^ second


def crc32(chunks: Iterable[bytes | memoryview]) -> int:
    value = 0
    for chunk in chunks:
        value = zlib.crc32(chunk, value)
        heartbeat.tick("a checksum")
    return value
