"""A checkpoint gives one export, whether any layout of ranks or `dpojob export` makes it."""

import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tests.support.adapters import from_adapter
from tests.support.command import DPOJOB
from tests.support.compare import METHODS
from tests.support.destinations import snapshot
from tests.support.export_command import arguments, assert_same_bytes, export
from tests.support.manifests import overlay
from tests.support.ranks import Run, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

BF16 = {"output": {"dtype": "bf16"}}
SHORT = {"training": {"maxSteps": 3}}


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("lora", BF16),
        pytest.param("lisa", BF16, marks=pytest.mark.matrix),
        pytest.param("lora", {"training": {"precision": "bf16"}}, marks=pytest.mark.matrix),
    ],
    ids=["lora-in-fp32", "lisa-in-fp32", "lora-in-bf16"],
)
def test_checkpoint_exports_the_same_bytes_on_any_layout(work, tmp_path, method, changes):
    spec = overlay(overlay(METHODS[method], SHORT), changes)
    first = train(work, tmp_path, **spec)
    assert {weight.dtype for weight in first.weights().values()} == {torch.bfloat16}

    for ranks, zero in ((1, {"stage": 0}), (3, {"stage": 2, "offloadOptimizer": True})):
        folder = tmp_path / str(ranks)
        shutil.copytree(first.out, folder / "out", ignore=shutil.ignore_patterns("model", "adapter"))
        assert "\nstep " not in train(work, folder, ranks, **spec | {"zero": zero}).log()
        assert_same_bytes(folder / "out", first.out)
    assert export(work, first.out, tmp_path / "to", spec)[0] == 0
    assert_same_bytes(tmp_path / "to", first.out)


@pytest.mark.parametrize(
    ("kind", "method", "precision"),
    [
        ("experts", "lora", "bf16"),
        ("tied-ends", "lora", "fp32"),
        ("ends-apart", "lisa", "bf16"),
        ("biases", "lora", "fp32"),
        ("experts", "all-weights", "fp32"),
        ("own-shape", "lisa", "fp32"),
    ],
)
@pytest.mark.matrix
def test_command_gives_the_jobs_own_export_of_a_run_that_began_with_an_adapter(work, tmp_path, kind, method, precision):
    changes = BF16 | {"training": {"precision": precision, "maxSteps": 1}}
    spec = overlay(from_adapter(tmp_path, method, kind), changes)
    spec |= {"lisa": {"activeLayers": 1}} if method == "lisa" else {}
    run = train(work, tmp_path, **spec)
    assert export(work, run.out, tmp_path / "to", spec)[0] == 0
    assert_same_bytes(tmp_path / "to", run.out)


@pytest.mark.parametrize("architecture", ["glm4_moe", "gpt2"])
def test_command_reads_a_source_in_shards(work, tmp_path, architecture):
    start = tiny.save_model(tmp_path / "start", architecture)
    model = AutoModelForCausalLM.from_pretrained(start)
    (start / "model.safetensors").unlink()
    model.save_pretrained(start, max_shard_size="8KB")
    spec = {"model": {"source": str(start)}, "lora": {}, "training": {"precision": "bf16", "maxSteps": 1}}
    run = train(work, tmp_path, 1, **spec)
    assert export(work, run.out, tmp_path / "to", spec)[0] == 0
    assert_same_bytes(tmp_path / "to", run.out)


EACH_STEP = overlay(METHODS["lora"], {"training": {"maxSteps": 3, "schedule": "constant"}})
EACH_STEP["checkpoint"] = {"everySteps": 1}


@pytest.fixture(scope="module")
def finished(work, tmp_path_factory):
    return train(work, tmp_path_factory.mktemp("finished"), **EACH_STEP)


def test_earlier_step_is_the_model_of_a_run_that_ended_there(work, tmp_path, finished):
    shorter, kept = train(work, tmp_path, **overlay(EACH_STEP, {"training": {"maxSteps": 2}})), snapshot(finished.out)
    code, printed = export(work, finished.out, tmp_path / "to", EACH_STEP, "--step=2")

    assert code == 0 and f"The model is in {tmp_path / 'to' / 'model'}" in printed
    assert_same_bytes(tmp_path / "to", shorter.out)
    assert f"| loss | {shorter.metrics('train')[-1]['loss']:.4g} |" in (tmp_path / "to/model/README.md").read_text()
    assert snapshot(finished.out) == kept


def test_damaged_checkpoint_gives_way_to_the_one_before(work, tmp_path, finished):
    out = shutil.copytree(finished.out, tmp_path / "out")
    next(out.glob("checkpoints/step-00000003/rank-00001-*")).unlink()
    code, printed = export(work, out, tmp_path / "to", EACH_STEP)
    assert code == 0 and "step-00000003 is damaged" in printed and "Exporting step 2" in printed


@pytest.mark.parametrize(
    ("changes", "options", "code", "words"),
    [
        ({}, ["--step=1"], 1, "has no step 1. Give --step one of: 2, 3."),
        ({"lora": {"alpha": 4}}, [], 2, "lora.alpha was 8"),
        ({"model": {"source": "pvc://work/deep"}}, [], 2, "model.source was content"),
        ({"model": {"source": "pvc://models/deep"}}, [], 2, "add --volume models=DIR"),
    ],
)
def test_command_refuses_what_would_give_another_model(work, tmp_path, finished, changes, options, code, words):
    found, printed = export(work, finished.out, tmp_path / "to", overlay(EACH_STEP, changes), *options)
    assert found == code and words in printed and not (tmp_path / "to").exists()


def test_command_overwrites_no_model(work, tmp_path, finished):
    kept = snapshot(out := shutil.copytree(finished.out, tmp_path / "out"))
    code, printed = export(work, out, out, EACH_STEP)
    assert code == 1 and "already exists" in printed and snapshot(out) == kept


PEAK = "import resource, subprocess, sys; subprocess.check_call(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"


@pytest.mark.exhaustive
def test_command_holds_a_layer_at_a_time(work, tmp_path):
    peaks, sizes = [], []
    for layers in (2, 26):
        folder = tmp_path / str(layers)
        start = tiny.save_model(folder / "start", num_hidden_layers=layers, hidden_size=512, intermediate_size=4096)
        spec = {"model": {"source": str(start)}, "lora": {}, "training": {"maxSteps": 1, "globalBatchSize": 1}}
        run = train(work, folder, 1, **spec, data={"maxSamples": 1})
        command = [sys.executable, "-c", PEAK, DPOJOB, *arguments(work, run.out, folder / "to", spec)]
        peaks.append(1024 * int(subprocess.check_output(command).split()[-1]))
        sizes.append((start / "model.safetensors").stat().st_size)
        torch.testing.assert_close(Run(folder / "to", [], []).weights(), run.weights(), atol=0, rtol=0)
    assert peaks[1] - peaks[0] < (sizes[1] - sizes[0]) / 3
