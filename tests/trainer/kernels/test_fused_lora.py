import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from dpojob_trainer.kernels import Kernel, onednn
from dpojob_trainer.kernels.switch import Kernels


@pytest.mark.parametrize("uses_onednn", [False, True])
@pytest.mark.parametrize("shape", [(7, 2), (401, 1), (1, 1)])
@pytest.mark.parametrize(
    ("settings", "fused"),
    [
        ({}, 2),
        ({"use_rslora": True, "rank_pattern": {"2": 5}}, 2),
        ({"lora_dropout": 0.5}, 0),
        ({"bias": "lora_only"}, 1),
    ],
)
def test_output_and_gradients_are_pefts(monkeypatch, settings, fused, shape, uses_onednn):
    monkeypatch.setattr(onednn, "_MULTIPLICATIONS", 1 if uses_onednn else 2**30)
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 9), torch.nn.ReLU(inplace=True), torch.nn.Linear(9, 4, bias=False)
    config = LoraConfig(r=3, lora_alpha=5, target_modules=["0", "2"], init_lora_weights=False, **settings)
    theirs = get_peft_model(torch.nn.Sequential(*layers), config)
    ours, given, results = copy.deepcopy(theirs), torch.randn(*shape, 6, requires_grad=True), []

    assert len(Kernels(ours).layers[Kernel.LORA]) == fused

    for model in (ours, theirs):
        torch.manual_seed(1)
        output, trained = model(given.transpose(0, 1)), [param for param in model.parameters() if param.requires_grad]
        results.append((output, torch.autograd.grad(output.square().sum() * 7 / len(given), [given, *trained])))
    torch.testing.assert_close(*results)
