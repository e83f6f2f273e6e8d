"""Faster forms of a model's operations. A job uses each one only after it has matched the plain code."""

from enum import StrEnum


class Kernel(StrEnum):
    ATTENTION = "attention"
    LM_HEAD = "output head"
    LORA = "LoRA"
    RMS_NORM = "RMS norm"
    ROTARY = "rotary embedding"
    SWIGLU = "SwiGLU"
