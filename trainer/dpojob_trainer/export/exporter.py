"""Writes `model/` and `adapter/`, with each rank writing its share. Each is read back before it counts."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.destination import claim, drafts
from dpojob_trainer.destination.drafts import Draft
from dpojob_trainer.destination.exports import EXPORT_MARKERS, INDEX, holds_weights
from dpojob_trainer.distributed.device import DTYPES
from dpojob_trainer.export.adapter_names import names_for_peft
from dpojob_trainer.export.files import write_files
from dpojob_trainer.export.layout import Layer, Piece, lay_out
from dpojob_trainer.export.small_files import small_files
from dpojob_trainer.export.source_tensors import SourceTensors
from dpojob_trainer.export.tensorfiles import Group, TensorFile, Tensors, check_finite, index_of, model_files
from dpojob_trainer.export.writer import WeightWriter
from dpojob_trainer.model import stochastic_rounding
from dpojob_trainer.model.loader import ModelLoader
from dpojob_trainer.model.lora_merge import Entry, factors_of, merged
from dpojob_trainer.model.nf4 import dense_shape, packing_of
from dpojob_trainer.model.policy import Policy
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.runtime.ranks import Ranks
from dpojob_trainer.storage.folder import Folder
from dpojob_trainer.zero.slices import slice_of, whole_shape
from dpojob_trainer.zero.weights import rounded_slice, write_rounded


def _one_of_each_kind(layers: list[Layer]) -> list[Layer]:
    return list({tuple(re.sub(r"\.\d+\.", ".", name) for name in layer.names): layer for layer in layers}.values())


class Exporter:
    """Gathers the policy's weights, merges its adapter, and writes them as the source has its own.

    What the model holds comes from memory, since that is what was evaluated. The rest comes from the source's files.
    """

    def __init__(
        self,
        job: JobConfig,
        policy: Policy,
        loader: ModelLoader,
        coordinator: Ranks,
        card: Callable[[str], str] | None = None,
    ) -> None:
        """Collective. `card` gives the model card of a part."""
        self._job, self._policy, self._coordinator = job, policy, coordinator
        self._leads, self._card = coordinator.rank == 0, card
        self.dtype = DTYPES.get(job.spec.output.dtype, policy.dtype)
        self._parts = [part for part in ("adapter", "model") if part in job.resolved.exports]
        self.writes_model = "model" in self._parts
        # A parameter's own name seeds its rounding, so it has one value under all the names that it is saved by.
        self._names = {parameter: name for name, parameter in policy.base.named_parameters()}
        self._trained = set(policy.trainable.values())
        self._adapter = (
            {name: Entry(tensor) for name, tensor in policy.adapter.tensors.items()} if policy.adapter else {}
        )
        self._layers: list[Layer] = []
        if self.writes_model:
            self._source = SourceTensors(loader.source, policy.dtype, self.dtype)
            self._layers = lay_out(policy.base, self._source.headers)
        self._files = small_files(loader, policy, self.dtype, self._parts) if self._leads else {}
        coordinator.barrier()

    def _dtype(self, entry: Entry) -> torch.dtype:
        """A tensor's type in the export.

        Buffers keep their type, and so does a weight that the model holds in fp32 on purpose.
        """
        if not isinstance(entry.tensor, torch.nn.Parameter):
            return entry.tensor.dtype
        return torch.float32 if entry.tensor in self._policy.wide else self.dtype

    def read_as(self, parameter: torch.Tensor) -> torch.dtype:
        """The type to read a parameter in.

        A 16-bit export starts from the values that were evaluated, and one in fp32 from the optimizer's.
        """
        return torch.float32 if self.dtype == torch.float32 or parameter in self._policy.wide else self._policy.dtype

    def _value(
        self, entry: Entry, stored: torch.Tensor | None = None, *, waits: bool = False
    ) -> Callable[[], torch.Tensor]:
        """Gathers a tensor, and returns what makes it as the export holds it. That needs no other rank, and runs once.

        `stored` is the source's tensor, where that has more digits. One that `waits` while others are gathered does so
        on the host, so that the device holds one at a time.
        """
        weights, tensor, dtype = self._policy.weights, entry.tensor, self._dtype(entry)
        if not isinstance(tensor, torch.nn.Parameter):
            return partial(weights.buffer, tensor)
        factors = factors_of(entry.lora) if entry.lora is not None else ()
        gathered = {parameter: weights.whole(parameter, self.read_as(parameter)) for parameter in (tensor, *factors)}
        device = gathered[tensor].device
        if waits:
            gathered = {parameter: whole.cpu() for parameter, whole in gathered.items()}

        def read(parameter: torch.Tensor) -> torch.Tensor:
            held = gathered.pop(parameter)
            held = held.to(device) if waits else held
            if stored is None or parameter is not tensor:
                return held
            # An adapter or a new token may have changed a weight that does not train.
            exact, narrow = stored.to(held.device, torch.float32).contiguous(), self._policy.dtype
            return exact if torch.equal(exact.to(narrow), held.to(narrow)) else held

        if entry.lora is not None:
            return partial(merged, entry, read, dtype, self._names[tensor])
        if tensor in self._trained:
            return lambda: stochastic_rounding.rounded(read(tensor), dtype, self._names[tensor])
        return lambda: read(tensor).to(self._header(entry, stored).dtype)

    def _header(self, entry: Entry, stored: torch.Tensor | None = None) -> torch.Tensor:
        """What `_value` will make, on the meta device."""
        is_frozen_weight = isinstance(entry.tensor, torch.nn.Parameter) and entry.tensor not in self._trained
        dtype = self._dtype(entry)
        if stored is not None and is_frozen_weight and entry.lora is None:
            dtype = self._source.exported_dtype(stored)
        return torch.empty(dense_shape(entry.tensor), dtype=dtype, device="meta")

    def _as_exported(self, entry: Entry, model_dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
        """What turns a dequantized weight into its exported value. It holds the adapter's factors itself."""
        name, weights, dtype = self._names[entry.tensor], self._policy.weights, self._dtype(entry)
        factors = factors_of(entry.lora) if entry.lora is not None else ()
        held = {factor: weights.whole(factor, self.read_as(factor)).cpu() for factor in factors}

        def convert(values: torch.Tensor) -> torch.Tensor:
            heartbeat.tick("the check of the export")

            def read(parameter: torch.Tensor) -> torch.Tensor:
                return held[parameter].to(values.device) if parameter in held else values.contiguous()

            exported = merged(entry, read, dtype, name) if held else read(entry.tensor).to(dtype)
            return stochastic_rounding.rounded(exported, model_dtype, f"{name} again")

        return convert

    def put_in_the_model(self) -> None:
        """Makes the model compute what its export would: `model/` if there is one. The engine must be released."""
        model = [entry for layer in self._layers for piece in layer.pieces for entry in piece.entries.values()]
        for entry in {entry.tensor: entry for entry in model or self._adapter.values()}.values():
            if packing := packing_of(entry.tensor):
                # There may be no room for the dense model, so each pass merges each weight as it comes to it.
                packing.change = self._as_exported(entry, packing.dtype)
            elif isinstance(tensor := entry.tensor, torch.nn.Parameter):
                value = self._value(entry)()
                # A model in bf16 cannot hold fp16's values, and rounding them to nearest would lose what they keep.
                if tensor not in self._policy.wide:
                    value = stochastic_rounding.rounded(value, tensor.dtype, f"{self._names[tensor]} again")
                write_rounded(tensor, slice_of(value))
            if entry.lora is not None:
                _, up = factors_of(entry.lora)
                write_rounded(up, torch.zeros_like(self._policy.weights.read(up)))

    def _bytes(self, layer: Layer) -> int:
        held = sum(piece.size * self._dtype(piece.first).itemsize for piece in layer.pieces)
        return held + sum(map(self._source.exported_bytes, layer.carried))

    def size(self) -> int:
        """The bytes of all the exported tensors."""
        adapter = (whole_shape(entry.tensor).numel() * self._dtype(entry).itemsize for entry in self._adapter.values())
        return sum(adapter) + sum(map(self._bytes, self._layers))

    def _check_master(self, name: str, parameter: torch.Tensor) -> None:
        """Checks that the optimizer's copy, which is exported, rounds to the model's, which gave the metrics."""
        if parameter in self._policy.weights.masters:
            used = rounded_slice(parameter)
            if not torch.equal(self._policy.weights.read(parameter).to(used), used) and not used.isnan().any():
                raise RuntimeError(f"The optimizer's copy of {name} is not the one that the model computes with")

    def _gather(self, entries: dict[str, Entry], stored: Tensors) -> Callable[[], Tensors]:
        makers = {}
        for name, entry in entries.items():
            self._check_master(name, entry.tensor)
            makers[name] = self._value(entry, stored.get(name), waits=self._coordinator.size > 1)

        def make() -> Tensors:
            tensors = {name: maker() for name, maker in makers.items()}
            for name, entry in entries.items():
                if isinstance(entry.tensor, torch.nn.Parameter):
                    check_finite(name, tensors[name])
            return tensors

        return make

    def _take_part(self, entries: dict[str, Entry]) -> None:
        """The collectives of `_gather`, for a rank that does not write the tensors."""
        for name, entry in entries.items():
            self._check_master(name, entry.tensor)
            self._value(entry)

    def _has_lost_digits(self, piece: Piece) -> bool:
        """Whether loading rounded weights that do not train, and the export has room for what was lost."""
        stored = next(iter(piece.stored.values()), None)
        if (
            stored is None
            or self._policy.dtype in (torch.float32, stored.dtype)
            or piece.first.tensor in self._policy.wide
        ):
            return False
        is_frozen = all(entry.tensor not in self._trained for entry in piece.entries.values())
        return is_frozen and self._source.exported_dtype(stored) != self._policy.dtype

    def _piece_group(self, piece: Piece) -> Group:
        def from_the_source(read: Callable[[str], torch.Tensor]) -> Tensors:
            is_needed = self._has_lost_digits(piece)
            return piece.conversion.load({name: read(name) for name in piece.stored}) if is_needed else {}

        def gather() -> Callable[[], Tensors]:
            make = self._gather(piece.entries, from_the_source(self._source.read))
            return lambda: piece.as_stored_and_checked(make())

        def take_part() -> None:
            for name in piece.stored if self._has_lost_digits(piece) else ():
                self._source.read(name)
            self._take_part(piece.entries)

        stored = from_the_source(piece.stored.__getitem__)
        headers = {name: self._header(entry, stored.get(name)) for name, entry in piece.entries.items()}
        return Group(piece.as_stored(headers), gather, take_part, is_converted=piece.conversion.converter is not None)

    def _carried_group(self, name: str) -> Group:
        source, read = self._source, partial(self._source.read, name)
        return Group({name: source.carried_header(name)}, lambda: partial(source.carried, name, read()), read)

    def _adapter_group(self, name: str, entry: Entry) -> Group:
        own = {name: entry}
        return Group({name: self._header(entry)}, partial(self._gather, own, {}), partial(self._take_part, own))

    def _model_files(self, *, sample: bool) -> dict[str, TensorFile]:
        # For a sample too, this reads all that the export will carry over, and notes its checksums.
        carried = {name: self._carried_group(name) for layer in self._layers for name in layer.carried}
        layers = _one_of_each_kind(self._layers) if sample else self._layers
        return model_files(
            [
                [*map(self._piece_group, layer.pieces), *(carried[name] for name in layer.carried if not sample)]
                for layer in layers
            ]
        )

    def _adapter_files(self) -> dict[str, TensorFile]:
        assert self._policy.adapter
        names = names_for_peft(self._policy.adapter)
        groups = [self._adapter_group(names[name], entry) for name, entry in self._adapter.items()]
        return {"adapter_model.safetensors": TensorFile(groups)}

    def _write_part(self, part: str, draft: Draft, *, sample: bool) -> None:
        files = self._model_files(sample=sample) if part == "model" else self._adapter_files()
        if self._leads:
            draft.clear(holds_weights)
            card = {"README.md": self._card(part).encode()} if self._card else {}
            index = {INDEX: index_of(files)} if len(files) > 1 else {}
            write_files(draft.path, self._files[part] | card | index)
        draft.checksums |= WeightWriter(draft.stretches, self._coordinator).write(files, sample=sample)
        if part == "model":
            self._source.close()
        if self._leads:
            if missing := sorted(files.keys() - draft.names()):
                problem = f"the first pod cannot see {part}/{missing[0]}, which another wrote"
                raise JobError(Reason.STORAGE_ERROR, f"output.destination: {problem}. Turn off any cache of listings.")
            for file in list(draft.path.iterdir()):
                draft.add(file, read_back=True)
        self._coordinator.barrier()

    def _write(self, destination: Folder, check: Callable[[], None], *, sample: bool) -> dict[str, int]:
        begun: dict[str, Draft] = {}
        with ExitStack() as unless_done:
            for part in self._parts:
                begun[part] = drafts.begin(self._job, destination / part, EXPORT_MARKERS[part])
                unless_done.callback(begun[part].close)
                self._write_part(part, begun[part], sample=sample)
            check()
            self._coordinator.barrier()
            if self._leads:
                for draft in begun.values():
                    draft.publish_over(holds_weights)
            else:
                unless_done.pop_all()
                for draft in begun.values():
                    draft.leave()
        self._coordinator.barrier()
        return {f"{part}/{name}": value for part, draft in begun.items() for name, value in draft.checksums.items()}

    def rehearse(self) -> None:
        """Does all that `export` does, for one layer of each kind. It writes little, and leaves nothing behind."""
        destination = claim.destination(self._job)
        trial = drafts.trial_folder(self._job, destination)
        self._write(trial, lambda: None, sample=True)
        self._coordinator.run_on_leader(lambda: destination.remove(trial.name))

    def export(self, destination: Folder, check: Callable[[], None] = lambda: None) -> dict[str, int]:
        """Writes the parts, and returns the files' checksums, which only rank 0 has all of.

        No part appears unless the collective `check` passes.
        """
        return self._write(destination, check, sample=False)
