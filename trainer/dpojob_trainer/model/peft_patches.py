"""Where the trainer uses PEFT's private names. `test_peft_patches.py` fails when one moves."""

from typing import Any


def experts_have_inputs_first(lora: Any) -> bool:
    """Whether the weight under a LoRA layer for experts is [experts, inputs, outputs], and not the other way round."""
    return not lora._did_swap_in_out_features
