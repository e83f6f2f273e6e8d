"""Jobs that start from a saved adapter, for several kinds of adapter."""

from tests.support import tiny
from tests.support.compare import METHODS
from tests.support.manifests import overlay

_END_MODULES = ["embed_tokens", "lm_head"]
ADAPTERS = {
    "plain": ("llama", {}),
    "own-shape": ("llama", {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "target_modules": r".*\.[qv]_proj"}),
    "tied-ends": ("llama", {"modules_to_save": [*_END_MODULES, "norm"], "ensure_weight_tying": True}),
    "ends-apart": ("llama", {"modules_to_save": _END_MODULES, "save_embedding_layers": True}),
    "biases": ("gpt2", {"bias": "lora_only", "fan_in_fan_out": True, "target_modules": ["c_fc", "c_proj"]}),
    "experts": ("mixtral", {}),
}


def from_adapter(tmp_path, method, kind):
    """Saves a base model and an adapter of that kind, and returns the spec of a job that starts from them."""
    architecture, settings = ADAPTERS[kind]
    base = tiny.save_model(tmp_path / "start", architecture)
    adapter = tiny.save_adapter(tmp_path / "sft", base, **settings)
    spec = overlay(METHODS[method], {"model": {"source": str(base), "adapter": str(adapter)}})
    return spec | ({"lora": {}, "training": spec["training"] | {"learningRate": 2e-4}} if "lora" in spec else {})
