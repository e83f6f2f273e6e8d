"""A job on checkpoints that were published quantized is the job on their dequantized weights."""

from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification

from dpojob_api.status.failures import JobError
from dpojob_trainer.model.loader import ModelLoader
from dpojob_trainer.model.source import Sources
from dpojob_trainer.plan.skeleton import Configs
from dpojob_trainer.runtime.ranks import Alone
from tests.support import online_jobs, quantized, tiny
from tests.support.export_command import assert_same_bytes, export
from tests.support.families import load_family, save_family
from tests.support.manifests import overlay
from tests.support.ranks import SHARD_EVERYTHING, job_config, train
from tests.support.reward_models import assert_scored_as, text_encodings
from tests.support.unranked_export import export_untrained, read_json, tensors_in
from tests.trainer.algorithms.test_reward_adapter import judged_by, save_adapter

EXACTLY = {"atol": 0, "rtol": 0}
MATRIX = pytest.mark.matrix


def loader_of(work, source):
    job = job_config(work, source.parent / "out", model={"source": str(source)})
    return ModelLoader(job, Sources(job, Alone(), {}))


def test_unmarked_fp8_with_no_scales_is_refused(work, tmp_path):
    source = tiny.save_model(tmp_path / "source")
    weights = quantized.load_file(source / "model.safetensors")
    quantized.save_in_shards(source, {name: tensor.to(torch.float8_e4m3fn) for name, tensor in weights.items()})
    with pytest.raises(JobError, match=r"model\.source: .* is quantized, and has no scales"):
        loader_of(work, source).load(None, torch.float32)


@pytest.mark.parametrize("has_own_head", [False, True])
def test_head_stays_tied_unless_the_files_hold_another(work, tmp_path, has_own_head):
    source = tiny.save_model(tmp_path / "source")
    head = quantized.load_file(source / "model.safetensors")["model.embed_tokens.weight"] + has_own_head
    quantized.quantize(source, "blocks", extra={"lm_head.weight": head})
    model = loader_of(work, source).load(None, torch.float32)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) != has_own_head


@pytest.mark.parametrize("has_own_head", [False, True])
def test_so_does_a_head_of_any_other_name(work, tmp_path, has_own_head):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    source = tiny.save_model(tmp_path / "source", "biogpt", **shape)
    weights = quantized.load_file(file := source / "model.safetensors")
    save_file(weights | {"output_projection.weight": weights["biogpt.embed_tokens.weight"] + has_own_head}, file)
    model = loader_of(work, source).load(None, torch.float32)
    assert (model.output_projection.weight is model.biogpt.embed_tokens.weight) != has_own_head


@pytest.mark.parametrize("kind", ["classifier", pytest.param("adapter", marks=pytest.mark.matrix)])
def test_quantized_judge_scores_as_its_dense_twin_under_zero3(tmp_path, kind):
    work, base, tokenizer = (
        online_jobs.fill(tmp_path / "work"),
        tiny.save_model(tmp_path / "base"),
        tiny.make_tokenizer(),
    )
    if kind == "classifier":
        AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained(base)
        model = AutoModelForSequenceClassification.from_pretrained(quantized.with_dense_twin(base, "uneven-blocks"))
    else:
        tokenizer.add_special_tokens({"pad_token": "<pad>"})
        model = save_adapter(tmp_path / "adapter", quantized.with_dense_twin(base, "compressed-channel"), tokenizer)
        online_jobs.change_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(base))
    run = train(work, tmp_path, **judged_by(base if kind == "classifier" else tmp_path / kind))
    assert_scored_as(run, model, partial(text_encodings, tokenizer))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "form", "section"),
    [
        ("deepseek_v3", "uneven-blocks", None),
        pytest.param("mistral3", "static", "text_config", marks=MATRIX),
        pytest.param("llama4_text", "compressed-channel", None, marks=MATRIX),
        pytest.param("qwen3_5", "blocks", None, marks=MATRIX),
    ],
)
def test_export_is_the_dequantized_checkpoint_with_what_the_model_lacks(tmp_path, family, form, section):
    source, predictor = save_family(tmp_path / "source", family), {"mtp.layers.0.eh_proj.weight": torch.randn(32, 64)}
    twin = quantized.with_dense_twin(source, form, section, predictor)
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    out = export_untrained(source, tmp_path / "out")
    torch.testing.assert_close(tensors_in(out), tensors_in(twin), **EXACTLY)
    assert read_json(out / "config.json") == read_json(export_untrained(twin, tmp_path / "twin") / "config.json")
    assert not (out / "hf_quant_config.json").exists()
    torch.testing.assert_close(load_family(out).state_dict(), load_family(twin).state_dict(), **EXACTLY)


_GPT_OSS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
_GPT_OSS |= {"num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("form", "changes"),
    [
        ("mxfp4", {"lora": {}}),
        pytest.param("mxfp4", {"lora": {}, "model": {"quantization": "nf4"}}, marks=MATRIX),
        pytest.param("uneven-blocks", {"reference": {"sync": {}}, "zero": {"stage": 2}}, marks=MATRIX),
    ],
)
@pytest.mark.slow
def test_run_with_a_quantized_policy_and_reference_is_that_of_their_dense_twins(work, tmp_path, form, changes):
    family, sizes = ("gpt_oss", _GPT_OSS) if form == "mxfp4" else ("qwen3_moe", {})
    sources = [tiny.save_model(tmp_path / f"source-{seed}", family, seed, **sizes) for seed in (0, 1)]
    twins = [quantized.with_dense_twin(source, form) for source in sources]
    common = {"training": {"maxSteps": 2, "globalBatchSize": 4}, "zero": {"stage": 3, "overrides": SHARD_EVERYTHING}}
    common = overlay(common | {"checkpoint": {"everySteps": 1}}, changes)
    specs = [
        overlay(common, {"model": {"source": str(policy)}, "reference": {"source": str(reference)}})
        for policy, reference in (sources, twins)
    ]
    ours, theirs = (train(work, tmp_path / f"run-{number}", **spec) for number, spec in enumerate(specs))
    assert [line["loss"] for line in ours.metrics("train")] == [line["loss"] for line in theirs.metrics("train")]
    torch.testing.assert_close(ours.weights(), theirs.weights(), **EXACTLY)
    assert ours.held("weights") == theirs.held("weights")
    assert "quantization_config" not in read_json(ours.out / "model" / "config.json")
    assert export(work, ours.out, tmp_path / "again", specs[0])[0] == 0
    assert_same_bytes(tmp_path / "again", ours.out)


def test_plan_counts_the_dequantized_weights(work, tmp_path):
    source = tiny.save_model(tmp_path / "source", "gpt_oss", **_GPT_OSS)
    expected = sum(tensor.numel() for tensor in quantized.quantize(source, "mxfp4").values())
    job = job_config(work, tmp_path, model={"source": str(source)})
    assert Configs(Sources(job, Alone(), {}, only_configs=True)).policy(torch.bfloat16).counts.base == expected
