"""Every way to train, on two GPU ranks, against an oracle on the CPU."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.gpu import kernel_log, launch
from tests.gpu.kernel_log import assert_fast_kernels_ran
from tests.support import online_jobs, simulated_gpu, tiny
from tests.support.compare import METHODS, OBJECTIVES, oracle
from tests.support.gpu_jobs import (
    GATHERED,
    LAYOUTS,
    assert_matches_the_oracle,
    differences,
    settings,
    train,
)
from tests.support.long_pairs import in_small_tiles
from tests.support.manifests import CONVERSATIONS, overlay
from tests.support.online_jobs import by_ids
from tests.support.online_oracle import assert_matches, plain_online_run
from tests.support.ranks import Run, job_config
from tests.support.tree_jobs import batches_of, conversation, ranked, tree_job
from tests.support.trl_oracle import trl_run


def with_the_rest_in_the_matrix(chosen, everything):
    return [*chosen, *(pytest.param(*case, marks=pytest.mark.matrix) for case in everything if case not in chosen)]


def assert_follows_the_oracle(run, work, folder, spec, pairs=None):
    """In 16 bits. A wrong gradient moves the weights another way, so their update is compared too.

    For a file of trees, `pairs` are those that it stands for.
    """
    job = job_config(work, folder, **spec)
    expected = trl_run(job, folder / "trl", pairs, batches_of(job)) if pairs else oracle(job, folder / "trl")
    start = AutoModelForCausalLM.from_pretrained(job.path(job.spec.model.source))
    print("Largest differences from the oracle:", differences(run, expected))
    for ours, theirs, tolerance in (("loss", "loss", 0.05), ("gradNorm", "grad_norm", 0.1)):
        found = [step[ours] for step in run.metrics("train")]
        assert found == pytest.approx([step[theirs] for step in expected.steps], rel=tolerance), ours
    exported = AutoModelForCausalLM.from_pretrained(run.out / "model").state_dict()
    ours, theirs = (
        torch.cat([(weights[name] - first).flatten() for name, first in start.state_dict().items()])
        for weights in (exported, expected.model)
    )
    similarity = float(torch.cosine_similarity(ours, theirs, dim=0))
    print("Cosine between the update and the oracle's:", similarity)
    assert similarity > 0.9


@pytest.fixture(scope="module")
def narrow_model(work, tmp_path_factory):
    """Its weights are exact in both 16-bit types, so that the oracle starts from the same ones. It has a window."""
    folder = tiny.save_model(tmp_path_factory.mktemp("narrow"), "mistral", num_hidden_layers=3)
    AutoModelForCausalLM.from_pretrained(folder).half().bfloat16().float().save_pretrained(folder)
    return {"model": {"source": str(folder)}, "output": {"dtype": "fp32"}}


@pytest.mark.parametrize(
    ("method", "layout"),
    with_the_rest_in_the_matrix(
        [("all-weights", "both-offloads"), ("tr-dpo", "gathered"), ("lora", "stage-2"), ("lora", "plain-rows")],
        [(method, layout) for method in METHODS for layout in LAYOUTS],
    ),
)
def test_fp32_matches_the_oracle(work, tmp_path, method, layout):
    spec = settings(method, layout, "fp32")
    run = train(work, tmp_path, spec)
    assert ("gathered between updates" in run.log()) == (layout == "gathered")
    assert_matches_the_oracle(run, work, tmp_path, spec)


@pytest.mark.parametrize(
    ("method", "layout", "precision"),
    with_the_rest_in_the_matrix(
        [("lisa", "recomputed", "auto"), ("tr-dpo-lora", "offloaded-optimizer", "auto"), ("lora", "sharded", "fp16")],
        [
            (method, layout, precision)
            for method, precision in (("tr-dpo-lora", "auto"), ("lisa", "auto"), ("tr-dpo", "fp16"))
            for layout in LAYOUTS
        ],
    ),
)
def test_16_bits_follow_the_oracle_and_the_default_is_bf16(work, tmp_path, narrow_model, method, layout, precision):
    spec = overlay(settings(method, layout, precision), narrow_model)
    run = train(work, tmp_path, spec)
    assert f" in {precision.replace('auto', 'bf16')})" in run.log()
    assert_follows_the_oracle(run, work, tmp_path, spec)


@pytest.mark.parametrize("make", [conversation, pytest.param(ranked, marks=pytest.mark.matrix)])
def test_trees_in_16_bits_follow_their_pairs(work, tmp_path, narrow_model, make):
    changes = narrow_model | {"data": {"eval": None}, "training": {"maxSteps": 2}}
    spec, pairs, _ = tree_job(tmp_path, make, changes)
    assert_follows_the_oracle(train(work, tmp_path, spec), work, tmp_path, spec, pairs)


@pytest.mark.parametrize(
    "name", [name if name == "kto" else pytest.param(name, marks=pytest.mark.matrix) for name in OBJECTIVES]
)
def test_other_objectives_in_fp32_match_their_oracles(work, tmp_path, name):
    spec = overlay(settings("lora", "sharded", "fp32"), OBJECTIVES[name])
    assert_matches_the_oracle(train(work, tmp_path, spec), work, tmp_path, spec)


def in_tiles_with_a_log_of_kernels(rank):
    in_small_tiles(rank)
    kernel_log.record(rank)


@pytest.mark.parametrize(
    ("method", "precision"),
    with_the_rest_in_the_matrix(
        [("lora", "fp32")],
        [(method, precision) for method in ("lora", "all-weights") for precision in ("fp32", "bf16")],
    ),
)
def test_all_that_serves_long_pairs_together_matches_the_oracle(work, tmp_path, narrow_model, method, precision):
    spec = overlay(settings(method, "shared-rows", precision), LAYOUTS["offloaded-activations"] | narrow_model)
    run = launch.train(work, tmp_path, spec, in_tiles_with_a_log_of_kernels)
    assert_fast_kernels_ran(run.log(), spec)
    assert "shared by 2 ranks" in run.log() and "inputs in host memory and their MLPs in tiles" in run.log()
    (assert_matches_the_oracle if precision == "fp32" else assert_follows_the_oracle)(run, work, tmp_path, spec)


def break_triton_on_one_rank(rank):
    from triton.runtime.jit import KernelInterface

    def launch_without_a_compiler(*_):
        raise RuntimeError("Failed to find C compiler.")

    if rank == 1:
        KernelInterface.__getitem__ = launch_without_a_compiler


def test_job_falls_back_and_matches_the_oracle_where_triton_cannot_run(work, tmp_path):
    spec = settings("lora", "sharded", "fp32")
    run = launch.train(work, tmp_path, spec, break_triton_on_one_rank)
    assert "plain rows in place of packed pairs, because they need TRL's output head" in run.log()
    assert re.findall("no fast kernel for ([^,]+),", run.log()) == ["output head", "rotary embedding", "SwiGLU"]
    assert_matches_the_oracle(run, work, tmp_path, spec)


@pytest.mark.matrix
@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "mixtral"])
def test_other_architectures_match_the_oracle(work, tmp_path, architecture):
    model = {"model": {"source": str(tiny.save_model(tmp_path / "start", architecture))}}
    spec = overlay(settings("lora", "sharded", "fp32"), model)
    run = launch.train(work, tmp_path, spec)
    assert "; packed pairs" in run.log() and "no fast kernel" not in run.log()
    assert_matches_the_oracle(run, work, tmp_path, spec)


@pytest.mark.matrix
def test_adapter_and_separate_reference_with_a_sorting_loss_and_offloaded_rmsprop(work, tmp_path):
    changes = {
        "model": {"adapter": str(tiny.save_adapter(tmp_path / "sft", work / "model"))},
        "reference": {"source": "pvc://work/deep"},
        "loss": {"type": "aot", "sftWeight": 0.5},
        "training": {"optimizer": "rmsprop", "learningRate": 1e-5},
    }
    spec = overlay(settings("all-weights", "both-offloads", "fp32"), changes)
    assert_matches_the_oracle(train(work, tmp_path, spec), work, tmp_path, spec)


@pytest.mark.parametrize(
    ("changes", "weights"),
    [([online_jobs.LORA], "sharded"), ([GATHERED], "gathered")],
    ids=["lora-sharded", "all-weights-gathered"],
)
def test_online_training_generates_the_oracles_answers(tmp_path, changes, weights):
    short = {"maxSteps": 3, "precision": "fp32", "microBatchTokens": 96}
    online = {"gatherWeights": weights == "gathered", "maxNewTokens": 6}
    work, spec = (
        online_jobs.fill(tmp_path / "work"),
        online_jobs.online(*changes, {"training": short, "online": online}),
    )
    run = train(work, tmp_path, spec)
    assert f"Generating with {weights} weights" in run.log()
    assert_matches(run, plain_online_run(job_config(work, tmp_path, **spec), by_ids, "cuda"))


@pytest.fixture
def alpaca_files(tmp_path):
    """A file of Alpaca rows, real ones if DPOJOB_TEST_DATA is set, and the same pairs as TRL takes them."""
    if folder := os.environ.get("DPOJOB_TEST_DATA"):
        file = Path(folder, "polite.json")
    else:
        made = [{"instruction": row.pop("prompt"), "input": ""} | row for row in tiny.text_rows(22)]
        (file := tmp_path / "alpaca.json").write_text(json.dumps(made))
    rows = [row for row in json.loads(file.read_text()) if row["chosen"] != row["rejected"]]
    pairs = [
        {
            "prompt": [{"role": "user", "content": "\n".join(filter(None, [row["instruction"], row.get("input")]))}],
            **{side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")},
        }
        for row in rows
    ]
    return Path(file).resolve(), tiny.write_rows(tmp_path / "pairs.jsonl", pairs)


@pytest.mark.parametrize(
    "precision", ["bf16", pytest.param("fp32", marks=[pytest.mark.matrix] * simulated_gpu.is_active())]
)
def test_dpojob_run_trains_and_exports_under_zero3(work, tmp_path, narrow_model, alpaca_files, precision):
    spec = overlay(overlay(settings("lora", "gathered", precision), narrow_model), {"runPolicy": {"maxRestarts": 0}})
    held_out = tiny.write_rows(tmp_path / "eval.jsonl", map(tiny.as_chat, tiny.text_rows(7, seed=1)))
    spec = overlay(spec, {"data": CONVERSATIONS | {"eval": {"source": str(held_out)}}})
    ours, theirs = (overlay(spec, {"data": {"train": {"source": str(file)}}}) for file in alpaca_files)
    job, result = launch.dpojob_run(work, tmp_path, ours, tamper=kernel_log.record)

    assert result.returncode == 0
    assert f"on 2 ranks ({torch.cuda.get_device_name()} in {precision})" in result.stdout
    assert "under ZeRO-3" in result.stdout
    assert_fast_kernels_ran(result.stdout, spec)
    check = assert_matches_the_oracle if precision == "fp32" else assert_follows_the_oracle
    check(Run(job.out, [], []), work, tmp_path, theirs)
