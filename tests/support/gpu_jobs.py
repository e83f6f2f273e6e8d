"""Jobs on a real or simulated GPU, and their comparison with an oracle."""

import torch
from transformers import AutoModelForCausalLM

from tests.gpu import kernel_log, launch
from tests.gpu.kernel_log import assert_fast_kernels_ran
from tests.support.compare import METHODS, assert_same, oracle
from tests.support.manifests import overlay
from tests.support.ranks import job_config

# The fourth step has one pair, so one rank runs only a filler.
FOUR_STEPS = {"training": {"maxSteps": 4}}
GATHERED = {"zero": {"overrides": None}}
LAYOUTS = {
    "sharded": {},
    "gathered": GATHERED,
    **{f"stage-{stage}": {"zero": {"stage": stage, "overrides": None}} for stage in range(3)},
    **{f"stage-{stage}-offloaded": {"zero": {"stage": stage, "offloadOptimizer": True}} for stage in (1, 2)},
    "offloaded-optimizer": {"zero": {"offloadOptimizer": True}},
    "offloaded-parameters": {"zero": {"offloadParameters": True}},
    "both-offloads": {"zero": {"offloadOptimizer": True, "offloadParameters": True}},
    "recomputed": {"training": {"gradientCheckpointing": True}},
    "offloaded-activations": {"training": {"offloadActivations": True}},
    "shared-rows": {"training": {"sequenceParallel": 2}} | launch.ON_GPUS,
    "plain-rows": {"training": {"packing": False}},
}


def settings(method, layout, precision):
    spec = overlay(overlay(METHODS[method], FOUR_STEPS), LAYOUTS[layout])
    return overlay(spec, {"training": {"precision": precision}})


def train(work, folder, spec):
    run = launch.train(work, folder, spec, kernel_log.record)
    assert f"on 2 ranks ({torch.cuda.get_device_name()} in " in run.log()
    assert_fast_kernels_ran(run.log(), spec)
    return run


def assert_matches_the_oracle(run, work, folder, spec):
    job = job_config(work, folder, **spec)
    expected = oracle(job, folder / "trl")
    print("Largest differences from the oracle:", differences(run, expected))
    assert_same(run, expected, job.path(job.spec.model.source))


def differences(run, expected):
    steps, exported = run.metrics("train"), AutoModelForCausalLM.from_pretrained(run.out / "model").state_dict()
    found = {
        ours: max(abs(step[ours] - other[theirs]) for step, other in zip(steps, expected.steps, strict=True))
        for ours, theirs in (("loss", "loss"), ("gradNorm", "grad_norm"))
    }
    return found | {
        "weights": max(float((exported[name] - weight).abs().max()) for name, weight in expected.model.items())
    }
