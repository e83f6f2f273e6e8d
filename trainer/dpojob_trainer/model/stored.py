"""The tensors in a model's folder, under the names that they have there. MXFP4 and FP8 come dequantized."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch

from dpojob_trainer.model.dequantize import unquantized_view
from dpojob_trainer.model.quantized_config import Quantization
from dpojob_trainer.model.raw_weights import RawWeights
from dpojob_trainer.model.split_experts import join, split_experts
from dpojob_trainer.zero.shares import ReadSpan, spans_of
from dpojob_trainer.zero.slices import rank_and_size


def _commonest_dtype(tensors: Iterable[torch.Tensor]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in filter(torch.is_floating_point, tensors):
        sizes[tensor.dtype] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.bfloat16)


class StoredWeights:
    """Reads a model's files. Making one reads only their headers.

    A quantized checkpoint reads as the unquantized one would, with no scales. Its weights are dequantized into `dtype`,
    or else into the type of its other weights. Give the model's type, so that they are rounded only once.
    """

    def __init__(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        self.raw = RawWeights(folder)
        stored = self.raw.headers
        view = unquantized_view(stored, Quantization(folder))
        self._quantized = {name: weight for name, weight in view.items() if weight}
        self._dtype = dtype or _commonest_dtype(stored[name] for name, weight in view.items() if not weight)
        tensors = {name: weight.empty(self._dtype, "meta") if weight else stored[name] for name, weight in view.items()}
        self._split = split_experts(folder, tensors)
        for name, parts in self._split.items():
            tensors[name] = join(parts, tensors.pop)
        self.headers = tensors
        """The tensors, on the meta device."""

    def is_as_stored(self, name: str) -> bool:
        """Whether the files hold this very tensor, so that any part of it can be read alone."""
        return name not in self._quantized and name not in self._split

    def read(self, name: str) -> torch.Tensor:
        """A whole tensor on the host. It is collective, and each rank reads an equal share of it.

        For a single rank, it may share memory with its file.
        """
        as_stored = self.raw.gathered if rank_and_size()[1] > 1 else self.raw.mapped

        def dense(name: str) -> torch.Tensor:
            if weight := self._quantized.get(name):
                return weight.dequantized(as_stored(weight.values), as_stored(weight.scales), self._dtype)
            return as_stored(name)

        return join(self._split[name], dense) if name in self._split else dense(name)

    def _read_span(self, name: str, span: range) -> torch.Tensor:
        values = torch.empty(len(span), dtype=self.headers[name].dtype, device="cpu")
        self.raw.fill(values, name, span.start * values.itemsize)
        return values

    def open(self, name: str) -> ReadSpan:
        """A reader of the tensor's parts. Opening is collective, and reading is not."""
        return partial(self._read_span, name) if self.is_as_stored(name) else spans_of(self.read(name))
