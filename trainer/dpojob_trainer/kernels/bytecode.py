"""Recognises a copy of a layer. In transformers each family has classes of its own, and most are copies of Llama's."""

from typing import Any


def _instructions(function: Any) -> Any:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def computes_like(layer: Any, original: Any) -> bool:
    """Whether the layer's `forward` is, instruction for instruction, that of the class `original`."""
    return bool(_instructions(type(layer).forward) == _instructions(original.forward))
