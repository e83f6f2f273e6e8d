"""The parts of a model that serve images or audio: its towers, and their projectors. Training on text needs none."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest import mock

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel
from transformers.models.timm_wrapper.modeling_timm_wrapper import TimmWrapperModel

Place = tuple[type, str]
"""Where a tower is: the class of the module that holds it, and its name there."""

_OTHER_MODALITY = re.compile(r"(^|_)(vision|visual|image|video|audio|speech|protein|vqmodel|perceiver)(_|$)")


class AbsentTower(torch.nn.Module):
    """Stands where a tower would. It has no weights, and a model that calls it on text fails."""

    # Qwen2-Audio asks where its tower is, even with no audio to move there.
    device = torch.device("meta")

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *_inputs: Any, **_options: Any) -> NoReturn:
        raise RuntimeError(f"The model needs its {self.name}, and only text is given")


def tower_names(model: Any) -> list[str]:
    """The names of the outermost modules and parameters that are not the language model's.

    They are those beside a composite model's decoder and head, and any that is named after another modality.
    """
    decoder = model.get_decoder() if model.config.get_text_config() is not model.config else model
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()

    def search(module: torch.nn.Module, prefix: str, *, beside_decoder: bool) -> Iterator[str]:
        for name, _ in module.named_parameters(recurse=False) if beside_decoder else ():
            yield prefix + name
        for name, child in module.named_children():
            may_be_a_classifiers_head = module is model and head is None
            is_foreign = (beside_decoder and not may_be_a_classifiers_head) or _OTHER_MODALITY.search(name)
            if is_foreign and {decoder, embedding, head}.isdisjoint(child.modules()):
                yield prefix + name
            else:
                holds_decoder = beside_decoder and child is not decoder and decoder in child.modules()
                yield from search(child, f"{prefix}{name}.", beside_decoder=holds_decoder)

    return list(search(model, "", beside_decoder=decoder is not model))


def is_under(name: str, towers: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{tower}.") for tower in towers)


def language_modules(model: Any) -> dict[str, torch.nn.Module]:
    """`named_modules`, without the towers and the projectors."""
    towers = tower_names(model)
    return {name: module for name, module in model.named_modules() if not is_under(name, towers)}


def freeze_towers(model: Any) -> None:
    towers = tower_names(model)
    for name, parameter in model.named_parameters():
        if is_under(name, towers) and parameter is not model.get_input_embeddings().weight:
            parameter.requires_grad_(False)


def places_of_towers(model: Any) -> frozenset[Place]:
    """The towers that can be left out: those that are models of their own. Some families run a projector on text."""
    towers = tower_names(model)
    return frozenset(
        (type(parent), name)
        for prefix, parent in model.named_modules()
        for name, child in parent.named_children()
        if isinstance(child, PreTrainedModel | AbsentTower) and f"{prefix}.{name}".lstrip(".") in towers
    )


def places_left_out(model: Any) -> frozenset[Place]:
    return frozenset(
        (type(parent), name)
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, AbsentTower)
    )


@contextmanager
def leaving_out(places: Collection[Place]) -> Iterator[None]:
    """A model that is built inside it drops each of these towers as soon as it is made, before any weight is read."""

    def replace(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> Any:
        return AbsentTower(name) if child is not None and (type(parent), name) in places else None

    def hollow(tower: Any, config: Any, **_options: Any) -> None:
        PreTrainedModel.__init__(tower, config)

    # Some towers, such as Gemma 3n's, come from timm, which the trainer would need only to throw them away.
    with register_module_module_registration_hook(replace), mock.patch.object(TimmWrapperModel, "__init__", hollow):
        yield
