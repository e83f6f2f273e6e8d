"""A warm-up starts at a rate of zero, so it must leave a step that learns."""

import pytest
import torch
from safetensors.torch import load_file

from dpojob_trainer.engine.optimizer import learning_rates
from tests.support.ranks import attempt, job_config, the_failure, train


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant"])
@pytest.mark.parametrize("ratio", [0.01, 0.1, 0.5, 0.99])
def test_ratio_always_leaves_a_step_at_the_full_rate(work, tmp_path, schedule, ratio):
    job = job_config(work, tmp_path, training={"warmupRatio": ratio, "schedule": schedule, "learningRate": 0.5})
    for steps in range(1, 12):
        assert max(map(learning_rates(job, steps), range(1, steps + 1))) == 0.5


def test_run_of_one_step_learns_whatever_its_ratio(work, tmp_path):
    run = train(work, tmp_path, 1, training={"warmupRatio": 0.1, "globalBatchSize": 32})
    start = load_file(work / "model" / "model.safetensors")
    assert run.progress().step == 1
    assert not any(torch.equal(weight, start[name]) for name, weight in run.weights().items() if weight.ndim > 1)


def test_steps_that_take_the_whole_run_are_refused_before_any_weight_loads(work, tmp_path):
    run = attempt(work, tmp_path, 1, training={"warmupSteps": 3, "maxSteps": 3})
    failure = the_failure(run)
    assert failure.reason == "BadSpec" and "Lower it to 2 or less, or raise training.maxSteps" in failure.message
    assert "ZeRO" not in run.log()
