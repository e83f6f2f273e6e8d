"""Where rotary scaling follows the length, each sequence gets the result that a fresh model gives it alone."""

import copy
import math
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from dpojob_api.spec.zero import Zero
from dpojob_trainer.data.example import Example
from dpojob_trainer.distributed.device import Device
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.generation.sampling import Sampler
from dpojob_trainer.kernels import attention
from dpojob_trainer.logprobs.packed import PackedPairs
from dpojob_trainer.logprobs.padded import PlainRows
from dpojob_trainer.logprobs.rope import RopeScaling, can_share_a_pass
from dpojob_trainer.model.load import prepare_model
from dpojob_trainer.zero.weights import Weights
from tests.support.manifests import PLAIN_TEXT
from tests.support.plain_loop import log_probabilities, read_pairs
from tests.support.ranks import SHARD_EVERYTHING, job_config, train
from tests.support.rope_models import LIMIT, MODELS, save

# Prompt, chosen and rejected: far above the limit, below it, at it, just past it, and on both sides in each order.
LENGTHS = [(20, 6, 3), (4, 2, 3), (9, 3, 3), (9, 4, 4), (8, 4, 5), (8, 9, 1), (14, 1, 2)]


def engine_of(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    prepare_model(model)
    job = job_config(folder, folder / "out", zero=Zero(stage=0).to_json())
    return Engine(job, model, Weights(), {}, Device(torch.device("cpu"), "fp32"))


def alone(model, prompt, answer):
    """The log-probability from a copy of the model, because dynamic scaling keeps state."""
    return log_probabilities(copy.deepcopy(model), [(len(prompt), [*prompt, *answer])]).item()


def tokens(chance, count):
    return [chance.randrange(2, 250) for _ in range(count)]


@pytest.mark.parametrize("name", MODELS)
def test_pair_has_the_logprobs_of_its_sequences_alone_whatever_shares_or_precedes_its_pass(tmp_path, name):
    chance, engine = random.Random(0), engine_of(save(tmp_path, name))
    pairs = [Example([5, 6, *tokens(chance, a - 2)], (tokens(chance, b), tokens(chance, c))) for a, b, c in LENGTHS]
    own = AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = torch.tensor(
        [[alone(own, pair.prompt, answer) for answer in (pair.chosen, pair.rejected)] for pair in pairs]
    )

    packed = PackedPairs(RopeScaling.of(engine.model))
    for computer, implementation in ((PlainRows(), "sdpa"), (packed, attention.NAME)):
        engine.model.set_attn_implementation(implementation)
        for rows in (range(7), [0], [6], [0], [2], [1, 2], [3, 6], [4], [5, 1]):
            found = computer.get_logprobs(engine, [pairs[row] for row in rows]).logps.view(-1, 2)
            torch.testing.assert_close(found.detach(), expected[list(rows)], atol=1e-4, rtol=0)
    for some in (pairs, pairs[4:5]):
        assert packed.layout(some).tokens == packed.cost(some)
    assert packed.layout(pairs[1:3]).tokens == packed.cost(pairs[1:3]) - 2


@pytest.mark.parametrize("name", ["longrope", "dynamic", "by-layer-type"])
def test_answer_is_drawn_from_the_logits_that_its_sequence_has_alone(tmp_path, name):
    """A token's logits come from a whole pass or, under dynamic scaling, from the cache, as in `generate`."""
    chance, engine = random.Random(0), engine_of(save(tmp_path, name))
    prompts, own = [tokens(chance, length) for length in (3, 9, 11, 19)], AutoModelForCausalLM.from_pretrained(tmp_path)
    with engine.evaluating():
        draws = Sampler(engine, 1.0, 250, range(20), bool).sample(prompts, range(8), 6)
    for number, draw in enumerate(draws):
        model, sequence, cache, expected = copy.deepcopy(own), list(prompts[number // 2]), None, 0
        for token in draw.ids:
            output = model(torch.tensor([sequence[-1:] if cache else sequence]), cache=cache, use_cache=True)
            expected += output.logits[0, -1].log_softmax(0)[token].item()
            sequence, cache = [*sequence, token], output.cache if name == "dynamic" else None
        assert draw.log_probability == pytest.approx(expected, abs=1e-4)
    assert len({len(draw.ids) for draw in draws}) > 1


def test_long_sequences_run_apart_where_the_rotary_module_is_of_an_unknown_kind(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save(tmp_path, "longrope"))
    assert can_share_a_pass(model, LIMIT + 1)
    model.model.rotary_emb = torch.nn.Identity()
    assert can_share_a_pass(model, LIMIT) and not can_share_a_pass(model, LIMIT + 1)


@pytest.mark.parametrize("name", ["longrope", "dynamic"])
def test_run_that_learns_nothing_has_a_loss_of_ln_2_in_every_epochs_batches(work, tmp_path, name):
    spec = {"model": {"source": str(save(tmp_path / "start", name))}, "zero": {"overrides": SHARD_EVERYTHING}}
    # Unset, maxLength would be the context that dynamic scaling is there to pass.
    spec["data"] = PLAIN_TEXT | {"maxLength": 64}
    spec["training"] = {"epochs": 2, "globalBatchSize": 8, "learningRate": 1e-12, "gradientCheckpointing": True}
    sides = [
        [len(ids) > LIMIT for ids in two] for _, *two in read_pairs(job_config(work, tmp_path, **spec), "train.jsonl")
    ]
    assert {sum(pair) for pair in sides} == {0, 1, 2}

    run = train(work, tmp_path, **spec)

    assert [line["loss"] for line in run.metrics("train")] == pytest.approx([math.log(2)] * 6, abs=1e-5)
    assert "; packed pairs" in run.log()
