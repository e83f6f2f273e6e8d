"""A checkpoint's tensor files. Each rank writes its own slices, and any ranks on any stage can read them back."""

import json
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from dpojob_trainer.checkpoints.names import Renaming
from dpojob_trainer.destination.drafts import Draft
from dpojob_trainer.destination.manifest import Manifest, part_name
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.storage.folder import Folder
from dpojob_trainer.zero.slices import rank_and_size, slice_size

PART_BYTES = 256 * 2**20
_PIECE_BYTES = 8 * 2**20


def write_file(draft: Draft, name: str, pieces: Iterable[bytes | memoryview]) -> int:
    """Adds a file to the draft, and returns the checksum of what was written."""
    heartbeat.tick("a write")
    checksum = 0
    with (file := draft.path / name).open("wb") as stream:
        for piece in pieces:
            stream.write(piece)
            checksum = zlib.crc32(piece, checksum)
            heartbeat.tick("a write")
    draft.add(file)
    return checksum


def _as_safetensors(slices: dict[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    """A safetensors file in pieces, with no copy. The library gives a file's bytes only as a copy of them all."""
    entries, offset = {}, 0
    for name, part in slices.items():
        entries[name] = {"dtype": "F32", "shape": list(part.shape), "data_offsets": [offset, offset + part.nbytes]}
        offset += part.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for part in slices.values():
        content = part.numpy().reshape(-1).view(np.uint8).data
        yield from (content[start : start + _PIECE_BYTES] for start in range(0, len(content), _PIECE_BYTES))


class PartWriter:
    """Writes this rank's slices to files of about `PART_BYTES` each."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._pending: dict[str, torch.Tensor] = {}
        self.parts: list[list[str]] = []
        self.checksums: dict[str, int] = {}

    def _flush(self) -> None:
        name = part_name(rank_and_size()[0], len(self.parts))
        self.checksums[name] = write_file(self._draft, name, _as_safetensors(self._pending))
        self.parts.append(list(self._pending))
        self._pending = {}

    def write(self, slices: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Takes slices in fp32, in host memory. They are of one size on every rank, so all split them alike."""
        size = 0
        for name, part in slices:
            self._pending[name] = part
            size += part.nbytes
            if size >= PART_BYTES:
                self._flush()
                size = 0
        if self._pending:
            self._flush()


class PartReader:
    """Reads this rank's slices from a checkpoint.

    It reads only the bytes that it needs, which safetensors can do only in a local file.
    """

    def __init__(self, folder: Folder, manifest: Manifest, rename: Renaming = str) -> None:
        self._folder, self._ranks = folder, manifest.ranks
        self._parts: dict[str, tuple[int, str]] = {}
        """For each tensor, the number of its part and its name there."""
        for number, names in enumerate(manifest.parts):
            for name in names:
                kind, _, stored = name.partition("/")
                if parameter := rename(stored):
                    self._parts[f"{kind}/{parameter}"] = number, name
        self._offsets: dict[str, dict[str, int]] = {}

    def weights(self) -> set[str]:
        """The names of the parameters that it holds."""
        return {name.removeprefix("weight/") for name in self._parts if name.startswith("weight/")}

    def _offset(self, file: str, name: str) -> int:
        if file not in self._offsets:
            start = 8 + int.from_bytes(self._folder.read(file, range(8)), "little")
            header = json.loads(self._folder.read(file, range(8, start)))
            header.pop("__metadata__", None)
            self._offsets[file] = {tensor: start + entry["data_offsets"][0] for tensor, entry in header.items()}
        return self._offsets[file][name]

    def read(self, name: str, shape: torch.Size) -> torch.Tensor:
        """This rank's slice, from the slices of those ranks that it overlaps."""
        heartbeat.tick("a read")
        size, stored = slice_size(shape), -(-shape.numel() // self._ranks)
        start = size * rank_and_size()[0]
        end, part = min(start + size, shape.numel()), torch.zeros(size, dtype=torch.float32)
        for rank in range(start // stored, -(-end // stored)) if start < end else ():
            first, last = max(start, rank * stored), min(end, (rank + 1) * stored)
            number, stored_name = self._parts[name]
            file = part_name(rank, number)
            origin = self._offset(file, stored_name) - 4 * rank * stored
            content = self._folder.read(file, range(origin + 4 * first, origin + 4 * last))
            part.numpy()[first - start : last - start] = np.frombuffer(content, "<f4")
        return part
