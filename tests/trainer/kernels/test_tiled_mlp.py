"""The tiled MLP and partial recomputation, against the model's own code in one piece."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.profiler import profile
from transformers import AutoConfig, AutoModelForCausalLM

from dpojob_trainer.engine.recompute import Recomputation, recomputable_layers, recompute
from dpojob_trainer.kernels import tiled_mlp
from dpojob_trainer.kernels.switch import Kernels
from tests.support import tiny

IDS = torch.randint(50, (2, 23), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiled_mlp, "TILE", 5)


def model_of(architecture, **lora):
    torch.manual_seed(0)
    sizes = tiny.ARCHITECTURES.get(architecture, tiny.ARCHITECTURES["llama"])
    settings = sizes | {"vocab_size": 50, "pad_token_id": None, "initializer_range": 0.2, "use_cache": False}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings))
    if lora:
        get_peft_model(model, LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, **lora))
    return model.train()


def recomputing(model, how):
    return recompute(model, recomputable_layers(model), Kernels(model), how)


def loss_of(model):
    torch.manual_seed(1)
    return model(input_ids=IDS, labels=IDS).loss


def gradients(model):
    arrivals, trained = [], {name: param for name, param in model.named_parameters() if param.requires_grad}
    for param in trained.values():
        param.register_post_accumulate_grad_hook(arrivals.append)
    loss_of(model).backward()
    assert len(arrivals) == len(trained), "ZeRO takes each weight's gradient once in a pass"
    return {name: param.grad for name, param in trained.items()}


@pytest.mark.parametrize("kept", [0, 1])
@pytest.mark.parametrize(
    ("architecture", "lora"), [("llama", {}), ("gemma2", {}), ("phi3", {}), ("qwen3", {"lora_alpha": 6})]
)
def test_tiles_give_the_models_own_gradients(architecture, lora, kept):
    model = model_of(architecture, **lora)
    line = recomputing(model, Recomputation(kept_layers=kept, tiles=True))
    assert line == f"Recomputing {'1 of 2' if kept else 'all'} layers, with their MLPs in tiles"
    torch.testing.assert_close(gradients(model), gradients(model_of(architecture, **lora)), atol=1e-5, rtol=1e-5)


def test_backward_pass_draws_the_dropout_of_the_forward_pass():
    """The oracle is the slope of the loss, with the seed held still."""
    model = model_of("llama", lora_dropout=0.5)
    recomputing(model, Recomputation(tiles=True))
    name = "model.layers.0.mlp.up_proj.lora_A.default.weight"
    gradient, weight, step = gradients(model)[name], model.get_parameter(name), 1e-2
    weight.data += step * gradient / gradient.norm()
    above = loss_of(model).item()
    weight.data -= 2 * step * gradient / gradient.norm()
    assert (above - loss_of(model).item()) / (2 * step) == pytest.approx(gradient.norm().item(), rel=0.02)


def test_kept_layer_runs_once_and_tiles_add_no_pass_of_the_mlp():
    def flops(how):
        model = model_of("llama")
        if how:
            recomputing(model, how)
        with profile(with_flops=True) as profiler:
            loss_of(model).backward()
        return sum(event.flops for event in profiler.events() if event.name == "aten::mm")

    plain, every, half, tiled = map(flops, (None, Recomputation(), Recomputation(1), Recomputation(tiles=True)))
    assert every - half == half - plain > 0
    assert tiled == every
