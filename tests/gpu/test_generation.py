"""Generation on the device takes its fastest way, and gives the probabilities of the model on the CPU."""

import copy

import pytest
import torch

from dpojob_trainer.generation.choice import choose
from dpojob_trainer.generation.fused_layers import FusedLayers
from dpojob_trainer.generation.sampling import Sampler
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

MOST = 8


@pytest.mark.parametrize(
    ("architecture", "changes", "precision"),
    [
        ("qwen2", {}, "fp32"),
        ("qwen2", {"targets": None}, "bf16"),
        ("qwen3", {}, "bf16"),
        ("mistral", {"targets": None}, "fp16"),
        ("gemma3_text", {"targets": None}, "bf16"),
    ],
)
def test_continuous_batch_gives_the_probabilities_of_the_model_on_the_cpu(architecture, changes, precision):
    own = tiny_model(architecture, **changes)
    engine = engine_of(copy.deepcopy(own), "cuda", precision)
    choice = choose(engine, range(2, 20), FusedLayers(engine.model), is_sharded=False)
    assert choice.note == "in a continuous batch" + ", with fused layers" * (architecture != "gemma3_text")

    sampler = Sampler(engine, TEMPERATURE, VOCABULARY, STOPS, bool, new_batch=continuous(200, 25))
    with engine.generating(), choice.layers():
        draws = sampler.sample(PROMPTS, range(2 * len(PROMPTS)), MOST)

    if precision == "fp32":
        assert_drawn_from(own, PROMPTS, draws, MOST, "cuda")
    for number, draw in enumerate(draws):
        expected = logps_of(own, PROMPTS[number // 2], draw.ids).gather(1, torch.tensor(draw.ids)[:, None]).sum()
        assert draw.log_probability == pytest.approx(float(expected), abs=0.06 * len(draw.ids))
