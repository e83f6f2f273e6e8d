import json
import re

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from dpojob_trainer.destination.stretches import VolumeStretches
from dpojob_trainer.export import tensorfiles, writer
from dpojob_trainer.export.exporter import Exporter
from dpojob_trainer.model import stochastic_rounding
from tests.support import tiny
from tests.support.compare import METHODS, check
from tests.support.manifests import overlay
from tests.support.ranks import SHARD_EVERYTHING, attempt, train

SHORT = {"globalBatchSize": 8, "learningRate": 1e-3}
ZERO3 = {"overrides": SHARD_EVERYTHING}


def test_export_has_the_asked_type_stays_tied_and_is_readable_by_others(work, tmp_path):
    template = tiny.TEMPLATE.replace("]", "]:")
    run = train(work, tmp_path, training=SHORT, zero=ZERO3, output={"dtype": "fp16"}, model={"chatTemplate": template})

    model = AutoModelForCausalLM.from_pretrained(run.out / "model")
    assert {weight.dtype for weight in run.weights().values()} == {model.dtype} == {torch.float16}
    assert run.weights().keys() == load_file(work / "model" / "model.safetensors").keys()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert AutoTokenizer.from_pretrained(run.out / "model").chat_template == template
    assert len({file.stat().st_mode for file in (run.out / "model").iterdir()}) == 1
    assert run.contents() == ["checkpoints", "metrics.jsonl", "model"]


def test_without_merging_only_the_adapter_is_written_and_it_names_its_base(work, tmp_path):
    run = train(work, tmp_path, training=SHORT, lora={"dropout": 0.1}, output={"mergeAdapter": False})
    config = json.loads((run.out / "adapter" / "adapter_config.json").read_text())
    assert run.contents() == ["adapter", "checkpoints", "metrics.jsonl"]
    assert (config["base_model_name_or_path"], config["lora_dropout"]) == (str(work / "model"), 0.1)
    card = ModelCard.load(run.out / "adapter" / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("peft", None)
    assert f"| loss | {run.metrics('train')[-1]['loss']:.4g} |" in card.text


def test_adapter_on_an_untied_head_and_embedding_trains_and_merges_as_in_peft(work, tmp_path):
    start = tiny.save_model(tmp_path / "start", "qwen3")
    lora = {"targetModules": ["lm_head", "embed_tokens"]}
    run = train(work, tmp_path, model={"source": str(start)}, training=SHORT, zero=ZERO3, lora=lora)

    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(start), run.out / "adapter")
    torch.testing.assert_close(run.weights(), merged.merge_and_unload().state_dict())
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        assert not torch.equal(run.weights()[name], load_file(start / "model.safetensors")[name])


def make_files_small(_rank):
    tensorfiles.FILE_BYTES, stochastic_rounding.CHUNK = 1, 100
    VolumeStretches.grain = 1001


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_large_model_goes_to_numbered_files_and_merges_in_pieces_as_peft_does_whole(work, tmp_path, architecture):
    start = tiny.save_model(tmp_path / "start", architecture)
    run = check(work, tmp_path, overlay(METHODS["lora"], {"model": {"source": str(start)}}), tamper=make_files_small)

    files = sorted(file.name for file in (run.out / "model").glob("*.safetensors"))
    index = json.loads((run.out / "model" / "model.safetensors.index.json").read_text())
    assert files == [
        f"model-{number + 1:05}-of-{len(files):05}.safetensors" for number in range(4 + (architecture != "llama"))
    ]
    assert index["weight_map"] == {name: file for file in files for name in load_file(run.out / "model" / file)}
    assert index["metadata"]["total_size"] == sum(weight.nbytes for weight in run.weights().values())


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("architecture", "saved", "stage"),
    [("llama", ["embed_tokens", "norm"], 3), ("qwen3", ["lm_head", "mlp"], 3), ("llama", ["embed_tokens"], 2)],
)
@pytest.mark.matrix
def test_modules_to_save_train_whole_survive_both_exports_and_stay_tied(work, tmp_path, architecture, saved, stage):
    start = tiny.save_model(tmp_path / "start", architecture)
    changes = {"model": {"source": str(start)}, "lora": {"modulesToSave": saved}, "zero": {"stage": stage}}
    run = check(work, tmp_path, overlay(METHODS["lora"], changes | {"training": {"learningRate": 1e-4}}))
    assert run.weights().keys() == load_file(start / "model.safetensors").keys()
    assert "; packed pairs" in run.log()


def test_buffers_survive_in_their_own_type(work, tmp_path):
    start = tiny.save_model(tmp_path / "start", "glm4_moe")
    weights = load_file(start / "model.safetensors")
    (name,) = (key for key in weights if key.endswith("e_score_correction_bias"))
    weights[name] = torch.tensor([0.123456, -0.3, 0.011, 0.2])
    save_file(weights, start / "model.safetensors")

    training = SHORT | {"precision": "bf16"}
    run = train(work, tmp_path, model={"source": str(start)}, training=training, zero=ZERO3, lora={})
    assert run.weights().keys() == weights.keys()
    assert torch.equal(run.weights()[name], weights[name])


def at_the_end(change, rank):
    """The rehearsal would notice too, so rank 1's disk goes bad only after it."""
    export, write = Exporter.export, VolumeStretches.write

    def write_badly(stretches, name, start, content, shared_as):
        return write(stretches, name, start, change(bytes(content)), shared_as)

    def export_badly(*arguments):
        VolumeStretches.write = write_badly if rank == 1 else write
        return export(*arguments)

    Exporter.export, VolumeStretches.grain = export_badly, 1000


def lose_the_end(rank):
    at_the_end(lambda content: content[:-1], rank)


def swap_the_halves(rank):
    at_the_end(lambda content: content[len(content) // 2 :] + content[: len(content) // 2], rank)


@pytest.mark.parametrize("tamper", [lose_the_end, swap_the_halves])
def test_export_that_does_not_read_back_fails_every_rank_and_never_appears(work, tmp_path, tamper):
    run = attempt(work, tmp_path, tamper=tamper, training=SHORT, lora={})
    assert all("does not read back as it was written" in failure.message for failure in run.failures)
    assert run.contents() == ["checkpoints", "metrics.jsonl"]


@pytest.mark.parametrize("stage", [2, 3])
def test_head_that_is_stored_apart_is_kept_though_the_config_says_tied(work, tmp_path, stage):
    start = tiny.save_model(tmp_path / "start", tie_word_embeddings=False)
    config = start / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    run = check(work, tmp_path, overlay(METHODS["lora"], {"model": {"source": str(start)}, "zero": {"stage": stage}}))
    assert torch.equal(run.weights()["lm_head.weight"], load_file(start / "model.safetensors")["lm_head.weight"])


@pytest.mark.exhaustive
def test_frozen_weights_are_right_under_hpz(work, tmp_path):
    overrides = overlay(SHARD_EVERYTHING, {"zero_optimization": {"zero_hpz_partition_size": 2}})
    check(work, tmp_path, overlay(METHODS["lora"], {"zero": {"stage": 3, "overrides": overrides}}), ranks=4)


def leave_no_memory(rank):
    make_files_small(rank)
    writer.free_memory = lambda: {"machine": 0}
    plan = writer.plan_rounds

    def planned(*arguments, **options):
        rounds = plan(*arguments, **options)
        print("most writers:", max(sum(map(len, files.values())) for files in rounds), flush=True)
        return rounds

    writer.plan_rounds = planned


@pytest.mark.exhaustive
def test_pod_with_no_memory_to_spare_writes_the_same_bytes_one_rank_at_a_time(work, tmp_path):
    # Fused experts, of which training in bf16 has lost digits that the export takes from the source.
    start = tiny.save_model(tmp_path / "start", "mixtral")
    spec = {"model": {"source": str(start)}, "output": {"dtype": "fp32"}, "evaluation": {"prompts": 0}}
    spec["lora"] = {"targetModules": ["q_proj"]}
    spec["training"] = SHORT | {"maxSteps": 1, "precision": "bf16"}
    roomy = train(work, tmp_path / "roomy", tamper=make_files_small, **spec)
    tight = train(work, tmp_path / "tight", tamper=leave_no_memory, **spec)
    assert set(re.findall(r"most writers: (\d+)", tight.log())) == {"1"}
    files = [{file.name: file.read_bytes() for file in run.out.glob("*/*.safetensors")} for run in (roomy, tight)]
    assert len(files[0]) > 2 and files[0] == files[1]
    stored = load_file(start / "model.safetensors")
    name = next(name for name in stored if ".experts." in name)
    assert torch.equal(load_file(tight.out / "model" / weight_map(tight)[name])[name], stored[name])


def weight_map(run):
    return json.loads((run.out / "model" / "model.safetensors.index.json").read_text())["weight_map"]


def test_model_that_also_takes_images_keeps_its_other_half(work, tmp_path):
    text = tiny.ARCHITECTURES["gemma3_text"] | {"vocab_size": 400, "initializer_range": 0.2}
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    start = tiny.save_model(tmp_path / "start", "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    (start / "preprocessor_config.json").write_text("{}")

    changes = {"model": {"source": str(start)}, "training": {"weightDecay": 0}}
    run = check(work, tmp_path, overlay(METHODS["all-weights"], changes))
    assert run.weights().keys() == load_file(start / "model.safetensors").keys()
    assert (run.out / "model" / "preprocessor_config.json").exists()


def test_weight_that_the_model_holds_in_fp32_is_exported_whole_from_any_stage(work, tmp_path):
    start = tiny.save_model(tmp_path / "start", "glm4_moe")
    spec = {"model": {"source": str(start)}, "lora": {"targetModules": ["q_proj"]}, "zero": {"stage": 2}}
    run, name = train(work, tmp_path, training={"precision": "bf16"}, **spec), "model.layers.1.mlp.gate.weight"
    assert torch.equal(run.weights()[name], load_file(start / "model.safetensors")[name])
