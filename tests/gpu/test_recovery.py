"""A job on GPUs that is cut short resumes from its checkpoint, and still matches the oracle."""

import functools

import pytest
import torch
from transformers import AutoModelForCausalLM

from dpojob_trainer.checkpoints import host_copy
from dpojob_trainer.engine.engine import Engine
from tests.gpu import launch
from tests.support.compare import TOLERANCE, assert_weights, oracle
from tests.support.faults.sitecustomize import before, kill, run_out_of_memory
from tests.support.gpu_jobs import assert_matches_the_oracle, settings, train
from tests.support.manifests import overlay
from tests.support.ranks import Run, job_config

# LISA draws its layers and TR-DPO moves its reference after step 2, so step 3 has new ones for the checkpoint.
CHECKPOINT = {"checkpoint": {"everySteps": 3}}


def test_copy_to_host_has_every_value_whatever_the_slices_sizes_places_and_types(monkeypatch):
    monkeypatch.setattr(host_copy, "STAGING_BYTES", 4 * 1000)
    values = {str(count): torch.randn(count).bfloat16().float() for count in (3, 997, 0, 1000, 4321, 7, 2500, 1)}
    kinds = [("cuda", torch.float32), ("cuda", torch.bfloat16), ("cpu", torch.float32)] * 3
    # Each source is freed, and its memory used again, as soon as the next is made.
    slices = ((name, part.to(*kind)) for (name, part), kind in zip(values.items(), kinds, strict=False))
    torch.testing.assert_close(dict(host_copy.copy_to_host(slices)), values, atol=0, rtol=0)


def in_step_4(fault, rank):
    if rank == 1:
        before(Engine, "backward", 4, fault)


@pytest.mark.parametrize(
    ("method", "layout", "fault"),
    [
        ("lisa", "both-offloads", kill),
        ("tr-dpo-lora", "sharded", run_out_of_memory),
        pytest.param("tr-dpo", "stage-2", kill, marks=pytest.mark.matrix),
        pytest.param("all-weights", "stage-0", run_out_of_memory, marks=pytest.mark.matrix),
        pytest.param("all-weights", "gathered", kill, marks=pytest.mark.matrix),
    ],
)
def test_resumed_run_matches_the_oracle(work, tmp_path, method, layout, fault):
    spec = overlay(settings(method, layout, "fp32"), CHECKPOINT)
    first = launch.attempt(work, tmp_path, spec, functools.partial(in_step_4, fault))
    assert first.killed[1] if fault is kill else first.failures[1].reason == "OutOfMemory"
    assert [folder.name for folder in (first.out / "checkpoints").glob("step-*")] == ["step-00000003"]

    second = train(work, tmp_path, spec)
    assert "step 4/4" in second.log() and "step 3/4" not in second.log()
    assert_matches_the_oracle(second, work, tmp_path, spec)


@pytest.mark.matrix
@pytest.mark.parametrize(("method", "layout"), [("tr-dpo-lora", "stage-1"), ("lisa", "both-offloads")])
def test_run_that_resumes_from_another_in_a_new_layout_ends_as_an_unbroken_one(work, tmp_path, method, layout):
    def steps(count, layout, **training):
        changes = {"schedule": "constant", "maxSteps": count, **training}
        return overlay(settings(method, layout, "fp32"), {"training": changes})

    parent = train(work, tmp_path / "parent", steps(2, "sharded"))
    checkpoint = parent.out / "checkpoints" / "step-00000002"
    child = train(work, tmp_path / "child", steps(4, layout, resumeFrom=str(checkpoint)))

    expected = oracle(job_config(work, tmp_path, **steps(4, layout)), tmp_path / "trl")
    losses = [step["loss"] for step in expected.steps[2:]]
    assert [step["loss"] for step in child.metrics("train")] == pytest.approx(losses, abs=TOLERANCE)
    assert_weights(AutoModelForCausalLM.from_pretrained(child.out / "model").state_dict(), expected.model)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("fault", "reason"), [("kill", "Crashed"), ("hang", "Stalled"), ("run_out_of_memory", "OutOfMemory")]
)
def test_dpojob_run_restarts_after_a_fault_and_still_matches(work, tmp_path, fault, reason):
    restart = {"timeouts": {"stallSeconds": 30}, "runPolicy": {"maxRestarts": 1}}
    spec = overlay(settings("tr-dpo-lora", "sharded", "fp32"), CHECKPOINT | restart)
    job, result = launch.dpojob_run(work, tmp_path, spec, faults=[[fault, 4, 0]])

    assert result.returncode == 0
    assert (job.status()["restarts"], job.status()["lastFailure"]["reason"]) == (1, reason)
    assert_matches_the_oracle(Run(job.out, [], []), work, tmp_path, spec)
