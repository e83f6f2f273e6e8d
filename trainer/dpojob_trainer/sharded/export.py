"""Writes `model/` and `adapter/`, a layer at a time. Each is read back before it takes its name."""

import copy
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from dpojob_api.handoff import Handoff
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.files import flush_to_disk, publish
from dpojob_trainer.device import DTYPES
from dpojob_trainer.gang import Gang
from dpojob_trainer.model.policy import Policy
from dpojob_trainer.sharded.merge import Entry, entries, merged
from dpojob_trainer.sharded.slices import whole_shape
from dpojob_trainer.sharded.tensorfiles import ModelFiles, Tensors, write_checked
from dpojob_trainer.sharded.weights import rounded_slice
from dpojob_trainer.transformers_patches import saved_names, skeleton_of

Layer = dict[str, Entry]


def _by_layer(tensors: Layer) -> list[Layer]:
    """A layer ends at the first number in a name. Outside the layers, each module stands alone."""
    layers: dict[str, Layer] = {}
    for name, entry in tensors.items():
        numbered = re.match(r".*?\.\d+\.", name)
        layers.setdefault(numbered[0] if numbered else name.rpartition(".")[0], {})[name] = entry
    return list(layers.values())


def _one_of_each_kind(layers: list[Layer]) -> list[Layer]:
    return list({tuple(re.sub(r"\.\d+\.", ".", name) for name in it): it for it in layers}.values())


def _finish(folder: Path) -> None:
    # safetensors makes files that only their owner can read, and a serving pod is seldom the same user.
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "tokenizer_config.json", file)
    for path in folder.iterdir():
        flush_to_disk(path)


class Exporter:
    def __init__(self, job: Handoff, policy: Policy, tokenizer: Any, gang: Gang) -> None:
        self._job, self._policy, self._tokenizer, self._gang = job, policy, tokenizer, gang
        self._writes = gang.rank == 0
        self.dtype = DTYPES.get(job.spec.output.dtype, policy.dtype)
        self._skeleton = skeleton_of(policy.base)
        everything = entries(policy.base)
        contents = {
            "adapter": {name: Entry(it) for name, it in policy.adapter.tensors.items()} if policy.adapter else {},
            "model": {name: everything[name] for name in saved_names(self._skeleton)},
        }
        written = {it.tensor for it in contents["model"].values()}
        if lost := [name for name in self._skeleton.all_tied_weights_keys if everything[name].tensor not in written]:
            raise RuntimeError(f"The config says that {lost[0]} is tied, and it is not. The export would lack it")
        self._contents = {part: it for part, it in contents.items() if part in job.resolved.exports}

    def _dtype(self, entry: Entry) -> torch.dtype:
        """Buffers keep their type, and so does a weight that the model holds in fp32 on purpose."""
        if not isinstance(entry.tensor, torch.nn.Parameter):
            return entry.tensor.dtype
        return torch.float32 if entry.tensor in self._policy.wide else self.dtype

    def model_dtypes(self) -> dict[str, torch.dtype]:
        return {name: self._dtype(it) for name, it in self._contents.get("model", {}).items()}

    def size(self) -> int:
        everything = (entry for part in self._contents.values() for entry in part.values())
        return sum(whole_shape(it.tensor).numel() * self._dtype(it).itemsize for it in everything)

    def _check_master(self, name: str, parameter: torch.Tensor) -> None:
        """The export comes from the optimizer's copy, and the metrics came from the model's."""
        if parameter in self._policy.weights.masters:
            used = rounded_slice(parameter)
            if not torch.equal(self._policy.weights.read(parameter).to(used), used) and not used.isnan().any():
                raise RuntimeError(f"The optimizer's copy of {name} is not the one that the model computes with")

    def _gather(self, layer: Layer) -> Tensors:
        tensors = {}
        for name, entry in layer.items():
            self._check_master(name, entry.tensor)
            tensors[name] = merged(entry, self._policy.weights, self._dtype(entry))
            if self._writes:
                tensors[name] = tensors[name].cpu()
            else:
                tensors.clear()
        return tensors

    def _begin(self, part: str, folder: Path) -> None:
        """All but the weights. They come last, because save_pretrained deletes any that it finds."""
        folder.mkdir()
        self._tokenizer.save_pretrained(folder)
        if part == "model":
            self._policy.base.save_pretrained(folder, state_dict={})
            # That records the type that the model trained in.
            config = copy.deepcopy(self._policy.base.config)
            for it in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
                it.dtype = self.dtype
            config.save_pretrained(folder)
            # A model that also takes images cannot be served without these.
            for file in Path(self._policy.base.name_or_path).glob("*processor_config.json"):
                shutil.copyfile(file, folder / file.name)
        elif self._policy.adapter:
            self._policy.adapter.config.save_pretrained(folder)

    def _write_model(self, folder: Path, *, sample: bool) -> None:
        files, layers = ModelFiles(folder, self._skeleton), _by_layer(self._contents["model"])
        for layer in _one_of_each_kind(layers) if sample else layers:
            # The others wait for the disk here, and not in the next gather, which has a time limit.
            self._gang.wait_for_all()
            tensors = self._gather(layer)
            if self._writes:
                files.add(tensors)
        if self._writes:
            files.close()

    def _write_adapter(self, folder: Path) -> None:
        self._gang.wait_for_all()
        tensors = self._gather(self._contents["adapter"])
        if self._writes:
            write_checked(folder / "adapter_model.safetensors", tensors)

    @contextmanager
    def _drafts(self, *, sample: bool) -> Iterator[dict[str, Path]]:
        drafts = {part: claim.draft(self._job, self._job.destination / part) for part in self._contents}
        try:
            for part, folder in drafts.items():
                if self._writes:
                    self._begin(part, folder)
                if part == "model":
                    self._write_model(folder, sample=sample)
                else:
                    self._write_adapter(folder)
                if self._writes:
                    _finish(folder)
            yield drafts
        finally:
            if self._writes:
                for folder in drafts.values():
                    shutil.rmtree(folder, ignore_errors=True)
        self._gang.wait_for_all()

    def rehearse(self) -> None:
        """All that `export` does, for one layer of each kind, and nothing stays."""
        with self._drafts(sample=True):
            pass

    def export(self) -> None:
        with self._drafts(sample=False) as drafts:
            if self._writes:
                claim.check(self._job)
                for part, folder in drafts.items():
                    publish(folder, self._job.destination / part)
