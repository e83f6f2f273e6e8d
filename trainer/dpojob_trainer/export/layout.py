"""Which of the model's tensors goes under each of the names that its source has."""

from dataclasses import dataclass, field
from typing import Any

import torch

from dpojob_trainer.export.tensorfiles import Tensors, compare, digests
from dpojob_trainer.model.lora_merge import Entry, entries, layer_of
from dpojob_trainer.model.transformers_patches import (
    Conversion,
    match_checkpoint,
    may_be_missing,
    saved_names,
    skeleton_of,
)


@dataclass(eq=False)
class Piece:
    """Tensors of the source, and the model's tensors that they became. Mostly it is one of each."""

    conversion: Conversion
    stored: Tensors
    """The source's, on the meta device. There are none for a tensor that the job has added."""
    entries: dict[str, Entry]
    size: int
    """The number of values."""

    @property
    def first(self) -> Entry:
        return next(iter(self.entries.values()))

    def as_stored(self, values: Tensors) -> Tensors:
        """The values of `entries`, under the source's names and in its layout."""
        saved = self.conversion.save(values, self.stored)
        if missing := self.conversion.patterns.keys() - saved.keys():
            raise RuntimeError(f"transformers cannot convert {self.conversion.target} back to {min(missing)}")
        return saved

    def as_stored_and_checked(self, values: Tensors) -> Tensors:
        """The same, once the result is known to load as those values. It may empty `values`."""
        if not self.conversion.converter:
            return self.as_stored(values)
        for name in values:
            values[name] = values[name].cpu()
        converted, saved = digests(values), self.as_stored(values)
        values.clear()
        compare("The source's layout", converted, digests(self.conversion.load(saved)))
        return saved


@dataclass
class Layer:
    """What goes into one file together."""

    pieces: list[Piece] = field(default_factory=list)
    carried: list[str] = field(default_factory=list)
    """The source's tensors that the model lacks, such as a tower's or those for multi-token prediction."""

    @property
    def names(self) -> list[str]:
        return [*(name for piece in self.pieces for name in piece.conversion.patterns), *self.carried]


def _added(skeleton: Any, held: dict[str, Entry], pieces: list[Piece]) -> list[str]:
    """The weights that the source lacks: a head that is no longer tied, or what transformers made up as it loaded."""
    covered = {entry.tensor for piece in pieces for entry in piece.entries.values()}
    tables = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    untied = tuple(f"{name}." for name, module in skeleton.named_modules() if module in tables)
    added = []
    for name in saved_names(skeleton):
        if name in held and isinstance(tensor := held[name].tensor, torch.nn.Parameter) and tensor not in covered:
            # Otherwise the source has it under a name that was taken for a tower's, and the export would be stale.
            if not name.startswith(untied) and not may_be_missing(skeleton, name):
                raise RuntimeError(f"The export cannot tell which of the source's tensors is {name}")
            covered.add(tensor)
            added.append(name)
    for name, other in skeleton.all_tied_weights_keys.items():
        if name in held and other in held and held[name].tensor is not held[other].tensor:
            raise RuntimeError(f"The config says that {name} is tied, and it is not")
    return added


def lay_out(model: Any, stored: Tensors) -> list[Layer]:
    """The export's layers. Together they have each of the source's tensors, `stored`, once."""
    skeleton, held = skeleton_of(model), entries(model)
    shapes = skeleton.state_dict()

    def piece_of(conversion: Conversion, names: list[str]) -> Piece:
        own = {name: stored[name] for name in conversion.patterns if name in stored}
        size = sum(shapes[name].numel() for name in names)
        return Piece(conversion, own, {name: held[name] for name in names}, size)

    pieces = [
        piece_of(conversion, list(conversion.load(stored)))
        for conversion in match_checkpoint(skeleton, stored)
        if conversion.target in held
    ]
    taken = {name for piece in pieces for name in piece.stored}
    pieces += [
        piece_of(Conversion(skeleton, name, None, {name: None}), [name]) for name in _added(skeleton, held, pieces)
    ]
    order = {name: number for number, name in enumerate(shapes)}
    layers: dict[str, Layer] = {}
    for piece in sorted(pieces, key=lambda piece: order[piece.conversion.target]):
        layers.setdefault(layer_of(piece.conversion.target), Layer()).pieces.append(piece)
    for name in sorted(stored.keys() - taken):
        layers.setdefault(layer_of(name), Layer()).carried.append(name)
    return list(layers.values())
