import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from dpojob_trainer.model.family import Family, auto_class_of
from dpojob_trainer.model.streaming import load_streamed
from dpojob_trainer.model.towers import language_modules
from dpojob_trainer.model.transformers_patches import skeleton_of
from tests.support.bare_ranks import folder_source, zero_config
from tests.support.families import load_family, save_family

TOWERS, PROJECTORS = ("vision_tower", "audio_tower", "visual"), ("multi_modal_projector", "embed_vision", "embed_audio")


def within(parts, name):
    return not set(parts).isdisjoint(name.split("."))


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5", "mistral3"])
def test_model_has_its_own_class_no_towers_and_frozen_projectors_and_reads_no_tower(tmp_path, name):
    whole = load_family(save_family(tmp_path / "whole", name))
    # Loading would fail on a tower's tensor of the wrong shape.
    file = save_family(tmp_path / "spoilt", name) / "model.safetensors"
    save_file({key: torch.ones(1) if within(TOWERS, key) else value for key, value in load_file(file).items()}, file)
    config = AutoConfig.from_pretrained(file.parent)
    family = Family(auto_class_of(config), config, trusted=False)
    model = load_streamed(family, folder_source(file.parent), config, zero_config(0), torch.float32)

    assert type(model) is type(whole)
    kept = [key for key in whole.state_dict() if not within(TOWERS, key)]
    for each in (model, skeleton_of(model), family.from_config(config, torch.float32)):
        assert list(each.state_dict()) == kept
    assert all(param.requires_grad != within(PROJECTORS, key) for key, param in model.named_parameters())
    assert list(language_modules(model)) == [
        key for key, _ in whole.named_modules() if not within(TOWERS + PROJECTORS, key)
    ]
    ids = torch.tensor([[3, 4, 5]])
    assert torch.equal(model(input_ids=ids).logits, whole(input_ids=ids).logits)
