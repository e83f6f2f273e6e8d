"""The shapes of real models, as keywords of `transformers.AutoConfig.for_model`. Nothing is downloaded."""

from typing import Any

_QWEN = {
    "model_type": "qwen2",
    "vocab_size": 152_064,
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000.0,
    "tie_word_embeddings": False,
}
_LLAMA = _QWEN | {
    "model_type": "llama",
    "vocab_size": 128_256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
}


def _sizes(layers: int, width: int, intermediate: int, heads: int, key_value_heads: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": key_value_heads,
    }


SHAPES: dict[str, dict[str, Any]] = {
    "7b": _QWEN | _sizes(28, 3584, 18_944, 28, 4),  # Qwen2.5-7B
    "8b": _LLAMA | _sizes(32, 4096, 14_336, 32, 8) | {"max_position_embeddings": 262_144},  # Llama-3-8B, made longer
    "14b": _QWEN | _sizes(48, 5120, 13_824, 40, 8),  # Qwen2.5-14B
    "32b": _QWEN | _sizes(64, 5120, 27_648, 40, 8),  # Qwen2.5-32B
    "70b": _LLAMA | _sizes(80, 8192, 28_672, 64, 8),  # Llama-3-70B
}
