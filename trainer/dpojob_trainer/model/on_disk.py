"""A model whose weights stay in their files, and are read one at a time. It serves one process with no engine."""

from collections.abc import Callable

import torch

from dpojob_trainer.model.source_files import SourceFiles
from dpojob_trainer.zero.slices import whole_shape
from dpojob_trainer.zero.weights import Weights


class WeightsOnDisk(Weights):
    """Weights that are read on demand. A value is the last that was written, or else the source's."""

    def __init__(self, source: SourceFiles) -> None:
        super().__init__()
        self._source = source
        self._values: dict[torch.Tensor, Callable[[], torch.Tensor]] = {}

    def _stored(self, parameter: torch.Tensor) -> torch.Tensor:
        values = self._source.whole(parameter).to(parameter.dtype, memory_format=torch.contiguous_format, copy=True)
        self._source.unmap()
        return values

    def whole(self, parameter: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        values = self._values[parameter]() if parameter in self._values else self._stored(parameter)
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
