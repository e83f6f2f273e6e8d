import copy

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from dpojob_trainer.kernels import Kernel, rotary
from dpojob_trainer.kernels.switch import Kernels
from tests.support import tiny

LIKE_LLAMA = tiny.ARCHITECTURES["llama"]


@pytest.mark.parametrize(
    ("architecture", "changes", "norms", "rotations", "mlps"),
    [
        ("llama", {}, 5, 2, 2),
        ("qwen3", {}, 9, 2, 2),
        # Its norms add one to their weight, and its MLP has another activation.
        ("gemma2", {}, 0, 2, 0),
        # It rotates a part of each head.
        ("gpt_neox", {}, 0, 0, 0),
        # It pairs neighbours.
        ("cohere", LIKE_LLAMA, 0, 0, 2),
        ("gpt2", {}, 0, 0, 0),
    ],
)
def test_fused_layers_give_the_models_own_logits_and_gradients(
    tmp_path, monkeypatch, architecture, changes, norms, rotations, mlps
):
    theirs = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, architecture, **changes))
    with torch.no_grad():
        for vector in (param for param in theirs.parameters() if param.dim() == 1):
            vector += torch.rand_like(vector)
    ours, ids, results, calls = copy.deepcopy(theirs), torch.randint(200, (2, 11)), [], []
    layers, rotate = Kernels(ours).layers, rotary.rotate
    assert (len(layers[Kernel.RMS_NORM]), len(layers[Kernel.SWIGLU])) == (norms, mlps)
    monkeypatch.setattr(rotary, "rotate", lambda *arguments: calls.append(1) or rotate(*arguments))

    for model in (ours, theirs):
        output = model(ids, labels=ids)
        results.append((output.logits, torch.autograd.grad(output.loss, list(model.parameters()))))

    assert len(calls) == rotations
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_norm_in_16_bits_is_no_further_from_the_truth_than_llamas(dtype):
    torch.manual_seed(0)
    # Their squares are past fp16's range.
    given, direction, weight = 300 * torch.randn(3, 50, 64), torch.randn(3, 50, 64), torch.rand(64)

    def results(kind, fused=False):
        norm, there = LlamaRMSNorm(64), given.to(dtype).to(kind).requires_grad_()
        norm.weight.data = weight.to(dtype).to(kind)
        assert not fused or Kernels(norm).layers[Kernel.RMS_NORM]
        output = norm(there)
        return output, *torch.autograd.grad(output, (there, norm.weight), direction.to(dtype).to(kind))

    for ours, theirs, truth in zip(results(dtype, fused=True), results(dtype), results(torch.float32), strict=True):
        assert ours.dtype == dtype and (ours - truth).norm() <= 1.05 * (theirs - truth).norm()
