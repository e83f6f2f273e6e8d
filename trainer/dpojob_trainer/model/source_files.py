"""A model's files, read by the tensors of the model and not by their own."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch

from dpojob_trainer.model.lora_merge import entries
from dpojob_trainer.model.stored import StoredWeights
from dpojob_trainer.model.transformers_patches import Conversion, Tensors, match_checkpoint, skeleton_of
from dpojob_trainer.runtime.ranks import Ranks
from dpojob_trainer.zero.shares import ReadSpan, spans_of
from dpojob_trainer.zero.slices import slice_span

_Place = tuple[Conversion, str, torch.Tensor]
"""What makes a tensor from the files, the name that it makes it under, and its header."""


class SourceFiles:
    """A model's folder, read by the tensors of the model that was built from it on the meta device."""

    def __init__(self, model: Any, folder: Path) -> None:
        tensors, self._stored = entries(model), StoredWeights(folder, model.dtype)
        self._places: dict[torch.Tensor, _Place] = {}
        self._twins: list[tuple[_Place, _Place]] = []
        for conversion in match_checkpoint(skeleton_of(model), self._stored.headers):
            for name, header in conversion.load(self._stored.headers).items():
                if name in tensors:
                    tensor, place = tensors[name].tensor, (conversion, name, header)
                    if tensor in self._places:
                        self._twins.append((self._places[tensor], place))
                    self._places[tensor] = place
        self._converted: Tensors = {}

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return tensor in self._places

    def __iter__(self) -> Iterator[torch.Tensor]:
        """The model's tensors that the files hold, layer by layer."""
        return iter(self._places)

    def shape(self, tensor: torch.Tensor) -> torch.Size:
        return self._places[tensor][2].shape

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """The values in their stored type. It is collective. They may share memory with the file."""
        conversion, name, _ = self._places[tensor]
        return self._whole(conversion, name)

    def _whole(self, conversion: Conversion, name: str) -> torch.Tensor:
        if name not in self._converted:
            self._converted.clear()
            self._converted = conversion.load({stored: self._stored.read(stored) for stored in conversion.patterns})
        return self._converted.pop(name)

    def _rows_of(self, conversion: Conversion, name: str, header: torch.Tensor) -> torch.Tensor | None:
        """Which of the stored tensors' rows, counted through them all, each row of the model's tensor is.

        It is None unless the conversion only moves whole rows, as one does that fuses experts or splits a projection.
        """
        stored = {source: self._stored.headers[source] for source in conversion.patterns}
        is_alike = all(
            self._stored.is_as_stored(source) and (part.dtype, part.shape[1:][-1:]) == (header.dtype, header.shape[-1:])
            for source, part in stored.items()
        )
        if not (is_alike and header.numel() and conversion.only_joins_or_splits(header.ndim - 1)):
            return None
        counts = [part.shape[:-1].numel() for part in stored.values()]
        numbers = zip(stored.items(), torch.arange(sum(counts), device="cpu").split(counts), strict=True)
        rows = conversion.load({source: own.view(*part.shape[:-1], 1) for (source, part), own in numbers})[name]
        return rows.reshape(-1) if rows.shape == (*header.shape[:-1], 1) else None

    def _read_rows(self, sources: list[str], rows: torch.Tensor, header: torch.Tensor, span: range) -> torch.Tensor:
        width, values = header.shape[-1], torch.empty(len(span), dtype=header.dtype, device="cpu")
        firsts = [0, *accumulate(self._stored.headers[source].numel() // width for source in sources)]
        # Neighbouring rows of one stored tensor are read at once.
        breaks = ((rows.diff() != 1) | torch.isin(rows[1:], rows.new_tensor(firsts))).nonzero().view(-1) + 1
        for first, end in pairwise([0, *breaks.tolist(), len(rows)]):
            start, stop = max(span.start, first * width), min(span.stop, end * width)
            if start < stop:
                number = bisect_right(firsts, row := int(rows[first])) - 1
                within = (row - firsts[number] - first) * width + start
                into = values[start - span.start : stop - span.start]
                self._stored.raw.fill(into, sources[number], within * values.itemsize)
        return values

    def open(self, tensor: torch.Tensor) -> ReadSpan:
        """A reader of the tensor's parts. Opening is collective, and reading is not.

        Where the parts can be found in the files, only those asked for are read. Otherwise each rank reads an equal
        share of the stored tensors, gathers the rest, and converts them whole.
        """
        return self._open(*self._places[tensor])

    def _open(self, conversion: Conversion, name: str, header: torch.Tensor) -> ReadSpan:
        if conversion.converter is None:
            return self._stored.open(min(conversion.patterns))
        if (rows := self._rows_of(conversion, name, header)) is not None:
            return partial(self._read_rows, list(conversion.patterns), rows, header)
        return spans_of(self._whole(conversion, name))

    def stored_apart(self, ranks: Ranks) -> tuple[str, str] | None:
        """Two names that the model ties, and for which the files hold different values, if there are any.

        It is collective, and each rank compares its own slices.
        """
        for first, second in self._twins:
            shape, span = first[2].shape, slice_span(first[2].shape)
            is_same = shape == second[2].shape and self._open(*first)(span).equal(self._open(*second)(span))
            if not all(ranks.all_gather(is_same)):
                return first[1], second[1]
        return None

    def unmap(self) -> None:
        """Lets go of the pages that were read, and of what was last converted."""
        self._converted.clear()
        self._stored.raw.unmap()

    def close(self) -> None:
        """Lets go of the files, and of what was last converted."""
        self._converted.clear()
        self._stored.raw.close()
