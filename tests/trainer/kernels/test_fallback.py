"""The start-up probe catches what no list of architectures could."""

import re

import pytest
import torch

from dpojob_trainer.kernels import attention, lora, rms_norm, rotary, swiglu
from dpojob_trainer.kernels.compare import compare_kernels
from dpojob_trainer.logprobs import choice
from tests.support import tiny
from tests.support.compare import METHODS, check
from tests.support.manifests import overlay


def know_no_obstacles(_rank):
    choice.known_obstacle = lambda _model: None


def refuse_packed_rows(_rank):
    attention.cpu_short.attend = attention.pairwise.attend = None


def spoil_five_kernels(rank):
    attend, project = attention.cpu_short.attend, lora.project
    attention.cpu_short.attend = lambda query, key, *rest: attend(query, key.detach(), *rest)
    # Right as a function, and not what this model computes.
    rms_norm.forward = lambda norm, given: rms_norm.normalize(given, norm.weight, 1.0)
    # No pass through the model shows this, because a new adapter's output is zero.
    lora.project = lambda *given: project(*given[:-1], 2 * given[-1])
    # It raises in the middle of a layer, which ZeRO-3 has then entered and never leaves.
    rotary.forward = lambda *_, **__: 1 / 0
    if rank == 1:
        swiglu._Gating.apply = None


@pytest.mark.parametrize(
    ("architecture", "tamper", "why"),
    [("lfm2", know_no_obstacles, "one answer would see another"), ("llama", refuse_packed_rows, "the model fails")],
)
def test_model_that_cannot_take_packed_pairs_trains_rightly_on_plain_rows(work, tmp_path, architecture, tamper, why):
    model = tiny.save_model(tmp_path / "start", architecture)
    spec = overlay(METHODS["all-weights"], {"model": {"source": str(model)}})
    run = check(work, tmp_path, spec, tamper=tamper)
    assert f"plain rows in place of packed pairs, because {why}" in run.log()


def test_job_trains_rightly_without_exactly_the_kernels_that_are_wrong(work, tmp_path):
    log = check(work, tmp_path, METHODS["lora"], tamper=spoil_five_kernels).log()
    reasons = dict(re.findall(r"no fast kernel for ([^,]+), because ([^;\n]+)", log))
    assert reasons.pop("LoRA").endswith("off the plain result")
    assert reasons == {
        "SwiGLU": "another rank saw a difference",
        "attention": "the model's result would change",
        "rotary embedding": "the model fails that way (ZeroDivisionError: division by zero)",
        "RMS norm": "the model's result would change",
    }
    assert "; packed pairs" in log


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_sound_kernels_pass_their_comparison_and_draw_no_random_numbers(dtype):
    before = torch.get_rng_state()
    found = compare_kernels(torch.device("cpu"), dtype)
    assert [comparison.problem for comparison in found] == [None] * 7
    assert torch.equal(torch.get_rng_state(), before)
