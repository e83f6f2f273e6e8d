"""The values that follow from a spec, such as its defaults, timers and DeepSpeed configuration."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dpojob_api.lifecycle.job_config import read_job_config
from dpojob_api.spec.locations import path_of
from dpojob_api.spec.manifest import parse
from dpojob_api.spec.resolved import resolve
from dpojob_api.spec.timeouts import Timeouts
from dpojob_api.spec.zero import deepspeed_config
from dpojob_api.status.failures import Failure, JobError, root_cause
from tests.support.manifests import manifest


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, {"learningRate": 5e-7, "processesPerReplica": 1, "gradientCheckpointing": False, "epochs": 1}),
        ({"lora": {}}, {"learningRate": 5e-6, "mergeAdapter": True}),
        ({"lora": {}, "output": {"mergeAdapter": False}}, {"mergeAdapter": False}),
        ({"workers": {"gpusPerReplica": 8}}, {"processesPerReplica": 8, "gradientCheckpointing": True}),
        ({"training": {"maxSteps": 5}, "workers": {"image": "mine"}}, {"epochs": None, "image": "mine"}),
    ],
)
def test_dependent_defaults(spec, expected):
    resolved = resolve(parse(manifest(**spec)).spec, "theirs").to_json()
    assert {key: resolved.get(key) for key in expected} == expected


def test_overrides_reach_into_the_deepspeed_config_and_leave_the_rest():
    overrides = {"zero_optimization": {"offload_optimizer": {"pin_memory": False}}}
    zero = parse(manifest(zero={"stage": 2, "offloadOptimizer": True, "overrides": overrides})).spec.zero
    config = deepspeed_config(zero, max_grad_norm=0, on_gpus=True)
    assert config["gradient_clipping"] == 0
    assert config["zero_optimization"] == {
        "stage": 2,
        "overlap_comm": True,
        "offload_optimizer": {"device": "cpu", "pin_memory": False},
    }


@given(st.integers(1, 10**5), st.integers(1, 10**5))
def test_each_timer_fires_after_the_one_that_it_backs_up(stall, shutdown):
    timeouts = Timeouts.model_validate({"stallSeconds": stall, "shutdownSeconds": shutdown})
    monitor = int(timeouts.nccl_env()["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"])
    assert timeouts.startup_seconds < timeouts.join_seconds
    assert stall < timeouts.silence_seconds < timeouts.collective_seconds < monitor
    assert shutdown < shutdown + timeouts.kill_seconds < timeouts.grace_seconds < timeouts.dead_node_seconds


def test_torch_reads_every_nccl_variable_that_is_set():
    folder = Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d"
    headers = "".join((folder / header).read_text() for header in ("ProcessGroupNCCL.hpp", "FlightRecorder.hpp"))
    assert [name for name in Timeouts().nccl_env() if f'"{name}"' not in headers] == []


@pytest.mark.parametrize(
    ("location", "path"),
    [("pvc://a/x/y", "/a/x/y"), ("pvc://a", "/a"), ("pvc://a//etc", "/a/etc"), ("x/y", "/base/x/y"), ("/x", "/x")],
)
def test_locations(location, path):
    assert path_of(location, {"a": "/a"}, "/base") == Path(path)


def test_a_cause_outranks_its_echoes():
    stopped, lost, data, crash = (
        Failure(reason=reason, message="") for reason in ("Preempted", "PeerLost", "BadData", "Crashed")
    )
    assert root_cause([stopped, lost, data, crash]) is data
    assert root_cause([stopped, lost]) is lost


@pytest.mark.parametrize("text", ["a", "語", "\x01", "\udc80"])
def test_any_failure_fits_a_termination_message(text):
    report = Failure(reason="BadData", message=f"start{text * 5000}").brief().model_dump_json()
    assert len(report.encode()) <= 2048
    assert json.loads(report)["message"].startswith("start")


def test_job_file_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "job.json").write_text('{"version": 2}')
    with pytest.raises(JobError, match="version 2"):
        read_job_config(tmp_path)
