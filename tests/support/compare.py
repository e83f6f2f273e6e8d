"""The settings that the comparisons share, and what it means for a run to match its oracle."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.support.manifests import PLAIN_TEXT, overlay
from tests.support.plain_loop import plain_run
from tests.support.ranks import SHARD_EVERYTHING, Run, job_config, train
from tests.support.trl_oracle import trl_run

TOLERANCE = 1e-5
# 22 pairs in steps of 7: the fourth step has one pair, so a rank runs only a filler, and the fifth starts an epoch.
# The token budget gives several micro-batches, in a number that differs between steps.
_COMMON = {
    "data": PLAIN_TEXT | {"eval": {"source": "pvc://work/eval.jsonl"}},
    "training": {"globalBatchSize": 7, "maxSteps": 6, "microBatchTokens": 48, "weightDecay": 0.1},
    "zero": {"overrides": SHARD_EVERYTHING},
}
METHODS = {
    "all-weights": overlay(_COMMON, {"training": {"learningRate": 1e-4}}),
    "lora": overlay(_COMMON, {"training": {"learningRate": 2e-3}, "lora": {"rank": 4, "alpha": 8}}),
}
# Each side's metrics, and their names in TRL.
SIDES = {
    "rewardChosen": "rewards/chosen",
    "rewardRejected": "rewards/rejected",
    "logpChosen": "logps/chosen",
    "logpRejected": "logps/rejected",
}
SYNC = {"reference": {"sync": {"everySteps": 2, "alpha": 0.6}}}
LISA = {"model": {"source": "pvc://work/deep"}, "lisa": {"activeLayers": 2, "everySteps": 2}}
METHODS |= {
    "tr-dpo": overlay(METHODS["all-weights"], SYNC),
    "tr-dpo-lora": overlay(METHODS["lora"], SYNC),
    "lisa": overlay(METHODS["all-weights"], LISA),
}


def _single(name):
    return {"train": {"source": f"pvc://work/{name}.jsonl"}, "eval": {"source": f"pvc://work/{name}-eval.jsonl"}}


OBJECTIVES = {
    "sft": {"loss": {"type": "sft"}, "data": _single("sft")},
    "kto": {"loss": {"type": "kto", "undesirableWeight": 1.4}, "data": _single("kto")},
    "simpo": {"loss": {"type": "simpo", "beta": 2, "gamma": 0.8, "labelSmoothing": 0.1}},
    "orpo": {"loss": {"type": "orpo", "beta": 0.25}},
    "terms": {"loss": {"terms": [{"type": "sigmoid", "weight": 0.8}, {"type": "bco_pair", "weight": 0.2}]}},
    "ld-dpo": {"loss": {"ldAlpha": 0.3, "sftWeight": 0.2}},
    "dpop": {"loss": {"type": "dpop", "dpopLambda": 5}},
}


def _close_to(value, tolerance=TOLERANCE):
    return pytest.approx(value, abs=tolerance, rel=tolerance) if isinstance(value, float) else value


def assert_weights(ours, theirs, tolerance=TOLERANCE):
    """Asserts that two state dicts agree within the tolerance, except for two weights that may be ten times as far.

    Adam and RMSprop divide a first gradient by its own size. Where that is near their epsilon of 1e-8, as happens to
    about one weight in 100,000, its rounding error becomes a part of a whole step.
    """
    torch.testing.assert_close(ours, theirs, atol=10 * tolerance, rtol=0)
    off = {name: int(((weight - theirs[name]).abs() > tolerance).sum()) for name, weight in ours.items()}
    assert sum(off.values()) <= 2, {name: count for name, count in off.items() if count}


def assert_undisturbed(out, undisturbed, *, tolerance=0):
    """Asserts that `out` has the export and the metrics of a run with no faults, with each step logged once.

    With no tolerance, they must agree bit for bit.
    """
    run = Run(out, [], [])
    assert_weights(run.weights(), undisturbed.weights(), tolerance)
    for split in ("train", "eval"):
        ours, theirs = (
            [line | {"tokensPerSecond": 0, "split": 0, "sources": 0} for line in either.metrics(split)]
            for either in (run, undisturbed)
        )
        assert ours == [{name: _close_to(value, tolerance) for name, value in line.items()} for line in theirs]


def oracle(job, scratch):
    """The expected result of a job: from TRL where it can run the job, and otherwise from the plain loop."""
    spec = job.spec
    return (
        plain_run(job) if spec.lisa or (spec.lora and spec.sync) or spec.loss.type == "dpop" else trl_run(job, scratch)
    )


def _shared_metrics(objective):
    """The metrics that mean the same in TRL's trainer for that objective, with their names there."""
    names = {"rewardMargin": "rewards/margins", **SIDES}
    if objective in ("simpo", "orpo"):
        # Their log-probabilities are per token, which the rewards cover.
        return {ours: theirs for ours, theirs in names.items() if ours.startswith("reward")}
    return names | {"kl": "kl"} if objective == "kto" else names


def assert_same(run, expected, start, losses=True):
    """Asserts that a run has the oracle's metrics and weights, and has moved from the model in `start`.

    Pass `losses=False` when the oracle's losses include a term that the metrics leave out.
    """
    steps = run.metrics("train")
    assert [line["step"] for line in steps] == [line["step"] for line in expected.steps]
    objective = run.progress().objective
    shared = {} if "perplexity" in steps[0] else _shared_metrics(objective)
    names = {"loss": "loss", "gradNorm": "grad_norm", "learningRate": "learning_rate", **shared}
    for ours, theirs in list(names.items())[not losses :]:
        # A step of KTO with one label has no figure for the other.
        found = [line[ours] for line in steps]
        assert found == [_close_to(line.get(theirs)) for line in expected.steps], ours
    last, evaluation = run.metrics("eval")[-1], expected.evaluation
    assert not losses or last["loss"] == pytest.approx(evaluation["eval_loss"], abs=TOLERANCE, rel=TOLERANCE)
    if shared and objective != "kto":
        assert last["rewardAccuracy"] == pytest.approx(evaluation["eval_rewards/accuracies"])
    sides = [name for name in SIDES if name in shared]
    # The tolerance is relative for values beyond 1: near a log-probability of -100, fp32's own step is 8e-6.
    assert {ours: last[ours] for ours in sides} == pytest.approx(
        {ours: evaluation[f"eval_{SIDES[ours]}"] for ours in sides}, abs=TOLERANCE, rel=TOLERANCE
    )

    model, report = AutoModelForCausalLM.from_pretrained(run.out / "model", output_loading_info=True)
    assert not any(report.values())
    # A key's bias shifts a query's attention logits alike, so its gradient is rounding noise, which Adam amplifies.
    noise = ("c_attn.bias", "query_key_value.bias")
    ours, theirs = (
        {name: weight for name, weight in weights.items() if not name.endswith(noise)}
        for weights in (model.state_dict(), expected.model)
    )
    assert_weights(ours, theirs)
    before = AutoModelForCausalLM.from_pretrained(start)
    assert max((ours[name] - before.state_dict()[name]).abs().max() for name in ours) > 10 * TOLERANCE
    if expected.adapter:
        assert_weights(run.weights("adapter"), expected.adapter)
        merged = PeftModel.from_pretrained(before, run.out / "adapter").merge_and_unload()
        torch.testing.assert_close(merged.state_dict(), model.state_dict(), atol=1e-6, rtol=0)


def check(work, tmp_path, spec, ranks=2, tamper=None, losses=True):
    """Trains a job on real ranks, and asserts that it matches its oracle."""
    job = job_config(work, tmp_path, **spec)
    run = train(work, tmp_path, ranks, tamper=tamper, **spec)
    assert_same(run, oracle(job, tmp_path / "trl"), job.path(job.spec.model.source), losses)
    return run
