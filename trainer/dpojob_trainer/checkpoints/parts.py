"""Each rank writes its own slices. Any number of ranks, on any stage, can read them back as theirs."""

from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file

from dpojob_trainer import pulse
from dpojob_trainer.checkpoints.manifest import Manifest, checksum, part_name
from dpojob_trainer.destination.files import flush_to_disk
from dpojob_trainer.sharded.slices import on_host, slice_size

PART_BYTES = 256 * 2**20


def write_file(file: Path, tensors: dict[str, torch.Tensor]) -> int:
    """Returns its checksum."""
    pulse.tick("a write")
    save_file(tensors, file)
    # safetensors makes files that only their owner can read, and a later attempt may be another user.
    file.chmod(file.parent.stat().st_mode & 0o666)
    flush_to_disk(file)
    return checksum(file)


class PartWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, torch.Tensor] = {}
        self.parts: list[list[str]] = []
        self.checksums: dict[str, int] = {}

    def _flush(self) -> None:
        name = part_name(dist.get_rank(), len(self.parts))
        self.checksums[name] = write_file(self._folder / name, self._pending)
        self.parts.append(list(self._pending))
        self._pending = {}

    def write(self, slices: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Slices are of one size on every rank, so all ranks split them into files alike."""
        size = 0
        for name, part in slices:
            self._pending[name] = on_host(part)
            size += self._pending[name].nbytes
            if size >= PART_BYTES:
                self._flush()
                size = 0
        if self._pending:
            self._flush()


class PartReader:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._ranks = folder, manifest.ranks
        self._parts = {name: number for number, names in enumerate(manifest.parts) for name in names}

    def read(self, name: str, shape: torch.Size) -> torch.Tensor:
        """This rank's slice, from the slices of those ranks that it overlaps."""
        pulse.tick("a read")
        size, stored = slice_size(shape), -(-shape.numel() // self._ranks)
        start = size * dist.get_rank()
        end, part = min(start + size, shape.numel()), torch.zeros(size)
        for rank in range(start // stored, -(-end // stored)) if start < end else ():
            first, last = max(start, rank * stored), min(end, (rank + 1) * stored)
            with safe_open(self._folder / part_name(rank, self._parts[name]), "pt") as file:
                part[first - start : last - start] = file.get_slice(name)[first - rank * stored : last - rank * stored]
        return part
