"""Mistakes that tests on CPUs cannot see. Each must fail a test of this suite, and say what it is."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

from dpojob_trainer.distributed.device import Device
from dpojob_trainer.kernels.attention import varlen
from dpojob_trainer.objectives.base import LossInputs
from tests.gpu import kernel_log, launch
from tests.support import simulated_gpu
from tests.support.gpu_jobs import settings
from tests.support.manifests import overlay

pytestmark = pytest.mark.skipif(not simulated_gpu.is_active(), reason="tests the simulated GPU")

SPEC = overlay(settings("lora", "sharded", "bf16"), {"training": {"maxSteps": 1}, "data": {"eval": None}})


def drop_the_waits_between_streams(_rank):
    """ZeRO-3 gathers weights on a stream of its own, which the trainer's passes must wait for."""
    torch.cuda.Stream.wait_stream = lambda *_: None


def vote_with_a_host_tensor(_rank):
    Device.on_any_rank = lambda _, *flags: dist.all_reduce(torch.tensor(flags, dtype=torch.float32))


def leave_the_reference_logps_on_the_host(_rank):
    of = LossInputs.of
    LossInputs.of = lambda *given: dataclasses.replace(of(*given), reference=given[2].cpu())


def refuse_variable_length_attention(rank):
    varlen.can_take = lambda query: False
    kernel_log.record(rank)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (drop_the_waits_between_streams, "Stream race on the simulated GPU"),
        (vote_with_a_host_tensor, "No backend type associated with device type cpu"),
        (leave_the_reference_logps_on_the_host, "Expected all tensors to be on the same device"),
    ],
)
def test_planted_fault_fails_the_job(work, tmp_path, fault, message):
    with pytest.raises(AssertionError):
        launch.train(work, tmp_path, SPEC, fault)
    assert message in "".join(log.read_text() for log in tmp_path.glob("attempt-0/*/log"))


def test_silent_fallback_of_attention_is_noticed(work, tmp_path):
    run = launch.train(work, tmp_path, SPEC, refuse_variable_length_attention)
    with pytest.raises(AssertionError, match="attention fell back"):
        kernel_log.assert_fast_kernels_ran(run.log(), SPEC)
