"""transformers still has the private names that the trainer uses."""

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.core_model_loading import WeightRenaming
from transformers.integrations import HfDeepSpeedConfig, is_deepspeed_zero3_enabled
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from dpojob_trainer.model import transformers_patches as patches
from tests.support import tiny
from tests.support.families import load_family, save_family


def test_zero3_is_hidden_only_inside():
    # The outer one leaves transformers as this test found it.
    with patches.unsharded():
        sharding = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})
        with patches.unsharded():
            assert not is_deepspeed_zero3_enabled()
        assert sharding.is_zero3() and is_deepspeed_zero3_enabled()


def test_attention_is_replaced_in_the_language_model_alone_and_each_config_gets_its_own_back(tmp_path):
    own = {"": "sdpa", "text_config": "eager", "vision_config": "sdpa", "audio_config": "eager"}
    model = load_family(save_family(tmp_path, "gemma4"), attn_implementation=own)

    def in_use():
        return {name: getattr(model.config, name, model.config)._attn_implementation for name in own}

    switch = patches.AttentionSwitch(model)
    switch.use("other")
    assert in_use() == own | {"": "other", "text_config": "other"}
    switch.use(None)
    assert in_use() == own


def test_tensor_keeps_its_name_where_a_renaming_would_lose_it(tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path))
    monkeypatch.setattr(patches, "conversions_of", lambda _: [WeightRenaming(r"\.norm\.", ".kv_norm.")])
    (conversion,) = patches.match_checkpoint(model, ["model.norm.weight"])
    assert conversion.target == "model.norm.weight"


def test_only_filled_cache_layers_are_recast_and_they_keep_their_keys():
    class Recast(DynamicLayer):
        pass

    cache, keys = DynamicCache(), torch.ones(1, 1, 3, 2)
    cache.update(keys, keys, 1)
    patches.recast_cache_layers(cache, Recast)
    assert [type(layer) for layer in cache.layers] == [DynamicLayer, Recast]
    assert torch.equal(cache.layers[1].keys, keys)


def test_experts_convert_to_the_tensors_of_save_pretrained_and_back(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, "mixtral"))
    skeleton, on_disk = patches.skeleton_of(model), load_file(tmp_path / "model.safetensors")
    in_memory = {name: model.state_dict()[name] for name in patches.saved_names(skeleton)}
    assert in_memory.keys() != on_disk.keys()
    torch.testing.assert_close(patches.as_on_disk(skeleton, dict(in_memory)), on_disk, atol=0, rtol=0)
    loaded = [conversion.load(on_disk) for conversion in patches.match_checkpoint(skeleton, on_disk)]
    torch.testing.assert_close({name: part[name] for part in loaded for name in part}, in_memory, atol=0, rtol=0)


def test_copy_of_llamas_norm_is_recognised_and_another_norm_is_not(tmp_path):
    for family, is_a_copy in (("qwen3", True), ("gemma2", False)):
        model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / family, family))
        assert patches.computes_like(model.model.norm, LlamaRMSNorm) == is_a_copy


def test_attention_calls_the_rotary_function_that_was_swapped_in_and_only_inside(tmp_path):
    model, calls = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path)), []
    layer, ids = model.model.layers[0].self_attn, torch.arange(3)[None]
    theirs = patches.rotary_function(layer)
    with patches.replacing_rotary_function(layer, lambda *inputs: calls.append("ours") or theirs(*inputs)):
        model(ids)
    model(ids)
    assert calls == ["ours"] * len(model.model.layers)
