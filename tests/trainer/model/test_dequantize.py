"""Reading checkpoints that were published quantized."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from dpojob_trainer.model import dequantize
from dpojob_trainer.model.dequantize import UnreadableWeights
from dpojob_trainer.model.quantized_config import MODELOPT_FILE, Quantization, unmarked
from dpojob_trainer.model.stored import StoredWeights
from dpojob_trainer.runtime import heartbeat
from tests.support import quantized, tiny
from tests.support.quantized import FORMS, compressed_tensors

_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
_SMALL |= {"num_key_value_heads": 1, "num_local_experts": 2, "num_experts_per_tok": 1}
FP8 = torch.ones(32, 64).to(torch.float8_e4m3fn)


def read_all(folder, dtype=None):
    stored = StoredWeights(folder, dtype)
    tensors = {name: stored.read(name) for name in stored.headers}
    torch.testing.assert_close(stored.headers, {name: tensor.to("meta") for name, tensor in tensors.items()})
    return tensors


def is_quantized(folder):
    stored = StoredWeights(folder)
    return not all(map(stored.is_as_stored, stored.headers))


def folder_of(folder, tensors, **config):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("form", "architecture"),
    [
        ("mxfp4", "gpt_oss"),
        ("blocks", "mixtral"),
        ("static", "mistral"),
        ("mxfp8", "mixtral"),
        ("fp4-experts", "mixtral"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_are_those_that_transformers_dequantizes(tmp_path, form, architecture, dtype):
    source = tiny.save_model(tmp_path / "source", architecture, **_SMALL | {"intermediate_size": 64})
    quantized.quantize(source, form)
    settings = (Mxfp4Config if form == "mxfp4" else FineGrainedFP8Config)(dequantize=True)
    # Without a GPU, transformers dequantizes MXFP8 of its own accord.
    options = {} if form == "mxfp8" else {"quantization_config": settings}
    theirs = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **options)
    folder_of(tmp_path, read_all(source, dtype), **unmarked(json.loads((source / "config.json").read_text())))
    ours, report = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_unquantized_checkpoint(tmp_path, monkeypatch, form):
    # So that a block is split between two passes.
    monkeypatch.setattr(dequantize, "_ELEMENTS_AT_ONCE", 5 * 32)
    shapes = {"model.layers.0.self_attn.q_proj.weight": (64, 32), "model.layers.0.self_attn.q_proj.bias": (64,)}
    if form in ("mxfp4", "fbgemm", "compressed-channel", "uneven-blocks"):
        experts = {"gate_up_proj": (2, 32, 64), "down_proj": (2, 32, 32), "down_proj_bias": (2, 32)}
        shapes |= {f"model.layers.1.mlp.experts.{name}": shape for name, shape in experts.items()}
    else:
        shapes["model.layers.1.mlp.experts.0.w1.weight"] = (16, 64)
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    folder_of(tmp_path, tensors, model_type="llama4", text_config={})
    expected = quantized.quantize(tmp_path, form, "text_config")
    torch.testing.assert_close(read_all(tmp_path), expected, atol=0, rtol=0)
    torch.testing.assert_close(expected, tensors, atol=1, rtol=0)
    assert is_quantized(tmp_path) and Quantization(tmp_path).refusal is None


def test_one_scale_serves_a_whole_expert_or_all_shards_of_a_table(tmp_path):
    tensors = {f"table.shard_{number}.weight": FP8.clone() for number in (0, 1)}
    expected = dict.fromkeys(tensors, torch.full((32, 64), 2.0))
    expected["experts.down_proj"] = torch.stack([torch.full((32, 64), scale) for scale in (3.0, 5.0)])
    tensors |= {"table.weight_scale": torch.tensor([2.0]), "experts.down_proj": torch.stack([FP8, FP8])}
    tensors["experts.down_proj_scale_inv"] = torch.tensor([3.0, 5.0]).view(2, 1, 1)
    tensors["experts.down_proj_activation_scale"] = torch.ones(2)
    torch.testing.assert_close(read_all(folder_of(tmp_path, tensors), torch.float32), expected)


def test_without_a_type_weights_take_that_of_the_others(tmp_path):
    tensors = {"a.weight": FP8, "a.weight_scale": torch.tensor(2.0), "b.weight": torch.ones(4).half()}
    assert read_all(folder_of(tmp_path, tensors))["a.weight"].dtype == torch.float16


@pytest.mark.parametrize("quantization", [None, {"quant_method": "mxfp4"}, {"quant_method": "fp8"}])
def test_dense_tensors_stay_as_they_are_whatever_the_mark(tmp_path, quantization):
    tensors = {"norm.weight": torch.ones(4), "norm.scale": torch.ones(4), "gate.tid2eid": torch.ones(4, 2).long()}
    tensors["attention.bias"] = torch.ones(4, 4, dtype=torch.uint8)
    folder_of(tmp_path, tensors, quantization_config=quantization)
    torch.testing.assert_close(read_all(tmp_path), load_file(tmp_path / "model.safetensors"))
    assert not is_quantized(tmp_path)


def test_scales_that_were_only_calibrated_are_not_applied(tmp_path):
    tensors = {"a.weight": torch.ones(4, 4), "a.weight_scale": torch.tensor(2.0), "a.input_scale": torch.tensor(2.0)}
    folder_of(tmp_path, tensors, quantization_config=compressed_tensors("dense"))
    torch.testing.assert_close(read_all(tmp_path), {"a.weight": torch.ones(4, 4)})


_UNREADABLE = {
    "no scale": {"a.weight": FP8},
    "a scale by another name": {"a.weight": FP8, "a.scale_weight": torch.tensor(2.0)},
    "a grid that the config does not name": {"a.weight": FP8, "a.weight_scale_inv": torch.ones(2, 2)},
    "a zero point": {"a.weight": FP8, "a.weight_scale": torch.tensor(2.0), "a.weight_zero_point": torch.tensor(1.0)},
    "a second scale": {"a.weight": FP8, "a.weight_scale": torch.tensor(2.0), "a.weight_scale_2": torch.tensor(1.0)},
    "smoothing": {"a.weight": FP8, "a.weight_scale": torch.tensor(2.0), "a.pre_quant_scale": torch.ones(64)},
    "cast beside its scale": {"a.weight": FP8.bfloat16(), "a.weight_scale_inv": torch.ones(1, 1)},
    "int8": {"a.weight": FP8.to(torch.int8), "a.weight_scale": torch.ones(32, 1)},
    "nvfp4": {"a.weight": FP8.to(torch.uint8), "a.weight_scale": FP8[:, :8].clone()},
    "gptq": {"a.qweight": FP8.int(), "a.scales": torch.ones(1, 64)},
    "bitsandbytes": {"a.weight": torch.ones(64, 1, dtype=torch.uint8), "a.weight.absmax": torch.ones(2)},
    "blocks alone": {"experts.down_proj_blocks": torch.ones(2, 4, 1, 16, dtype=torch.uint8)},
}


@pytest.mark.parametrize("quantization", [None, {"quant_method": "fp8"}])
@pytest.mark.parametrize("case", _UNREADABLE)
def test_tensor_whose_scale_is_not_understood_is_never_cast(tmp_path, case, quantization):
    with pytest.raises(UnreadableWeights, match=r"^(a|experts)\..*as it was published"):
        StoredWeights(folder_of(tmp_path, _UNREADABLE[case], quantization_config=quantization))


_MLX = {"group_size": 32, "bits": 4, "mode": "mxfp4"}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, "awq"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization": _MLX, "quantization_config": _MLX}, "MLX"),
        ({"quantization_config": compressed_tensors(type="int", num_bits=4)}, "compressed-tensors, int4"),
        ({"compression_config": compressed_tensors(type="int")}, "compressed-tensors, int8"),
        ({"quantization_config": compressed_tensors(num_bits=4, group_size=16)}, "compressed-tensors, NVFP4"),
        ({"quantization_config": compressed_tensors() | {"transform_config": {"config_groups": {}}}}, "rotated"),
        ({"quantization_config": compressed_tensors() | {"sparsity_config": {"format": "sparse-bitmask"}}}, "sparse"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "ModelOpt, NVFP4"),
        ({}, "ModelOpt, W4A8_AWQ"),
    ],
)
def test_other_formats_are_refused_by_name_from_the_config(tmp_path, config, name):
    (tmp_path / "config.json").write_text(json.dumps(config))
    if not config:
        (tmp_path / MODELOPT_FILE).write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    assert name in Quantization(tmp_path).refusal


def test_dequantizing_one_large_weight_counts_as_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(dequantize, "_ELEMENTS_AT_ONCE", FP8.numel() // 4)
    stored = StoredWeights(folder_of(tmp_path, {"up.weight": FP8, "up.weight_scale": torch.ones(1)}))
    before = heartbeat.current().ticks
    stored.read("up.weight")
    assert heartbeat.current().ticks == before + 4
