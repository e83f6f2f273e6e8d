"""On real ranks, in fp32, training gives what TRL's DPOTrainer gives in one process."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.manifests import overlay
from tests.trainer.oracle import trl_run
from tests.trainer.ranks import SHARD_EVERYTHING, handoff, train

TOLERANCE = 1e-5
# 22 pairs in steps of 7: the fourth step has one pair, so a rank runs only a filler, and the fifth starts an epoch.
# The token budget gives several micro-batches, in a number that differs between steps.
COMMON = {
    "data": {"eval": {"source": "pvc://work/eval.jsonl"}},
    "training": {"globalBatchSize": 7, "maxSteps": 6, "microBatchTokens": 48, "weightDecay": 0.1},
    "zero": {"overrides": SHARD_EVERYTHING},
}
METHODS = {
    "all-weights": overlay(COMMON, {"training": {"learningRate": 1e-4}}),
    "lora": overlay(COMMON, {"training": {"learningRate": 2e-3}, "lora": {"rank": 4, "alpha": 8}}),
}


def assert_same(run, expected, start):
    steps = run.metrics("train")
    assert [it["step"] for it in steps] == [it["step"] for it in expected.steps]
    names = {
        "loss": "loss",
        "gradNorm": "grad_norm",
        "learningRate": "learning_rate",
        "rewardMargin": "rewards/margins",
    }
    for ours, theirs in names.items():
        assert [it[ours] for it in steps] == pytest.approx([it[theirs] for it in expected.steps], abs=TOLERANCE), ours
    last, evaluation = run.metrics("eval")[-1], expected.evaluation
    assert last["loss"] == pytest.approx(evaluation["eval_loss"], abs=TOLERANCE)
    assert last["rewardAccuracy"] == pytest.approx(evaluation["eval_rewards/accuracies"])

    model, report = AutoModelForCausalLM.from_pretrained(run.out / "model", output_loading_info=True)
    assert not any(report.values())
    # A key's bias moves every score of a query alike, so its gradient is rounding noise, which Adam then amplifies.
    noise = ("c_attn.bias", "query_key_value.bias")
    ours, theirs = (
        {k: v for k, v in it.items() if not k.endswith(noise)} for it in (model.state_dict(), expected.model)
    )
    torch.testing.assert_close(ours, theirs, atol=TOLERANCE, rtol=0)
    before = AutoModelForCausalLM.from_pretrained(start)
    assert max((ours[name] - before.state_dict()[name]).abs().max() for name in ours) > 10 * TOLERANCE
    if expected.adapter:
        torch.testing.assert_close(run.weights("adapter"), expected.adapter, atol=TOLERANCE, rtol=0)
        merged = PeftModel.from_pretrained(before, run.out / "adapter").merge_and_unload()
        torch.testing.assert_close(merged.state_dict(), model.state_dict(), atol=1e-6, rtol=0)


def check(work, tmp_path, spec, ranks=2):
    job = handoff(work, tmp_path, **spec)
    run = train(work, tmp_path, ranks, **spec)
    assert_same(run, trl_run(job, tmp_path / "trl"), job.path(job.spec.model.source))
    return run


@pytest.fixture(scope="module")
def expected(work, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("trl")
    return {name: trl_run(handoff(work, scratch, **spec), scratch) for name, spec in METHODS.items()}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("stage", range(4))
def test_each_zero_stage_on_two_ranks_matches_trl_and_really_shards(work, tmp_path, expected, stage, method):
    oracle = expected[method]
    run = train(work, tmp_path, **overlay(METHODS[method], {"zero": {"stage": stage}}))

    assert_same(run, oracle, work / "model")
    assert "; packed pairs" in run.log()
    assert run.held("weights") == pytest.approx([oracle.total / (2 if stage == 3 else 1)] * 2, rel=0.01)
    assert run.held("adam") == pytest.approx([oracle.trained / (2 if stage else 1)] * 2, rel=0.01)
    assert max(it["grad_norm"] for it in oracle.steps) > 1, "clipping never applied"
    assert run.log(1) == ""


LAYOUTS = {
    "one-rank": (1, {}),
    "three-ranks": (3, {}),
    "default-persistence": (2, {"zero": {"overrides": None}}),
    "plain-rows": (2, {"training": {"packing": False}}),
    "one-pass": (2, {"training": {"microBatchTokens": 4096}}),
    "recomputed": (2, {"training": {"gradientCheckpointing": True}}),
    "offload-2": (2, {"zero": {"stage": 2, "offloadOptimizer": True}}),
    "offload-3": (2, {"zero": {"offloadOptimizer": True, "offloadParameters": True}}),
    "evaluated-often": (2, {"training": {"evalEverySteps": 2}}),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_does_not_change_the_result(work, tmp_path, expected, layout, method):
    ranks, changes = LAYOUTS[layout]
    run = train(work, tmp_path, ranks, **overlay(METHODS[method], changes))
    assert_same(run, expected[method], work / "model")
    assert [it["step"] for it in run.metrics("eval")] == ([0, 2, 4, 6] if layout == "evaluated-often" else [0, 6])
    assert run.metrics("train")[0]["rewardMargin"] == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"training": {"schedule": "linear", "warmupRatio": 0.3, "maxGradNorm": 0}, "zero": {"stage": 0}},
        {"training": {"schedule": "constant", "warmupSteps": 2, "maxGradNorm": 0}, "loss": {"beta": 0.05}},
        {"training": {"maxSteps": None, "epochs": 2, "seed": 7}, "lora": {"targetModules": ["q_proj", "v_proj"]}},
    ],
    ids=["linear-unclipped", "constant-beta", "epochs-seed-targets"],
)
def test_settings_mean_what_they_mean_in_trl(work, tmp_path, changes):
    check(work, tmp_path, overlay(METHODS["lora"], changes))


def test_conversations_match_trl(work, tmp_path):
    files = {
        name: {"source": str(tiny.write_rows(tmp_path / name, map(tiny.as_chat, tiny.text_rows(count, seed=count))))}
        for name, count in (("train", 14), ("eval", 3))
    }
    check(work, tmp_path, overlay(METHODS["lora"], {"data": files}))


@pytest.mark.parametrize(
    ("architecture", "method", "choice"),
    [
        ("qwen3", "all-weights", "; packed pairs"),
        ("mistral", "lora", "; packed pairs"),
        ("gemma2", "all-weights", "; packed pairs"),
        ("gpt2", "lora", "; packed pairs"),
        ("mixtral", "all-weights", "; packed pairs"),
        ("mixtral", "lora", "; packed pairs"),
        ("bloom", "lora", "attention cannot be replaced"),
        ("lfm2", "all-weights", "layers of type conv"),
    ],
)
def test_other_architectures_match_trl_under_zero3(work, tmp_path, architecture, method, choice):
    model = tiny.save_model(tmp_path / "start", architecture)
    assert choice in check(work, tmp_path, overlay(METHODS[method], {"model": {"source": str(model)}})).log()
