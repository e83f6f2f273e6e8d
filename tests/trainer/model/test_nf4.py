"""Packed weights, and the modules that compute with them, in one process."""

import copy
import socket
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from dpojob_api.spec.spec import Lora
from dpojob_trainer.distributed.torch_patches import parameter_dict
from dpojob_trainer.kernels import Kernel
from dpojob_trainer.kernels.switch import Kernels
from dpojob_trainer.model import nf4
from dpojob_trainer.model.lora import new_adapter
from dpojob_trainer.model.nf4_layers import adapting, use_packed_weights
from dpojob_trainer.model.quantizer import Quantizer
from dpojob_trainer.zero.shares import spans_of
from tests.support.families import FAMILIES
from tests.support.nf4_oracle import dequantized, through_nf4
from tests.support.ranks import PROCESSES
from tests.support.tiny import ARCHITECTURES
from tests.support.unit_tier import skip_in_unit_tier

_SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2}
# Fused experts in both layouts, Conv1D, a linear layer with code of its own, and weights that their parent reads.
KINDS = {name: ARCHITECTURES[name] | {"vocab_size": 50} for name in ("llama", "qwen3_moe", "gpt2")} | {
    "gpt_oss": FAMILIES["gpt_oss"],
    "llama4_text": FAMILIES["llama4_text"],
    "falcon": _SIZES | {"num_attention_heads": 4},
    "mamba": _SIZES,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(3, 7), (5, 9, 64), (1030, 1025)])
def test_packing_has_the_bits_of_bitsandbytes_with_either_kernel(dtype, shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight.view(-1)[64:128] = 0
    assert nf4.kernel_for("cpu", dtype) is not nf4._plain
    for kernel in (nf4.kernel_for("cpu", dtype), nf4._plain):
        packed = nf4.Packing(weight.shape, dtype, kernel).pack(weight, "cpu")
        assert torch.equal(nf4.dense(packed), through_nf4(weight.to(dtype)))
        unaligned = torch.cat([packed[:1], packed])[1:]
        assert torch.equal(packed.packing.unpack(unaligned), nf4.dense(packed))


@pytest.mark.parametrize("broken", [nf4.only_allocates, mock.Mock(side_effect=RuntimeError("no libcudart"))])
def test_a_kernel_that_fails_or_differs_is_not_used(broken, caplog):
    with mock.patch.object(nf4, "_of_bitsandbytes", lambda: broken):
        assert nf4.kernel_for.__wrapped__("cpu", torch.float32) is nf4._plain
    assert "no fast kernel for NF4" in caplog.text


def adapted(model, lora):
    torch.manual_seed(1)
    with adapting(model):
        new_adapter(model, lora, SimpleNamespace(name="base", revision=None))
    for name, parameter in sorted(model.named_parameters()):
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    return model


def both_forms(kind, lora):
    """A packed model and its oracle, with the same adapter."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **copy.deepcopy(KINDS[kind]))).eval()
    expected = dequantized(copy.deepcopy(model), lora.modules_to_save)
    packers = Quantizer(lora).converters(model, torch.float32)
    for table in map(parameter_dict, model.modules()):
        table.update(
            {name: packers[old](spans_of(old.detach()), "cpu") for name, old in table.items() if old in packers}
        )
    use_packed_weights(model)
    return adapted(model, lora), adapted(expected, lora)


def results(model):
    logits = model(input_ids=torch.arange(2, 20).view(2, 9), use_cache=False).logits
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return logits, dict(zip(trained, torch.autograd.grad(logits.sin().sum(), list(trained.values())), strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_gradients_are_those_of_the_dequantized_model(kind):
    model, expected = both_forms(kind, Lora(rank=2))
    torch.testing.assert_close(results(model), results(expected), atol=1e-5, rtol=1e-5)


def test_the_fused_lora_kernel_takes_packed_weights_and_modules_to_save_stay_dense():
    model, expected = both_forms("llama", Lora(rank=2, targetModules=["q_proj"], modulesToSave=["up_proj"]))
    assert len(Kernels(model).layers[Kernel.LORA]) == 2
    torch.testing.assert_close(results(model), results(expected), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("kind", "fused"), [("llama", True), ("llama", False), ("qwen3_moe", True)])
def test_no_dequantized_weight_is_kept_for_backward(kind, fused):
    model, _ = both_forms(kind, Lora(rank=2))
    Kernels(model).use([Kernel.LORA] * fused)
    logits = model(input_ids=torch.arange(2, 5)[None], use_cache=False).logits
    packed = [parameter for parameter in model.parameters() if nf4.packing_of(parameter)]
    with mock.patch.object(nf4.Packing, "unpack", autospec=True, side_effect=nf4.Packing.unpack) as unpack:
        logits.sum().backward()
    # The first layer's q, k and v pass no gradient on.
    assert unpack.call_count == len(packed) - 3


def imports_only_when_asked_and_offline():
    adapted(AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **KINDS["llama"])), Lora())
    assert "bitsandbytes" not in sys.modules
    with mock.patch("kernels.get_kernel") as fetch, mock.patch.object(socket.socket, "connect") as connect:
        assert nf4.kernel_for("cpu", torch.float32) is not nf4._plain
    assert "bitsandbytes" in sys.modules and not fetch.called and not connect.called


def test_only_qlora_imports_bitsandbytes_and_the_import_fetches_nothing():
    skip_in_unit_tier()
    process = PROCESSES.Process(target=imports_only_when_asked_and_offline)
    process.start()
    process.join()
    assert process.exitcode == 0
