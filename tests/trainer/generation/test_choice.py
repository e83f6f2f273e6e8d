"""A way to generate is used only if it gives what whole passes through the model's own code give."""

import copy
import gc
import weakref

import pytest
import torch

from dpojob_trainer.generation import fused_layers, projection
from dpojob_trainer.generation.choice import Batching, choose
from dpojob_trainer.generation.fused_layers import FusedLayers
from dpojob_trainer.generation.slots import SlotCache
from tests.support.families import load_family, save_family
from tests.support.generation import engine_of, tiny_model
from tests.support.rope_models import MODELS as SCALED


def chosen(engine):
    return choose(engine, range(2, 20), FusedLayers(engine.model), is_sharded=False)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_sound_model_gets_fused_layers_and_is_left_as_it_was(precision):
    engine = engine_of(tiny_model(), precision=precision)
    weights, random = copy.deepcopy(engine.model.state_dict()), torch.get_rng_state()
    forwards = [vars(module).get("forward") for module in engine.model.modules()]
    assert chosen(engine).note == "in a continuous batch, with fused layers"
    torch.testing.assert_close(engine.model.state_dict(), weights, atol=0, rtol=0)
    assert [vars(module).get("forward") for module in engine.model.modules()] == forwards
    assert torch.equal(torch.get_rng_state(), random)


def turn_the_other_way(monkeypatch):
    angles = fused_layers._by_halves
    monkeypatch.setattr(fused_layers, "_by_halves", lambda cos, sin: angles(cos, -sin))


def scale_adapters_twice(monkeypatch):
    adapter = projection._adapter
    monkeypatch.setattr(projection, "_adapter", lambda *given: [2 * thin for thin in adapter(*given)])


def fail_to_project(monkeypatch):
    monkeypatch.setattr(projection.Projection, "__call__", lambda *_: 1 / 0)


@pytest.mark.parametrize("fault", [turn_the_other_way, scale_adapters_twice, fail_to_project])
def test_models_own_layers_run_if_the_fused_ones_are_wrong_even_under_a_new_adapter(monkeypatch, fault):
    model = tiny_model()
    for name, param in model.named_parameters():
        param.data *= "lora_B" not in name
    fault(monkeypatch)
    choice = chosen(engine_of(model))
    assert (choice.batching, choice.fused) == (Batching.CONTINUOUS, None)
    assert "no fast kernel for its decoder layers" in choice.note


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_models_own_cache_is_used_if_the_slots_are_wrong(monkeypatch, precision):
    monkeypatch.setattr(SlotCache, "move", lambda *_: None)
    choice = chosen(engine_of(tiny_model(), precision=precision))
    assert choice.note == "in padded batches, because the model's result would change"


@pytest.mark.parametrize(("precision", "fuses"), [("fp32", False), ("bf16", True)])
def test_difference_in_one_trial_alone_is_put_down_to_rounding_only_in_16_bits(monkeypatch, precision, fuses):
    angles, signs = fused_layers._by_halves, iter([-1])
    monkeypatch.setattr(fused_layers, "_by_halves", lambda cos, sin: angles(cos, next(signs, 1) * sin))
    assert bool(chosen(engine_of(tiny_model(), precision=precision)).fused) == fuses


def test_job_that_does_not_pack_or_whose_rotary_embedding_is_scaled_gets_padded_batches():
    architecture, settings = SCALED["longrope"]
    plain, scaled = engine_of(tiny_model()), engine_of(tiny_model(architecture, **copy.deepcopy(settings)))
    plain.attention.use(None)
    assert chosen(plain).batching == chosen(scaled).batching == Batching.PADDED


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4"])
def test_model_that_compresses_or_shares_its_keys_keeps_its_own_cache(tmp_path, family):
    choice = chosen(engine_of(load_family(save_family(tmp_path, family))))
    assert choice.note == "in padded batches, because the model's own cache takes less memory"


@pytest.mark.parametrize("architecture", ["mistral", "gemma3_text", "gpt_neox"])
def test_sliding_windows_and_plain_caches_take_no_less_for_a_token_than_slots(architecture):
    assert chosen(engine_of(tiny_model(architecture, targets=None))).batching == Batching.CONTINUOUS


@pytest.mark.parametrize(("admits_it", "batching"), [(True, Batching.CONTINUOUS), (False, Batching.PADDED)])
def test_model_that_gives_logits_for_every_position_never_has_them_taken_for_the_last(admits_it, batching):
    engine = engine_of(tiny_model())
    forward = engine.model.forward

    def without(cache=None, position_ids=None, **inputs):
        return forward(cache=cache, position_ids=position_ids, **inputs)

    def ignoring(cache=None, position_ids=None, logits_to_keep=0, **inputs):
        return without(cache, position_ids, **inputs)

    engine.model.forward = without if admits_it else ignoring
    assert chosen(engine).batching == batching


def test_choice_does_not_keep_a_freed_model_or_its_copies_in_memory():
    engine = engine_of(tiny_model())
    choice, weight = chosen(engine), weakref.ref(engine.model.model.layers[0].mlp.up_proj.weight)
    choice.fused.block({}, 10**6)
    del engine
    gc.collect()
    assert weight() is None and not choice.fused._blocked
