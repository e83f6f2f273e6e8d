"""`dpojob run` on GPUs, over NCCL: two if there are two, and otherwise one."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.manifests import overlay, read_metrics
from tests.trainer.compare import METHODS, assert_same, oracle
from tests.trainer.ranks import Run, handoff

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# The other tests keep DeepSpeed on the CPU, through the environment that these would inherit.
WORKERS = {"gpusPerReplica": min(2, torch.cuda.device_count()), "env": [{"name": "DS_ACCELERATOR", "value": "cuda"}]}
FP32 = {"training": {"precision": "fp32"}}
CASES = {
    **{f"stage-{stage}": {"zero": {"stage": stage}} for stage in range(4)},
    "plain-rows": {"training": {"packing": False}},
    "offload": {"zero": {"offloadOptimizer": True, "offloadParameters": True}},
}


def train_on_gpus(job, spec):
    result = job.write(**spec, workers=WORKERS).run()
    assert result.returncode == 0
    assert torch.cuda.get_device_name() in result.stdout
    assert ("; packed pairs" in result.stdout) == spec["training"].get("packing", True)
    return Run(job.out, [], [])


def assert_matches_trl_on_a_cpu(job, spec, scratch):
    settings = handoff(job.work, scratch, **spec)
    run = train_on_gpus(job, overlay(spec, FP32))
    assert_same(run, oracle(settings, scratch / "trl"), settings.path(settings.spec.model.source))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", CASES)
def test_fp32_matches_trl(job, tmp_path, case, method):
    assert_matches_trl_on_a_cpu(job, overlay(METHODS[method], CASES[case]), tmp_path)


@pytest.mark.parametrize("architecture", ["mistral", "gemma2", "mixtral"])
def test_windows_soft_caps_and_experts_match_trl(job, tmp_path, architecture):
    model = {"source": str(tiny.save_model(tmp_path / "start", architecture))}
    assert_matches_trl_on_a_cpu(job, overlay(METHODS["lora"], {"model": model}), tmp_path)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", CASES)
def test_default_precision_is_bf16_and_follows_trl_in_fp32(job, tmp_path, case, method):
    spec = overlay(METHODS[method], CASES[case])
    train_on_gpus(job, spec)
    expected = oracle(handoff(job.work, tmp_path, **spec), tmp_path / "trl").steps
    for ours, theirs in (("loss", "loss"), ("gradNorm", "grad_norm")):
        found = [it[ours] for it in read_metrics(job.out, "train")]
        assert found == pytest.approx([it[theirs] for it in expected], rel=0.1)
    assert AutoModelForCausalLM.from_pretrained(job.out / "model").dtype == torch.bfloat16
