"""What a new adapter goes on. PEFT then loads it on the whole model, as a user would."""

import json
import warnings
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoConfig

from dpojob_api.spec.spec import Lora
from dpojob_api.status.failures import JobError
from dpojob_trainer.model.family import Family, auto_class_of
from dpojob_trainer.model.lora import new_adapter
from tests.support import tiny
from tests.support.families import FAMILIES, load_family, save_family

pytestmark = pytest.mark.heavy

IDS = torch.arange(3, 19)[None]
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}
EXPERTS = {"experts.gate_up_proj", "experts.down_proj"}
_MAMBA = {"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4}
_SHARED_ATTENTION = {"num_hidden_layers": 2, "layers_block_type": ["hybrid", "hybrid"], "num_attention_heads": 4}
_OTHERS = {
    "mamba": _MAMBA,
    "falcon_mamba": _MAMBA,
    "zamba2": {"hidden_size": 32, "mamba_d_state": 4, "chunk_size": 8, "adapter_rank": 2} | _SHARED_ATTENTION,
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    home = tmp_path_factory.mktemp("families")

    def folder(family):
        if not (home / family).exists():
            save = save_family if family in FAMILIES else tiny.save_model
            save(home / family, family, **_OTHERS.get(family, {}))
        return home / family

    return folder


def adapt(folder, choice="dpojob", **lora):
    config = AutoConfig.from_pretrained(folder)
    model = Family(auto_class_of(config), config, trusted=False).from_config(config, torch.float32).eval()
    assert not model.load_state_dict(load_family(folder).state_dict(), strict=False).missing_keys
    base = SimpleNamespace(name=str(folder), revision=None)
    return model, new_adapter(model, Lora.model_validate({"rank": 2} | lora), base, choice=choice)


def loads_in_peft(model, adapter, folder, saved):
    """Asserts that PEFT makes the same layers of the saved adapter, and the same logits. Returns the saved config."""
    for tensor in adapter.tensors.values():
        tensor.data += 0.02 * torch.randn_like(tensor)
    adapter.config.save_pretrained(saved)
    tensors = {name: tensor.detach().clone() for name, tensor in adapter.tensors.items()}
    save_file(tensors, saved / "adapter_model.safetensors")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="peft")
        theirs = PeftModel.from_pretrained(load_family(folder), saved)
    torch.testing.assert_close(get_peft_model_state_dict(theirs, save_embedding_layers=False), tensors)
    ours = model.eval()(input_ids=IDS).logits
    torch.testing.assert_close(theirs(input_ids=IDS).logits, ours)
    torch.testing.assert_close(theirs.merge_and_unload()(input_ids=IDS).logits, ours, atol=1e-3, rtol=0)
    return json.loads((saved / "adapter_config.json").read_text())


def shapes(tensors):
    return {name: tensor.shape for name, tensor in tensors.items()}


def pefts_shapes(folder, names):
    theirs = get_peft_model(load_family(folder), LoraConfig(r=2, target_modules=names))
    return shapes(get_peft_model_state_dict(theirs, save_embedding_layers=False))


@pytest.mark.parametrize(
    ("family", "modules", "parameters"),
    [
        ("llama", ATTENTION | MLP, set()),
        ("bloom", {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}, set()),
        ("mamba", {"in_proj"}, set()),
        ("falcon_mamba", {"in_proj", "x_proj"}, set()),
        ("zamba2", {"in_proj", "linear"}, set()),
        ("gemma3", ATTENTION | MLP, set()),
        ("gpt_oss", ATTENTION, EXPERTS),
        ("qwen3_moe", ATTENTION, EXPERTS),
        ("llama4_text", ATTENTION | {f"shared_expert.{name}" for name in MLP}, EXPERTS),
        ("gemma4_text", ATTENTION | {f"mlp.{name}" for name in MLP}, EXPERTS),
    ],
)
def test_default_is_the_linear_layers_and_the_experts_under_short_names(source, tmp_path, family, modules, parameters):
    config = loads_in_peft(*adapt(source(family)), source(family), tmp_path)
    assert (set(config["target_modules"]), set(config["target_parameters"] or ())) == (modules, parameters)
    assert not config["rank_pattern"] and bool(config["exclude_modules"]) == (family == "gemma3")


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "deepseek_v3", "qwen3_next", "nemotron_h", "gemma3n_text"])
def test_default_leaves_out_routers_and_towers_and_all_of_it_learns(source, tmp_path, family):
    model, adapter = adapt(source(family))
    loads_in_peft(model, adapter, source(family), tmp_path)
    model.train()(input_ids=IDS).logits.square().sum().backward()
    assert not [name for name, tensor in adapter.tensors.items() if tensor.grad is None]
    words = ("router", ".gate.", "expert_gate", "vis", "audio", "lm_head")
    assert not [name for name in adapter.tensors if any(word in name for word in words)]


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("qwen3_moe", sorted(ATTENTION | MLP)),
        ("qwen3_moe", ["gate", "down_proj"]),
        ("mixtral", ["q_proj", "w1", "w2", "w3"]),
        ("deepseek_v3", sorted(MLP)),
        ("deepseek_v3", ["shared_experts.gate_proj"]),
        ("llama", ["model.layers.1.self_attn.q_proj", "mlp.up_proj"]),
    ],
)
def test_list_of_names_gives_the_adapter_that_peft_gives(source, tmp_path, family, names):
    model, adapter = adapt(source(family), targetModules=names)
    assert shapes(adapter.tensors) == pefts_shapes(source(family), names)
    loads_in_peft(model, adapter, source(family), tmp_path)


@pytest.mark.parametrize(
    ("family", "lora", "adapted"),
    [
        ("gpt_oss", {"targetModules": ["experts"]}, 4),
        ("gpt_oss", {"targetModules": sorted(MLP), "rsLora": True}, 4),
        ("gpt_oss", {"targetModules": ["layers.0.mlp.experts.gate_up_proj", "q_proj"], "dropout": 0.1}, 3),
        ("llama4_text", {"targetModules": ["router"]}, 2),
        ("mamba", {"targetModules": ["x_proj", "dt_proj"]}, 1),
        ("gemma4", {"targetModules": ["q_proj", "v_proj"], "modulesToSave": ["input_layernorm"]}, 6),
        ("qwen3_5", {"targetModules": ["model.layers.1.self_attn.q_proj"], "modulesToSave": ["norm"]}, 1),
    ],
)
def test_names_reach_fused_experts_and_never_a_tower(source, tmp_path, family, lora, adapted):
    model, adapter = adapt(source(family), **lora)
    loads_in_peft(model, adapter, source(family), tmp_path)
    assert sum(".lora_A." in name for name in adapter.tensors) == adapted
    assert not [name for name in adapter.tensors if "vis" in name or "audio" in name]


def test_dropout_acts_beside_fused_experts(source):
    model, adapter = adapt(source("gpt_oss"), dropout=0.5)
    for tensor in adapter.tensors.values():
        tensor.data.normal_(std=0.1)
    assert not torch.equal(*(model.train()(input_ids=IDS).logits for _ in range(2)))
    assert torch.equal(*(model.eval()(input_ids=IDS).logits for _ in range(2)))


@pytest.mark.parametrize(
    ("family", "lora", "words"),
    [
        ("qwen3_moe", {"targetModules": ["q_proj", "w1", "w3"]}, "the model has no w1. It has: down_proj"),
        ("qwen3_moe", {"targetModules": ["up_proj"]}, "hold up_proj and gate_proj as one weight. Name both"),
        ("qwen3_moe", {"targetModules": ["experts"], "dropout": 0.1}, "lora.dropout"),
        ("gemma3", {"targetModules": ["q_proj", "fc1"]}, "fc1 is only in a tower"),
        ("gemma3", {"modulesToSave": ["multi_modal_projector"]}, "only in a tower"),
        ("zamba2", {"targetModules": ["q_proj"]}, "shares its weight with other layers"),
        ("mamba", {"targetModules": ["dt_proj"]}, "without calling the module"),
    ],
)
def test_what_could_not_train_is_refused(source, family, lora, words):
    with pytest.raises(JobError, match=words):
        adapt(source(family), **lora)


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral", "qwen3_next", "granitemoehybrid"])
def test_run_that_began_with_pefts_choice_keeps_it(source, tmp_path, family):
    model, adapter = adapt(source(family), choice="peft")
    assert shapes(adapter.tensors) == pefts_shapes(source(family), "all-linear")
    loads_in_peft(model, adapter, source(family), tmp_path)
