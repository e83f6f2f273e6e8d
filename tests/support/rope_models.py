"""Tiny models whose rope scaling follows the length of a sequence."""

import copy

from tests.support import tiny

LIMIT = 12
PLAIN = {"rope_type": "default", "rope_theta": 10000.0}
DYNAMIC = PLAIN | {"rope_type": "dynamic", "factor": 8.0}
LONG = PLAIN | {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]}
LONG |= {"original_max_position_embeddings": LIMIT, "factor": 4.0}
MAGNITUDES = {"short_mscale": 1.0, "long_mscale": 1.5}
PHI = tiny.ARCHITECTURES["gpt_neox"] | {"num_key_value_heads": 2, "original_max_position_embeddings": LIMIT}
MODELS = {
    "longrope": ("phi3", PHI | {"rope_parameters": LONG}),
    "dynamic": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": LIMIT}),
    "by-layer-type": (
        "gemma3_text",
        {"rope_parameters": {"sliding_attention": LONG, "full_attention": DYNAMIC}, "max_position_embeddings": 15},
    ),
    "magnitude": ("phimoe", PHI | {"rope_parameters": LONG | MAGNITUDES, "num_local_experts": 2}),
}


def save(folder, name):
    architecture, settings = MODELS[name]
    return tiny.save_model(folder, architecture, **copy.deepcopy(settings))
