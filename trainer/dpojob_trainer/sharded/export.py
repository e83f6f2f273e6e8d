"""Writes `model/` and `adapter/`. Each is read back before it takes its name."""

import copy
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from dpojob_api.failures import JobError, Reason
from dpojob_api.handoff import Handoff
from dpojob_trainer.device import DTYPES
from dpojob_trainer.model.load import base_of
from dpojob_trainer.sharded.gather import Weights, gather_adapter, gather_model


def _check(folder: Path, weights: Weights) -> None:
    """Names and shapes on disk may differ from those in memory, so the two are also compared as a whole."""
    on_disk = 0
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as saved:
            for name in saved.keys():  # noqa: SIM118
                tensor = saved.get_tensor(name)
                on_disk += tensor.numel()
                if not tensor.isfinite().all():
                    message = f"{name} is not finite in the export. Lower training.learningRate, or widen output.dtype."
                    raise JobError(Reason.NON_FINITE_LOSS, message)
                if name in weights and not torch.equal(tensor, weights[name]):
                    raise RuntimeError(f"{name} in {file} differs from the trained weight")
    expected = sum({id(it): it.numel() for it in weights.values()}.values())
    if on_disk != expected or not all(it.numel() for it in weights.values()):
        raise RuntimeError(f"{folder} holds {on_disk:,} numbers, and the trained weights have {expected:,}")


def _save_model(model: Any, weights: Weights, dtype: torch.dtype, folder: Path) -> None:
    model.save_pretrained(folder, state_dict=dict(weights), max_shard_size="5GB")
    # save_pretrained records the type that the model trained in.
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    config.save_pretrained(folder)


def export(job: Handoff, model: Any, tokenizer: Any, trained_as: torch.dtype, *, writes: bool) -> None:
    dtype = DTYPES.get(job.spec.output.dtype, trained_as)
    # Every collective comes before the first write, so that no rank waits in one for a disk.
    gathered = {
        part: gather_model(base_of(model), dtype, keep=writes)
        if part == "model"
        else gather_adapter(model, dtype, keep=writes)
        for part in job.resolved.exports
    }
    if not writes:
        return
    drafts = {part: job.destination / f".{part}.partial" for part in gathered}
    try:
        for part, folder in drafts.items():
            shutil.rmtree(folder, ignore_errors=True)
            if part == "model":
                _save_model(base_of(model), gathered[part], dtype, folder)
            else:
                model.save_pretrained(folder, state_dict=dict(gathered[part]), save_embedding_layers=False)
            tokenizer.save_pretrained(folder)
            _check(folder, gathered[part])
            # safetensors makes files that only their owner can read, and a serving pod is seldom the same user.
            for file in folder.glob("*.safetensors"):
                shutil.copymode(folder / "tokenizer_config.json", file)
        for part, folder in drafts.items():
            folder.rename(job.destination / part)
    finally:
        for folder in drafts.values():
            shutil.rmtree(folder, ignore_errors=True)
