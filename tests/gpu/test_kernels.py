"""Each fast kernel on the device, against its definition in fp32. On a real GPU the sizes are a 7B model's."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from dpojob_trainer.kernels import lm_head, rotary, swiglu
from dpojob_trainer.kernels.attention import varlen
from dpojob_trainer.kernels.compare import compare_kernels
from tests.support import simulated_gpu
from tests.support.attention_oracle import LAYOUT, MIXED_LAYOUT, assert_by_definition

# No size is a multiple of a kernel's block.
TOKENS, WIDTH, INTERMEDIATE, WORDS = (13, 32, 333, 9001) if simulated_gpu.is_active() else (2001, 3584, 18944, 152064)
ERROR = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
every_precision = pytest.mark.parametrize("dtype", ERROR)


def draw(dtype, *shape, spread=1.0):
    return (spread * torch.randn(*shape, device="cuda")).to(dtype)


def assert_same(fast, plain, trained, frozen=()):
    results, direction = [], None
    for code, dtype in ((fast, trained[0].dtype), (plain, torch.float32)):
        inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in trained]
        output = code(*inputs, *(tensor.to(dtype) for tensor in frozen))
        direction = torch.randn_like(output) if direction is None else direction
        results.append((output, *torch.autograd.grad(output, inputs, direction.to(output.dtype))))
    for ours, theirs in zip(*results, strict=True):
        assert float((ours.detach() - theirs.detach()).norm() / theirs.detach().norm()) < ERROR[trained[0].dtype]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@every_precision
def test_every_kernel_passes_the_comparison_that_a_job_makes(dtype, record_property):
    found = compare_kernels(torch.device("cuda"), dtype)
    for comparison in found:
        record_property(comparison.name, json.dumps(comparison.error))
    assert {comparison.name: comparison.problem for comparison in found if comparison.problem} == {}


@pytest.mark.parametrize(("layout", "window"), [(LAYOUT, None), (LAYOUT, 3), (LAYOUT, 600), (MIXED_LAYOUT, None)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_variable_length_attention_runs_and_matches_a_dense_mask(monkeypatch, layout, window, dtype):
    kernel, calls = varlen.varlen_attn, []
    monkeypatch.setattr(varlen, "varlen_attn", lambda *given, **options: calls.append(1) or kernel(*given, **options))
    assert_by_definition(layout, window, device="cuda", dtype=dtype, atol=0.06, rtol=0.03)
    assert calls == [1]


@every_precision
def test_swiglu_matches_its_definition(dtype):
    gate, up = draw(dtype, 1, TOKENS, 2 * INTERMEDIATE, spread=4).chunk(2, -1)
    assert_same(swiglu.gated, lambda gate, up: F.silu(gate) * up, [gate, up])


@every_precision
@pytest.mark.parametrize(("rows", "tokens", "angle_rows", "size"), [(1, TOKENS, 1, 128), (3, 5, 1, 80), (3, 1, 3, 8)])
def test_rotation_matches_llamas(dtype, rows, tokens, angle_rows, size):
    query, key = draw(dtype, rows, tokens, 7, size).transpose(1, 2), draw(dtype, rows, 2, tokens, size)
    assert_same(
        lambda *inputs: torch.cat(rotary.rotate(*inputs), 1),
        lambda *inputs: torch.cat(apply_rotary_pos_emb(*inputs), 1),
        [query, key],
        [draw(dtype, angle_rows, tokens, size) for _ in range(2)],
    )


@every_precision
@pytest.mark.parametrize("spread", [0.01, 2])
def test_frozen_head_matches_the_log_softmax_without_trls_kernel(monkeypatch, dtype, spread):
    """At the small spread every word is about equally likely, and a probability is too small for fp16."""
    monkeypatch.setattr(lm_head.ChunkedLogProbFunction, "apply", None)
    monkeypatch.setattr(lm_head, "GPU_LOGITS", WORDS * (TOKENS // 2))
    hidden, weight = draw(dtype, TOKENS, WIDTH, spread=spread), draw(dtype, WORDS, WIDTH, spread=WIDTH**-0.5)
    labels = torch.cat([torch.randint(WORDS, (TOKENS - 2,)), torch.tensor([0, WORDS - 1])]).cuda()

    def plain(hidden, weight):
        return -F.cross_entropy(hidden @ weight.T, labels, reduction="none")

    assert_same(lambda *inputs: lm_head.log_probabilities(*inputs, labels), plain, [hidden], [weight])
    with torch.no_grad():
        without_gradient = lm_head.log_probabilities(hidden, weight, labels)
    assert torch.equal(without_gradient, lm_head.log_probabilities(hidden.requires_grad_(), weight, labels))


def test_triton_kernels_compile_for_real_gpus(tmp_path):
    from tests.gpu import triton_compile

    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    compiled = subprocess.check_output([sys.executable, "-m", "tests.gpu.triton_compile"], env=environment, text=True)
    assert len(compiled.splitlines()) == len(triton_compile.CONSTANTS) * len(triton_compile.TARGETS)
