"""A model's files of weights, read as they are: a whole tensor, or any stretch of one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from dpojob_trainer.model.dequantize import UnreadableWeights
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.zero.slices import join, slice_size, slice_span

DTYPES = str_to_torch_dtype | {
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "C64": torch.complex64,
}
"""By their names in safetensors."""

_BYTES_AT_ONCE = 2**26


def weight_files(folder: Path) -> list[Path]:
    """The files of weights that transformers would load."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / shard for shard in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
    return []


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's bytes, in one row. They are its own memory if it is contiguous."""
    return tensor.contiguous().view(-1).view(torch.uint8)


def _header(file: Path) -> dict[str, torch.Tensor]:
    """A file's tensors on the meta device. transformers' own reader does not know the type of MX scales."""
    if file.suffix != ".safetensors":
        return dict(load_state_dict(file, map_location="meta"))
    tensors = {}
    with safe_open(file, "pt") as opened:
        for name in opened.keys():  # noqa: SIM118
            entry = opened.get_slice(name)
            if entry.get_dtype() not in DTYPES:
                raise UnreadableWeights(f"{name} is of the type {entry.get_dtype()}")
            tensors[name] = torch.empty(entry.get_shape(), dtype=DTYPES[entry.get_dtype()], device="meta")
    return tensors


def _table(file: Path) -> tuple[int, dict[str, Any]]:
    """Where a safetensors file's data begins, and its entries. The library does not tell where a tensor lies."""
    with file.open("rb") as stream:
        size = min(int.from_bytes(stream.read(8), "little"), file.stat().st_size)
        return 8 + size, json.loads(stream.read(size))


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    """A failed read names no file. With one, a volume's passing fault is not taken for a fault of the model."""
    try:
        yield
    except OSError as error:
        error.filename = str(file)
        raise


class RawWeights:
    """The tensors in a model's folder. Making one reads only the files' headers."""

    def __init__(self, folder: Path) -> None:
        self.headers: dict[str, torch.Tensor] = {}
        """The tensors, on the meta device."""
        self._files: dict[str, Path] = {}
        for file in weight_files(folder):
            self.headers |= (header := _header(file))
            self._files |= dict.fromkeys(header, file)
        self._table = cache(_table)
        # A layer may lie in two files.
        self._mapped = lru_cache(2)(partial(load_state_dict, disable_mmap=False))
        self._unpickled = lru_cache(2)(load_state_dict)

    def unmap(self) -> None:
        """Lets go of the files, except the oldest pickles. Those cannot be mapped, and would be read whole again."""
        self._table.cache_clear()
        self._mapped.cache_clear()

    def close(self) -> None:
        """Lets go of all the files. The next read finds them as they are by then."""
        self.unmap()
        self._unpickled.cache_clear()

    def _check(self, name: str, dtype: torch.dtype | None, shape: torch.Size) -> None:
        if (dtype, shape) != (self.headers[name].dtype, self.headers[name].shape):
            raise ValueError(f"{name} has changed in {self._files[name].name}")

    def mapped(self, name: str) -> torch.Tensor:
        """A tensor that shares memory with its file. The pages that were read stay until it goes, and `unmap`."""
        file = self._files[name]
        load = self._mapped if file.suffix == ".safetensors" or is_zipfile(file) else self._unpickled
        tensor: torch.Tensor = load(file)[name]
        self._check(name, tensor.dtype, tensor.shape)
        return tensor

    def fill(self, into: torch.Tensor, name: str, start: int) -> None:
        """Fills a contiguous tensor on the host with the stored one's bytes from `start` on, and reads no others."""
        file, into = self._files[name], as_bytes(into)
        if file.suffix != ".safetensors":
            heartbeat.tick("a read of weights")
            into.copy_(as_bytes(self.mapped(name))[start : start + len(into)])
            return
        data, entries = self._table(file)
        self._check(name, DTYPES.get(entries[name]["dtype"]), torch.Size(entries[name]["shape"]))
        # A mapped file would be read a few pages at a time, which is slow on a network.
        with file.open("rb", buffering=0) as stream, _naming(file):
            stream.seek(data + entries[name]["data_offsets"][0] + start)
            while len(into):
                heartbeat.tick("a read of weights")
                if not (count := stream.readinto(into[:_BYTES_AT_ONCE].numpy().data)):
                    raise EOFError(f"{file.name} is cut short")
                into = into[count:]

    def gathered(self, name: str) -> torch.Tensor:
        """A whole tensor on the host, of which each rank reads an equal share. It is collective."""
        whole = torch.empty_like(self.headers[name], device="cpu", memory_format=torch.contiguous_format)
        for start in range(0, whole.nbytes, _BYTES_AT_ONCE):
            chunk = as_bytes(whole)[start : start + _BYTES_AT_ONCE]
            share, span = chunk.new_zeros(slice_size(chunk.shape)), slice_span(chunk.shape)
            self.fill(share[: len(span)], name, start + span.start)
            chunk.copy_(join(share, chunk.shape))
        return whole
