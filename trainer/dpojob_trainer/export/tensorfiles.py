"""Writes tensors to safetensors files as they come, and reads each file back as transformers would."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.destination.drafts import Draft
from dpojob_trainer.model.transformers_patches import as_in_memory, as_on_disk

Tensors = dict[str, torch.Tensor]
Digests = dict[str, tuple[torch.Size, torch.dtype, int]]

# A file ends with the first layer that takes it past this size.
FILE_BYTES = 64 * 2**20


def _digests(tensors: Iterable[tuple[str, torch.Tensor]]) -> Digests:
    digests = {}
    for name, tensor in tensors:
        if tensor.is_floating_point() and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            if tensor.dtype == torch.float16:
                message = f"{name} is too large for fp16. Set output.dtype to bf16 or fp32, and run the job again."
                raise JobError(Reason.BAD_EXPORT, message)
            raise JobError(Reason.NON_FINITE_LOSS, f"{name} is not finite in the export. Lower training.learningRate.")
        digests[name] = tensor.shape, tensor.dtype, zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digests


def _compare(file: Path, trained: Digests, found: Digests) -> None:
    if wrong := sorted(name for name in trained.keys() | found.keys() if trained.get(name) != found.get(name)):
        raise RuntimeError(f"{file.name} does not read back as the trained weights: {', '.join(wrong[:3])}")


def write_checked(file: Path, tensors: Tensors) -> None:
    """Writes one safetensors file, and checks that it reads back the same."""
    save_file(tensors, file, {"format": "pt"})
    _compare(file, _digests(tensors.items()), _digests(load_file(file).items()))


def _last_layers(sizes: list[int]) -> list[int]:
    """The number of each file's last layer, counting from 1."""
    ends, size = [], 0
    for number, layer_size in enumerate(sizes, 1):
        size += layer_size
        if size >= FILE_BYTES or number == len(sizes):
            ends.append(number)
            size = 0
    return ends


class ModelFiles:
    """Writes a model's weights, layer by layer, to numbered files with an index.

    `skeleton` is the model with no weights. Names and shapes on disk may differ from its own.

    A file's name holds the number of files, and an object cannot be renamed, so the layers' `sizes` come first.
    """

    def __init__(self, draft: Draft, skeleton: Any, sizes: list[int]) -> None:
        self._draft, self._skeleton, self._ends = draft, skeleton, _last_layers(sizes)
        self._pending: Tensors = {}
        self._trained: Digests = {}
        self._places: dict[str, str] = {}
        self._layers = self._bytes = 0

    def add(self, layer: Tensors) -> None:
        """Takes the next layer. It empties `layer`, so that the memory can be freed."""
        self._trained |= _digests(layer.items())
        converted = as_on_disk(self._skeleton, layer)
        layer.clear()
        while converted:
            name = next(iter(converted))
            # A conversion may give views of one tensor, which safetensors refuses.
            tensor = converted.pop(name)
            whole = tensor.is_contiguous() and tensor.nbytes > tensor.untyped_storage().nbytes() / 2
            self._pending[name] = tensor if whole else tensor.clone(memory_format=torch.contiguous_format)
            del tensor
        self._layers += 1
        if self._layers in self._ends:
            self._flush()

    def _flush(self) -> None:
        number, count = self._ends.index(self._layers) + 1, len(self._ends)
        file = self._draft.path / f"model{f'-{number:05}-of-{count:05}' * (count > 1)}.safetensors"
        save_file(self._pending, file, {"format": "pt"})
        self._places |= dict.fromkeys(self._pending, file.name)
        self._bytes += sum(tensor.nbytes for tensor in self._pending.values())
        self._pending = {}
        _compare(file, self._trained, _digests(as_in_memory(self._skeleton, load_file(file))))
        self._trained = {}
        # One flush of everything at the end could take longer than a stall.
        self._draft.add(file, read_back=True)

    def close(self) -> None:
        if len(self._ends) > 1:
            index = {"metadata": {"total_size": self._bytes}, "weight_map": self._places}
            text = json.dumps(index, indent=2, sort_keys=True) + "\n"
            (self._draft.path / "model.safetensors.index.json").write_text(text)
