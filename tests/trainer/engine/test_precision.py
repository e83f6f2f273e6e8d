"""bf16 and fp16: what rounding would lose is kept."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from dpojob_trainer.engine.loss_scale import LossScale
from tests.support import tiny
from tests.support.compare import METHODS, oracle
from tests.support.manifests import PLAIN_TEXT, overlay
from tests.support.plain_loop import margins, read_pairs
from tests.support.ranks import attempt, job_config, the_failure, train
from tests.support.sweeps import exhaustive
from tests.support.tampers import allow_fp16, start_at_a_scale_that_overflows

WIDE = {"output": {"dtype": "fp32"}}


@pytest.fixture(scope="module")
def narrow(work, tmp_path_factory):
    """A model stored in bf16, as most are, with weights of the usual size."""
    folder = tiny.save_model(tmp_path_factory.mktemp("narrow"), num_hidden_layers=4, initializer_range=0.05)
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).float().save_pretrained(folder)
    return {"model": {"source": str(folder)}}


def update(weights, start):
    before = load_file(start / "model.safetensors")
    return torch.cat([(weights[name].float() - weight).flatten() for name, weight in sorted(before.items())])


NARROW_SUMS = {"stage": 1, "overrides": {"data_types": {"grad_accum_dtype": "bf16"}}}


@pytest.mark.parametrize(
    ("precision", "method", "zero"),
    [
        *(("bf16", "lisa", {"stage": stage}) for stage in (0, 1, 3)),
        exhaustive("bf16", "lisa", {"stage": 2}),
        ("bf16", "lisa", NARROW_SUMS),
        ("bf16", "lisa", {"offloadOptimizer": True, "offloadParameters": True}),
        ("bf16", "tr-dpo", {"stage": 0}),
        ("bf16", "tr-dpo", {"stage": 2, "offloadOptimizer": True}),
        ("bf16", "tr-dpo-lora", {}),
        ("bf16", "all-weights", {}),
        *(("fp16", "lisa", {"stage": stage}) for stage in (0, 2, 3)),
        exhaustive("fp16", "lisa", {"stage": 1}),
    ],
    ids=str,
)
@pytest.mark.matrix
def test_updates_far_below_the_rounding_of_a_weight_are_those_of_fp32(work, tmp_path, narrow, precision, method, zero):
    """At the default rates, a step is a hundredth of the gap between two bf16 values."""
    changes = narrow | WIDE | {"training": {"precision": precision, "learningRate": None}, "zero": zero}
    spec = overlay(METHODS[method], changes)
    job = job_config(work, tmp_path, **spec)
    run, expected = train(work, tmp_path, tamper=allow_fp16, **spec), oracle(job, tmp_path / "trl")

    ours, theirs = (update(weights, job.path(job.spec.model.source)) for weights in (run.weights(), expected.model))
    assert (ours - theirs).norm() < 0.15 * theirs.norm()
    assert run.metrics("train")[0]["loss"] == pytest.approx(math.log(2))
    norms = [line["gradNorm"] for line in run.metrics("train")]
    assert norms == pytest.approx([step["grad_norm"] for step in expected.steps], rel=0.05)
    assert "; packed pairs" in run.log() and "Warning" not in run.log()


@pytest.mark.parametrize("lora", [None, {}], ids=["all-weights", "lora"])
@pytest.mark.matrix
def test_bf16_at_the_default_rate_moves_the_bf16_export_towards_the_chosen(work, tmp_path, narrow, lora):
    spec = narrow | {"lora": lora, "training": {"precision": "bf16", "maxSteps": 50, "globalBatchSize": 4}}
    spec["data"] = PLAIN_TEXT
    run, job = train(work, tmp_path, ranks=2, **spec), job_config(work, tmp_path, **spec)

    assert {weight.dtype for weight in run.weights().values()} == {torch.bfloat16}
    folders = run.out / "model", job.spec.model.source
    exported, start = (AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for folder in folders)
    assert (margins(exported, start, list(read_pairs(job, "pvc://work/eval.jsonl")), 0.1) > 0).all()


@pytest.mark.parametrize("zero", [{"stage": 0}, {"stage": 2, "offloadOptimizer": True}, {"stage": 3}], ids=str)
@pytest.mark.slow
def test_step_that_overflows_in_fp16_is_run_again_and_not_skipped(work, tmp_path, zero):
    spec = overlay(METHODS["lora"], {"training": {"precision": "fp16"}, "zero": zero})
    run = train(work, tmp_path, tamper=start_at_a_scale_that_overflows, **spec)
    expected = oracle(job_config(work, tmp_path, **spec), tmp_path / "trl").steps
    for ours, theirs in (("loss", "loss"), ("gradNorm", "grad_norm")):
        assert [line[ours] for line in run.metrics("train")] == pytest.approx(
            [step[theirs] for step in expected], rel=0.02
        )
    assert "OVERFLOW" not in run.log()


def test_scale_halves_until_one_and_doubles_after_a_long_calm():
    scale = LossScale(4)
    assert [scale.lower() for _ in range(3)] == [True, True, False]
    for _ in range(2000):
        scale.held()
    assert scale.value == 4


def test_model_that_overflows_fp16_is_refused_before_training(work, tmp_path):
    start = tiny.save_model(tmp_path / "start")
    file = start / "model.safetensors"
    save_file({name: weight * 300 for name, weight in load_file(file).items()}, file)
    run = attempt(work, tmp_path, tamper=allow_fp16, model={"source": str(start)}, training={"precision": "fp16"})
    assert "not finite. Use bf16 or fp32" in the_failure(run).message
