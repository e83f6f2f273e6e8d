"""A model whose weights stay in their files, and are read a layer at a time. It serves one process with no engine."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict

from dpojob_trainer.model.lora_merge import entries, layer_of
from dpojob_trainer.model.transformers_patches import as_in_memory, skeleton_of
from dpojob_trainer.zero.slices import whole_shape
from dpojob_trainer.zero.weights import Weights


def _weight_files(folder: Path) -> list[Path]:
    """The files of weights that transformers would load."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / shard for shard in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
    return []


class SourceFiles:
    """A model's folder, read by the tensors of the model that was built from it on the meta device."""

    def __init__(self, model: Any, folder: Path) -> None:
        self._skeleton, tensors = skeleton_of(model), entries(model)
        shapes: dict[str, dict[str, torch.Tensor]] = {}
        self._files: dict[str, dict[Path, list[str]]] = {}
        for file in _weight_files(folder):
            for name, tensor in load_state_dict(file, map_location="meta").items():
                shapes.setdefault(layer_of(name), {})[name] = tensor
                self._files.setdefault(layer_of(name), {}).setdefault(file, []).append(name)
        self._places = {
            tensors[name].tensor: (layer, name)
            for layer, stored in shapes.items()
            for name, _ in as_in_memory(self._skeleton, stored)
        }
        self._open: dict[str, dict[str, torch.Tensor]] = {}

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return tensor in self._places

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        layer, name = self._places[tensor]
        if layer not in self._open:
            # Files are mapped, and the pages that were read stay in memory until the map goes.
            self._open.clear()
            stored: dict[str, torch.Tensor] = {}
            for file, names in self._files[layer].items():
                mapped = load_state_dict(file, disable_mmap=False)
                stored |= {name: mapped[name] for name in names}
            self._open[layer] = dict(as_in_memory(self._skeleton, stored))
        return self._open[layer][name].to(tensor.dtype, copy=True)


class WeightsOnDisk(Weights):
    """Weights that are read on demand. A value is the last that was written, or else the source's."""

    def __init__(self, source: SourceFiles) -> None:
        super().__init__()
        self._source = source
        self._values: dict[torch.Tensor, Callable[[], torch.Tensor]] = {}

    def whole(self, parameter: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        values = self._values[parameter]() if parameter in self._values else self._source.read(parameter)
        return values.view(whole_shape(parameter)).to(dtype or values.dtype)

    def buffer(self, buffer: torch.Tensor) -> torch.Tensor:
        return self.whole(buffer) if buffer in self._values or buffer in self._source else super().buffer(buffer)

    def write(self, parameter: torch.Tensor, part: torch.Tensor) -> None:
        self._values[parameter] = part.clone

    def write_buffer(self, buffer: torch.Tensor, value: torch.Tensor) -> None:
        self.write(buffer, value.to(buffer.dtype))

    def replace(self, parameter: torch.Tensor, compute: Callable[[Weights], torch.Tensor]) -> None:
        """Defers `compute`: it runs at each read, on the weights as they are now."""
        before = WeightsOnDisk(self._source)
        before._values = dict(self._values)
        self._values[parameter] = lambda: compute(before)

    def untied(self, parameter: torch.Tensor) -> torch.nn.Parameter:
        copy = torch.nn.Parameter(torch.empty_like(parameter))
        self.replace(copy, lambda before: before.whole(parameter))
        return copy

    def keep(self, parameter: torch.Tensor) -> None:
        """Does nothing, because no engine rounds these weights."""
