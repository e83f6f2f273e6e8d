"""Builds a model with no weights, and fills it from its files a tensor at a time.

It ends with the model that `from_pretrained` would give. Unlike that, it has each rank read only its own share of each
tensor, and can convert the tensor on the way. Under ZeRO-3 that share is all that a rank keeps. On a lower stage the
ranks gather the rest from each other.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import GenerationConfig
from transformers.integrations import HfDeepSpeedConfig

from dpojob_api.schema import Json
from dpojob_trainer.model.family import Family
from dpojob_trainer.model.load import finish_loading, loading
from dpojob_trainer.model.raw_weights import weight_files
from dpojob_trainer.model.source import Source
from dpojob_trainer.model.source_files import SourceFiles
from dpojob_trainer.model.transformers_patches import (
    initialize_again,
    kept_in_fp32,
    may_be_missing,
    on_meta,
    unsharded,
)
from dpojob_trainer.zero.patches import shard_without_broadcast
from dpojob_trainer.zero.shares import ReadSpan, all_shares, own_share, spans_of

Convert = Callable[[ReadSpan, str], torch.nn.Parameter]
"""Makes a whole parameter on the named device from a stored tensor. It is collective."""


@contextmanager
def _only_parameters_on_meta() -> Iterator[None]:
    """For a model's own code, which may compute a buffer as the model is built and never again."""

    def emptied(_module: torch.nn.Module, _name: str, parameter: torch.nn.Parameter) -> Any:
        return parameter if parameter.is_meta else _like(parameter, parameter.detach().to("meta"))

    device = torch.device(get_accelerator().current_device_name())
    with unsharded(), device, register_module_parameter_registration_hook(emptied):
        yield


def _places(model: Any) -> dict[torch.Tensor, list[tuple[torch.nn.Module, str]]]:
    """The modules that hold each tensor, and its name in each. A tied tensor has several."""
    places: dict[torch.Tensor, list[tuple[torch.nn.Module, str]]] = {}
    for module in model.modules():
        for named in (module.named_parameters, module.named_buffers):
            for name, tensor in named(recurse=False, remove_duplicate=False):
                places.setdefault(tensor, []).append((module, name))
    return places


def _put(values: torch.Tensor, places: list[tuple[torch.nn.Module, str]]) -> None:
    for module, name in places:
        setattr(module, name, values)


def _like(old: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(values, old.requires_grad) if isinstance(old, torch.nn.Parameter) else values


def _generation_config(source: Source) -> Any:
    try:
        return GenerationConfig.from_pretrained(source.folder)
    except OSError:
        return GenerationConfig.from_pretrained(source.folder, config_file_name="config.json", _from_model_config=True)


def _check_complete(model: Any, source: Source, files: SourceFiles, noun: str, brought: Collection[str]) -> None:
    needed = model.state_dict(keep_vars=True)
    absent = (name for name, tensor in needed.items() if tensor not in files and name not in brought)
    missing = sorted(name for name in absent if not may_be_missing(model, name))
    if missing:
        raise source.error(f"lacks {len(missing)} weights of {noun}, such as {missing[0]}.")
    for name, tensor in needed.items():
        if tensor in files and files.shape(tensor) != tensor.shape:
            stored, wanted = list(files.shape(tensor)), list(tensor.shape)
            raise source.error(f"has weights that do not fit its config: {name} has the shape {stored}, not {wanted}.")


def _match_to_source(model: Any, source: Source, dtype: torch.dtype) -> SourceFiles:
    """Finds the files' tensors for a model from `from_config` on the meta device, and reads no weight.

    The model gets all else that loading gives it: the types of its tensors, its generation config and its name.
    """
    places = _places(model)
    for tensor in kept_in_fp32(model, dtype):
        _put(_like(tensor, tensor.detach().float()), places[tensor])
    with loading(source, "weights"):
        if not weight_files(source.folder):
            raise FileNotFoundError("there is no model.safetensors or pytorch_model.bin, and no index of either")
        files = SourceFiles(model, source.folder)
        if model.can_generate():
            model.generation_config = _generation_config(source)
    model.name_or_path = model.config.name_or_path = str(source.folder)
    model.eval()
    return files


def _compute_what_is_not_stored(model: Any, files: SourceFiles) -> None:
    """Rotary frequencies, for example. The stored tensors are still on the meta device, so they cost nothing."""
    for tensor, places in _places(model).items():
        if tensor.is_meta and tensor not in files:
            _put(_like(tensor, torch.zeros_like(tensor, device="cpu")), places)
    initialize_again(model, but=files)


def _fill(
    model: Any,
    files: SourceFiles,
    deepspeed_config: Json,
    dtype: torch.dtype,
    converters: Mapping[torch.Tensor, Convert],
) -> None:
    """Gives a model on the meta device its values, on this rank's device. It is collective."""
    device, settings = get_accelerator().current_device_name(), deepspeed_config["zero_optimization"]
    zero = None
    if settings["stage"] == 3:
        zero = deepspeed.zero.Init(module=torch.nn.Module(), config_dict_or_path=deepspeed_config)
    _compute_what_is_not_stored(model, files)
    places = _places(model)
    # As in `zero.Init`. ZeRO-3 can hold a second type only if it does not offload.
    offloads = settings.get("offload_param", {}).get("device", "none") != "none"
    wide = set() if offloads else kept_in_fp32(model, dtype)
    # The embedding and the head come first. ZeRO-3 holds each whole for a moment, and there is most room now.
    table = model.get_input_embeddings().weight.shape
    for old in [
        *(tensor for tensor in places if tensor not in files),
        *sorted(files, key=lambda tensor: tensor.shape != table),
    ]:
        shards = zero is not None and isinstance(old, torch.nn.Parameter)
        new_dtype = dtype if shards and old.is_floating_point() and old not in wide else old.dtype
        if old not in files:
            new = _like(old, old.detach().to(device, new_dtype, copy=True).contiguous())
            if shards:
                # Each rank has drawn first values of its own.
                dist.broadcast(new.data, 0)
            new = converters[old](spans_of(new.detach()), device) if old in converters else new
        elif old in converters:
            new = converters[old](files.open(old), device)
        else:
            new = _like(old, (own_share if shards else all_shares)(files.open(old), old.shape, new_dtype, device))
        if shards:
            shard_without_broadcast(zero, new)
        _put(new, places[old])
    files.close()


def load_streamed(
    family: Family,
    source: Source,
    config: Any,
    deepspeed_config: Json | None,
    dtype: torch.dtype,
    converters_for: Callable[[Any, torch.dtype], Mapping[torch.Tensor, Convert]] | None = None,
    *,
    noun: str = "a causal language model",
    brought: Collection[str] = (),
) -> Any:
    """The model, with no weight missing and with dropout off.

    With no DeepSpeed configuration, it stays on the meta device and no weight is read. `converters_for` is given the
    model on the meta device, and picks tensors to convert. The files may lack the tensors named in `brought`, which an
    adapter will give.
    """
    with loading(source, "a config"), _only_parameters_on_meta() if source.trusted and deepspeed_config else on_meta():
        model = family.from_config(config, dtype)
    files = _match_to_source(model, source, dtype)
    _check_complete(model, source, files, noun, brought)
    # transformers and TRL look for this object, through a weak reference, to learn that ZeRO-3 is on.
    sharding = deepspeed_config and HfDeepSpeedConfig(deepspeed_config)
    if deepspeed_config:
        converters = converters_for(model, dtype) if converters_for else {}
        with loading(source, "weights"):
            _fill(model, files, deepspeed_config, dtype, converters)
    finish_loading(model, source, sharding)
    return model
