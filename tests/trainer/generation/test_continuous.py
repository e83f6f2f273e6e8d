"""A continuous batch stays full, and each answer in it is the one that the model gives alone."""

import copy
import functools
from contextlib import nullcontext

import pytest
import torch

from dpojob_trainer.generation import continuous as batching
from dpojob_trainer.generation.fused_layers import FusedLayers
from dpojob_trainer.generation.sampling import Sampler
from dpojob_trainer.generation.slots import SlotCache
from dpojob_trainer.kernels import onednn, tiled_mlp
from tests.support.generation import (
    PROMPTS,
    STOPS,
    TEMPERATURE,
    VOCABULARY,
    assert_drawn_from,
    continuous,
    engine_of,
    logps_of,
    tiny_model,
)

MOST = 12


def sample(engine, new_batch, fused=None, prompts=PROMPTS, anyone=bool, most=MOST, **options):
    sampler = Sampler(engine, TEMPERATURE, VOCABULARY, STOPS, anyone, new_batch=new_batch, **options)
    with engine.generating(), fused.in_the_model() if fused else nullcontext():
        return sampler.sample(prompts, range(2 * len(prompts)), most)


def passes_of(engine):
    """A list that gets each pass's tokens and rows of logits."""
    passes = []
    engine.model.register_forward_hook(
        lambda _model, _inputs, named, output: passes.append((named["input_ids"].numel(), output.logits.shape[1])),
        with_kwargs=True,
    )
    return passes


@pytest.mark.parametrize(
    ("architecture", "changes", "fuses"),
    [
        ("llama", {"targets": None}, True),
        ("llama", {"targets": ["k_proj", "up_proj", "lm_head"], "mlp_bias": True, "tie_word_embeddings": False}, True),
        ("qwen2", {}, True),
        ("qwen3", {}, True),
        ("mistral", {}, True),
        ("qwen3_moe", {"targets": ["q_proj", "v_proj"]}, True),
        ("gemma2", {"attn_implementation": "eager"}, False),
        ("gpt_neox", {}, False),
    ],
)
def test_answers_are_the_models_own_whatever_room_the_batch_has(architecture, changes, fuses):
    own = tiny_model(architecture, **changes)
    engine = engine_of(copy.deepcopy(own))
    fused = FusedLayers(engine.model)
    assert len(fused.layers) == 2 * fuses
    for layers, new_batch in ((None, continuous(150, 8)), (fused, continuous(150, 8)), (fused, continuous())):
        draws = sample(engine, new_batch, layers)
        assert_drawn_from(own, PROMPTS, draws, MOST)
    assert len({len(draw.ids) for draw in draws}) > 3


@pytest.mark.skipif(not onednn.can_block(torch.ones(1)), reason="needs x86")
def test_only_weights_that_never_change_are_copied_for_onednn_and_only_if_there_is_room():
    own = tiny_model("qwen2")
    engine = engine_of(copy.deepcopy(own))
    fused, trained = FusedLayers(engine.model), engine.model.model.layers[0].mlp.up_proj.weight
    fused.block({trained}, 1000)
    assert not fused._blocked
    fused.block({trained}, 10**6)
    assert len(fused._blocked) == 8
    for model in (own, engine.model):
        model.model.layers[0].mlp.up_proj.weight.data *= 2
        model.model.layers[1].self_attn.q_proj.lora_B["default"].weight.data *= 2
    assert_drawn_from(own, PROMPTS, sample(engine, continuous(), fused), MOST)


def test_long_prompts_go_through_the_mlp_in_tiles(monkeypatch):
    monkeypatch.setattr(tiled_mlp, "TILE", 16)
    own, rows = tiny_model(), []
    engine = engine_of(copy.deepcopy(own))
    engine.tile_mlps(True)
    mlp = engine.model.model.layers[0].mlp
    mlp.down_proj.register_forward_pre_hook(lambda _layer, given: rows.append(given[0].shape[-2]))
    draws = sample(engine, continuous(), FusedLayers(engine.model), PROMPTS[:1])
    assert rows == [16, len(PROMPTS[0]) - 16]
    assert_drawn_from(own, PROMPTS[:1], draws, MOST)


def test_waiting_prompt_starts_as_soon_as_two_answers_have_ended():
    engine, prompts = engine_of(tiny_model()), [[9 + number, 10, 11] for number in range(20)]
    passes = passes_of(engine)
    draws = sample(engine, continuous(6 * 16), prompts=prompts)

    waiting, live, expected = [len(draw.ids) for draw in draws], [], []
    while waiting or live:
        while waiting and len(live) <= 4:
            live += waiting.pop(0), waiting.pop(0)
        expected.append(len(live))
        live = [left - 1 for left in live if left > 1]
    assert [rows for _, rows in passes] == expected
    # Each prompt is read once, and each token but an answer's last.
    assert sum(tokens for tokens, _ in passes) == 3 * len(prompts) + sum(len(draw.ids) - 1 for draw in draws)


@pytest.fixture
def sizes(monkeypatch):
    """A list that gets the cache's slots and their length, each time it is laid out."""
    sizes, resize = [], SlotCache.resize
    monkeypatch.setattr(SlotCache, "resize", lambda cache, *size: sizes.append(size) or resize(cache, *size))
    return sizes


def test_cache_keeps_to_its_budget_and_takes_more_rows_once_a_long_prompt_has_ended(sizes):
    own, prompts = tiny_model(), [[*range(9, 60)], *([9, 10 + number] for number in range(8))]
    draws = sample(engine_of(copy.deepcopy(own)), continuous(128), prompts=prompts)
    assert sizes == [(2, 64), (8, 16)]
    assert_drawn_from(own, prompts, draws, MOST)


@pytest.mark.parametrize("cached_tokens", [1, 4 * 120_016])
def test_slots_that_grow_take_memory_for_the_answers_and_not_for_their_limit(monkeypatch, sizes, cached_tokens):
    monkeypatch.setattr(batching, "_LEAST_ROOM", 1)
    own, prompts = tiny_model(), [[*range(9 + number, 21 + number)] for number in range(4)]
    new_batch = functools.partial(continuous(cached_tokens), grows=True)
    draws = sample(engine_of(copy.deepcopy(own)), new_batch, prompts=prompts, most=120_000)
    longest, lengths = 12 + max(len(draw.ids) for draw in draws), [length for _, length in sizes]
    assert lengths[0] == 16 < lengths[-1] < 1.25 * longest + 16
    assert_drawn_from(own, prompts, draws, 120_000)


def test_what_prompts_begin_with_is_read_once():
    passes = passes_of(engine := engine_of(tiny_model()))
    sample(engine, continuous(), prompts=[[*range(9, 29), 30 + number, 40] for number in range(5)], most=1)
    assert passes == [(20 + 5 * 2, 10)]


@pytest.mark.parametrize("prompts", [[], PROMPTS[:1]])
def test_rank_with_nothing_left_to_do_joins_each_pass_of_the_others(prompts):
    passes = passes_of(engine := engine_of(tiny_model()))
    votes = iter([True] * 20 + [False])
    draws = sample(engine, continuous(), prompts=prompts, anyone=lambda _: next(votes))
    assert len(passes) == 21 and len(draws) == 2 * len(prompts)


def test_rehearsal_fills_every_slot_and_goes_on_to_the_many_rows_after_a_long_prompt(sizes):
    passes = passes_of(engine := engine_of(tiny_model()))
    sampler = Sampler(engine, 1, VOCABULARY, (), bool, new_batch=continuous(6 * 112, 3), rehearses=True)
    with engine.generating():
        sampler.sample([[9] * 100, *[[9, 10, 11]] * 4], range(10), 100)
    assert sizes == [(3, 208), (6, 112)]
    assert [rows for _, rows in passes] == [2, 2, 2, 4, 6, 6, 2, 2]


def test_update_too_small_for_a_bf16_weight_still_changes_the_probabilities():
    """The base weights of one layer cancel, so all that it gives is the update, which a merge would round away."""
    own = tiny_model(targets=["down_proj"], num_hidden_layers=1)
    mlp = own.model.layers[0].mlp
    with torch.no_grad():
        for projection in (mlp.gate_proj, mlp.up_proj):
            projection.weight[1::2] = projection.weight[::2]
        mlp.down_proj.weight[:, ::2], mlp.down_proj.weight[:, 1::2] = 128, -128
        mlp.down_proj.lora_B["default"].weight *= 0.24 / mlp.down_proj.get_delta_weight("default").abs().max()
        merged = mlp.down_proj.weight + mlp.down_proj.get_delta_weight("default")
        assert torch.equal(merged.bfloat16(), mlp.down_proj.weight.bfloat16())
    engine = engine_of(copy.deepcopy(own), precision="bf16")
    with engine.generating(), FusedLayers(engine.model).in_the_model():
        found = continuous()(engine, PROMPTS, 1, 1).advance([]).log_softmax(1)

    def expected():
        return torch.cat([logps_of(own, prompt, [0]) for prompt in PROMPTS])

    with_update = expected()
    mlp.down_proj.lora_B["default"].weight.data.zero_()
    assert (found - with_update).norm() < 0.1 * (found - expected()).norm()
