import json
import math
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from dpojob_trainer.sharded import export
from tests import tiny
from tests.trainer.ranks import SHARD_EVERYTHING, attempt, train

SHORT = {"globalBatchSize": 8, "learningRate": 1e-3}
ZERO3 = {"overrides": SHARD_EVERYTHING}


@pytest.mark.parametrize("lora", [None, {}], ids=["all-weights", "lora"])
@pytest.mark.parametrize("stage", range(4))
def test_bf16_follows_fp32_on_every_stage_and_exports_bf16(work, tmp_path, stage, lora):
    wide, narrow = (
        train(
            work,
            tmp_path / it,
            lora=lora,
            zero=ZERO3 | {"stage": stage},
            training=SHORT | {"precision": it, "microBatchTokens": 64},
        )
        for it in ("fp32", "bf16")
    )
    assert "; packed pairs" in narrow.log()
    assert narrow.metrics("train")[0]["loss"] == pytest.approx(math.log(2))
    for name in ("loss", "gradNorm"):
        expected = [it[name] for it in wide.metrics("train")]
        assert [it[name] for it in narrow.metrics("train")] == pytest.approx(expected, rel=0.1)
    assert AutoModelForCausalLM.from_pretrained(narrow.out / "model").dtype == torch.bfloat16


def test_export_has_the_asked_type_stays_tied_and_is_readable_by_others(work, tmp_path):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    run = train(work, tmp_path, training=SHORT, zero=ZERO3, output={"dtype": "fp16"}, model={"chatTemplate": template})

    model = AutoModelForCausalLM.from_pretrained(run.out / "model")
    assert {it.dtype for it in run.weights().values()} == {model.dtype} == {torch.float16}
    assert run.weights().keys() == load_file(work / "model" / "model.safetensors").keys()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert AutoTokenizer.from_pretrained(run.out / "model").chat_template == template
    assert len({it.stat().st_mode for it in (run.out / "model").iterdir()}) == 1
    assert sorted(it.name for it in run.out.iterdir()) == ["metrics.jsonl", "model"]


def test_without_merging_only_the_adapter_is_written_and_it_names_its_base(work, tmp_path):
    run = train(work, tmp_path, training=SHORT, lora={"dropout": 0.1}, output={"mergeAdapter": False})
    config = json.loads((run.out / "adapter" / "adapter_config.json").read_text())
    assert sorted(it.name for it in run.out.iterdir()) == ["adapter", "metrics.jsonl"]
    assert (config["base_model_name_or_path"], config["lora_dropout"]) == (str(work / "model"), 0.1)


def test_adapter_on_an_untied_head_and_embedding_trains_and_merges_as_in_peft(work, tmp_path):
    start = tiny.save_model(tmp_path / "start", "qwen3")
    lora = {"targetModules": ["lm_head", "embed_tokens"]}
    run = train(work, tmp_path, model={"source": str(start)}, training=SHORT, zero=ZERO3, lora=lora)

    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(start), run.out / "adapter")
    torch.testing.assert_close(run.weights(), merged.merge_and_unload().state_dict())
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        assert not torch.equal(run.weights()[name], load_file(start / "model.safetensors")[name])


def test_generation_config_that_transformers_would_not_save_is_mended_at_the_start(work, tmp_path):
    start = shutil.copytree(work / "model", tmp_path / "start")
    (start / "generation_config.json").write_text('{"temperature": 0.6, "max_new_tokens": 9}')
    run = train(work, tmp_path, model={"source": str(start)}, training=SHORT)
    saved = GenerationConfig.from_pretrained(run.out / "model")
    assert (saved.temperature, saved.do_sample, saved.max_new_tokens) == (None, None, 9)
    assert run.log().index("had no effect: temperature") < run.log().index("step 1/")


def lose_a_tensor_on_disk(_rank):
    save = export._save_model

    def save_badly(model, weights, dtype, folder):
        save(model, weights, dtype, folder)
        save_file(dict(list(load_file(folder / "model.safetensors").items())[1:]), folder / "model.safetensors")

    export._save_model = save_badly


def test_export_that_does_not_read_back_fails_every_rank_and_never_appears(work, tmp_path):
    run = attempt(work, tmp_path, tamper=lose_a_tensor_on_disk, training=SHORT)
    assert all("the trained weights have" in it.message for it in run.failures)
    assert [it.name for it in run.out.iterdir()] == ["metrics.jsonl"]
