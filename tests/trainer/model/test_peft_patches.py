"""PEFT still has the private names that the trainer uses."""

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from dpojob_trainer.model.peft_patches import experts_have_inputs_first


@pytest.mark.parametrize("is_transposed", [False, True])
def test_order_of_an_experts_axes_is_that_of_pefts_own_factors(is_transposed):
    model, experts = torch.nn.Module(), torch.nn.Module()
    experts.up, experts.is_transposed = torch.nn.Parameter(torch.zeros(2, 3, 5)), is_transposed
    model.experts = experts
    inject_adapter_in_model(LoraConfig(r=1, target_modules=[], target_parameters=["experts.up"]), model)
    inputs = model.experts.lora_A["default"].in_features
    assert experts_have_inputs_first(model.experts) == (inputs == 3) == is_transposed
