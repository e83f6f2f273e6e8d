"""Masks and any number of completions, against one plain forward pass for each completion."""

import random

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from dpojob_api.spec.loss import Loss
from dpojob_api.spec.zero import Zero
from dpojob_trainer.data.example import Example
from dpojob_trainer.distributed.device import Device
from dpojob_trainer.distributed.parallel_dims import ParallelDims
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.kernels import attention
from dpojob_trainer.logprobs.choice import choose_computer
from dpojob_trainer.logprobs.packed import PackedPairs
from dpojob_trainer.logprobs.padded import PlainRows
from dpojob_trainer.logprobs.rope import RopeScaling
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.model.load import prepare_model
from dpojob_trainer.objectives.base import LossInputs
from dpojob_trainer.objectives.preference import Preference
from dpojob_trainer.zero.weights import Weights
from tests.support import rope_models, tiny
from tests.support.ranks import job_config

# A prompt and three completions. In the last two, the first and the last are on one side of the rotary limit.
LENGTHS = [(4, 2, 3, 5), (20, 6, 1, 3), (8, 9, 2, 7), (8, 3, 6, 4)]


@pytest.fixture(scope="module", params=["llama", "mistral", "longrope"])
def folder(request, tmp_path_factory):
    """Plain attention, a sliding window, and a rotary embedding that follows the length."""
    save = rope_models.save if request.param in rope_models.MODELS else tiny.save_model
    return save(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture
def engine(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    prepare_model(model)
    job = job_config(folder, folder / "out", zero=Zero(stage=0).to_json())
    return Engine(job, model, Weights(), {}, Device(torch.device("cpu"), "fp32"))


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def make_examples(count, masked):
    chance, examples = random.Random(0), []
    for prompt, *lengths in LENGTHS:
        rest, *completions = (chance.choices(range(2, 250), k=length) for length in (prompt - 2, *lengths[:count]))
        masks = [[chance.random() < 0.6 for _ in completion] for completion in completions]
        examples.append(Example([5, 6, *rest], tuple(completions), masks=tuple(masks) if masked else ()))
    return examples


def one_by_one(model, examples):
    def logp(prompt, completion, mask):
        logps = model(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        return sum(logps[at, token] * (mask is None or mask[at]) for at, token in enumerate(completion))

    return torch.stack([torch.stack([logp(each.prompt, *both) for both in each.with_masks()]) for each in examples])


def computers(engine):
    for computer, implementation in (
        (PlainRows(), "sdpa"),
        (PackedPairs(RopeScaling.of(engine.model)), attention.NAME),
    ):
        engine.model.set_attn_implementation(implementation)
        yield computer


@pytest.mark.parametrize("head_trains", [False, True], ids=["our-head", "trls-head"])
@pytest.mark.parametrize(("count", "masked"), [(1, False), (1, True), (2, True), (3, False), (3, True)])
def test_logprobs_and_gradients_are_those_of_each_completion_alone(folder, engine, count, masked, head_trains):
    examples, own = make_examples(count, masked), AutoModelForCausalLM.from_pretrained(folder)
    direction = torch.randn(len(examples), count, generator=torch.Generator().manual_seed(0))

    def with_gradients(model, compute):
        model.get_output_embeddings().requires_grad_(head_trains)
        logps, trained = compute(), [param for param in model.parameters() if param.requires_grad]
        return logps, torch.autograd.grad(logps, trained, direction)

    expected = with_gradients(own, lambda: one_by_one(own, examples))
    for computer in computers(engine):
        found = with_gradients(engine.model, lambda: computer.get_logprobs(engine, examples).logps.view(-1, count))  # noqa: B023
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def test_micro_batch_with_no_scored_token_gives_zeros_and_still_runs_backward(engine):
    example = Example([5, 6], ([7, 8], [9]), masks=([False, False], [False]))
    for computer in computers(engine):
        logps = computer.get_logprobs(engine, [example]).logps
        gradients = torch.autograd.grad(logps.sum(), list(engine.model.parameters()))
        assert logps.tolist() == [0, 0] and not any(gradient.any() for gradient in gradients)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("count", [1, 3])
def test_probe_accepts_packing_and_the_runner_gives_a_column_for_each_completion(folder, engine, count):
    examples = make_examples(count, masked=True)
    computer, line = choose_computer(engine, examples, ParallelDims(), packing=True)
    assert isinstance(computer, PackedPairs) and "no fast kernel" not in line

    runner = ModelRunner(engine, computer, budget=40)
    expected = one_by_one(AutoModelForCausalLM.from_pretrained(folder), examples).detach()
    torch.testing.assert_close(runner.get_logprobs(examples, [[2, 0, 3], [1]]), expected, atol=2e-4, rtol=0)


def test_losses_divide_by_the_scored_tokens_and_never_by_zero():
    pair = Example([1], ([2, 3, 4], [5, 6]), masks=([True, False, True], [False, False]))
    loss = Loss(type="sigmoid_norm", beta=1.0)
    inputs = LossInputs.of([pair], torch.tensor([[-3.0, 0.0]]), torch.tensor([[-7.0, 0.0]]))
    assert Preference(loss).loss(inputs) == pytest.approx(-torch.tensor(4 / 2).sigmoid().log())
