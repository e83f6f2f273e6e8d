"""On real ranks, in fp32, each setting and each architecture gives what TRL's DPOTrainer gives in one process."""

from typing import get_args

import pytest
from safetensors.torch import load_file
from trl import DPOConfig

from dpojob_api.spec.loss import LossType
from dpojob_api.status.failures import JobError
from tests.support import tiny
from tests.support.compare import METHODS, check
from tests.support.manifests import CONVERSATIONS, overlay

IN_TRLS_DPO = [name for name in get_args(LossType) if name not in ("dpop", "simpo", "orpo", "kto")]
SMOOTHED = ("robust", "udpo", "exo_pair", "aot", "aot_unpaired")


def test_every_loss_of_trl_is_offered():
    help_text = DPOConfig.__dataclass_fields__["loss_type"].metadata["help"]
    assert set(IN_TRLS_DPO) == set(help_text.split("'")[1::2])


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in ("sigmoid", "ipo") else pytest.mark.matrix) for name in IN_TRLS_DPO],
)
def test_loss_matches_trl(work, tmp_path, name):
    loss = {"type": name, "labelSmoothing": 0.1 * (name in SMOOTHED)}
    check(
        work,
        tmp_path,
        overlay(
            METHODS["lora"],
            {"loss": loss, "training": {"learningRate": 5e-4}, "zero": {"stage": 3 if "aot" in name else 2}},
        ),
    )


def test_rank_stabilized_lora_matches_peft_and_is_fixed_for_the_run(work, tmp_path):
    spec = overlay(METHODS["lora"], {"lora": {"rsLora": True}, "training": {"learningRate": 5e-4, "maxSteps": 2}})
    assert "rsLora: true" in (check(work, tmp_path, spec, ranks=1).out / "adapter" / "README.md").read_text()
    with pytest.raises(JobError, match=r"lora\.rsLora was true, and is now unset"):
        check(work, tmp_path, overlay(spec, {"lora": {"rsLora": False}}), ranks=1)


@pytest.mark.parametrize(("architecture", "zero"), [("mixtral", {}), ("olmoe", {"overrides": None})])
def test_routers_loss_matches_trl_on_the_same_batches(work, tmp_path, architecture, zero):
    spec = {
        "model": {"source": str(tiny.save_model(tmp_path / "start", architecture))},
        "zero": zero,
        "loss": {"routerAuxWeight": 0.5},
        "training": {"packing": False, "microBatchTokens": 4096},
    }
    check(work, tmp_path, overlay(METHODS["all-weights"], spec), ranks=1, losses=False)


@pytest.mark.parametrize(
    "changes",
    [
        {"training": {"schedule": "linear", "warmupRatio": 0.3, "maxGradNorm": 0}, "zero": {"stage": 0}},
        {"training": {"schedule": "constant", "warmupSteps": 2, "maxGradNorm": 0}, "loss": {"beta": 0.05}},
        {"training": {"maxSteps": None, "epochs": 2, "seed": 7}, "lora": {"targetModules": ["q_proj", "v_proj"]}},
        {"loss": {"sftWeight": 0.7}, "training": {"optimizer": "rmsprop", "learningRate": 1e-4}},
        {"loss": {"type": "udpo"}, "training": {"optimizer": "rmsprop", "learningRate": 1e-4}, "zero": {"stage": 1}},
    ],
    ids=["linear-unclipped", "constant-beta", "epochs-seed-targets", "sft-rmsprop", "unsmoothed-rmsprop"],
)
@pytest.mark.matrix
def test_settings_mean_what_they_mean_in_trl(work, tmp_path, changes):
    check(work, tmp_path, overlay(METHODS["lora"], changes))


def test_conversations_match_trl(work, tmp_path):
    files = {
        name: {"source": str(tiny.write_rows(tmp_path / name, map(tiny.as_chat, tiny.text_rows(count, seed=count))))}
        for name, count in (("train", 14), ("eval", 3))
    }
    check(work, tmp_path, overlay(METHODS["lora"], {"data": CONVERSATIONS | files}))


@pytest.mark.parametrize(
    ("architecture", "method", "choice"),
    [
        ("qwen3", "all-weights", "; packed pairs"),
        ("mistral", "lora", "; packed pairs"),
        ("gemma2", "all-weights", "; packed pairs"),
        ("gemma3_text", "lora", "; packed pairs"),
        ("gpt_neox", "all-weights", "; packed pairs"),
        ("qwen3_moe", "lora", "; packed pairs"),
        ("mixtral", "tr-dpo", "; packed pairs"),
        ("mixtral", "lisa", "; packed pairs"),
        ("gpt2", "lora", "; packed pairs"),
        ("mixtral", "lora", "; packed pairs"),
        ("bloom", "lora", "attention cannot be replaced"),
        ("lfm2", "all-weights", "layers of type conv"),
    ],
)
@pytest.mark.matrix
def test_other_architectures_match_trl_under_zero3(work, tmp_path, architecture, method, choice):
    model = tiny.save_model(tmp_path / "start", architecture)
    one_layer = {"lisa": {"activeLayers": 1}} if method == "lisa" else {}
    run = check(work, tmp_path, overlay(METHODS[method], {"model": {"source": str(model)}, **one_layer}))
    assert choice in run.log()
    assert run.weights().keys() == load_file(model / "model.safetensors").keys()
