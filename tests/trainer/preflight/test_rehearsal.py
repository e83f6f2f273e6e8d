"""What would fail at the end fails before step 1, and trying it changes nothing."""

import collections
import os
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dpojob_api.lifecycle.restart import end_attempt
from dpojob_api.status.status import now
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.microbatches import largest_micro_batch, micro_batches
from dpojob_trainer.destination.stretches import VolumeStretches
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.export import load_back, small_files
from dpojob_trainer.export.exporter import Exporter
from dpojob_trainer.logprobs.packed import PackedPairs
from dpojob_trainer.preflight import rehearsal
from dpojob_trainer.zero.resident import may_stay_gathered
from tests.support import tiny
from tests.support.compare import METHODS
from tests.support.manifests import overlay
from tests.support.ranks import attempt, job_config, the_failure, train

PARTS = st.integers(1, 60).map(lambda length: [0] * length)


@given(st.lists(st.builds(Example, PARTS, st.tuples(PARTS, PARTS)), min_size=1, max_size=30), st.data())
def test_no_step_has_a_larger_micro_batch_than_the_rehearsed_one(pairs, data):
    batch, ranks, budget = (data.draw(st.integers(1, most)) for most in (12, 4, 600))
    cost, step = PackedPairs().cost, data.draw(st.permutations(pairs))[:batch]
    real = max(
        cost([step[index] for index in one]) for rank in micro_batches(step, ranks, budget, cost) for one in rank
    )
    rehearsed = cost(largest_micro_batch(pairs, batch, ranks, budget, cost))
    # Cutting the last pair to fit rounds each of its three parts down.
    assert real - 4 <= rehearsed <= max(budget, *(cost([pair]) for pair in pairs))


def refuse(*_arguments, **_options):
    raise ValueError("refused")


def lose_the_tokenizers_template(_rank):
    write = load_back.write_files
    load_back.write_files = lambda folder, files: write(folder, files | {"chat_template.jinja": b"Another"})


def lose_a_change_of_the_config(_rank):
    def edit(files, *_arguments, **_options):
        files["config.json"] = files["config.json"].replace(b"silu", b"gelu")

    small_files.edit_config = edit


def break_writing(_rank):
    VolumeStretches.write = refuse


def break_a_gather_on_rank_1(rank):
    if rank == 1:
        Exporter._value = refuse


def break_the_optimizer(_rank):
    torch.optim.AdamW.step = refuse


def run_out_of_memory_on_long_rows(_rank):
    call = Engine.__call__

    def limited(engine, **inputs):
        if inputs["input_ids"].numel() > 200:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return call(engine, **inputs)

    Engine.__call__ = limited


def leave_little_space(_rank):
    usage = shutil.disk_usage
    shutil.disk_usage = lambda path: usage(path)._replace(free=50_000)


@pytest.mark.parametrize(
    ("tamper", "long_file", "reason", "words"),
    [
        (lose_the_tokenizers_template, None, "BadModel", "differs in the chat template"),
        (lose_a_change_of_the_config, None, "BadModel", "differs in hidden_act in config.json"),
        (break_writing, None, "Crashed", "refused"),
        (break_a_gather_on_rank_1, None, "Crashed", "refused"),
        (break_the_optimizer, None, "Crashed", "refused"),
        (run_out_of_memory_on_long_rows, "train", "OutOfMemory", "microBatchTokens"),
        (run_out_of_memory_on_long_rows, "eval", "OutOfMemory", "even alone. Set training.sequenceParallel: 2."),
        (leave_little_space, None, "StorageFull", "has 0.1 MB free. The export takes 0.2 MB"),
    ],
)
def test_late_failure_comes_in_the_rehearsal_on_every_rank(work, tmp_path, tamper, long_file, reason, words):
    rows = tiny.text_rows(41, seed=3)
    rows[20]["prompt"] = " cat" * 300
    data = {long_file: {"source": str(tiny.write_rows(tmp_path / "long.jsonl", rows))}} if long_file else {}
    run = attempt(work, tmp_path, tamper=tamper, **overlay(METHODS["lisa"], {"data": data}))

    failure = the_failure(run)
    assert failure.reason == reason and words in failure.message
    assert run.progress().activity == "Rehearsing"
    assert run.metrics("train") == []


@pytest.mark.parametrize(("zero", "again"), [({}, False), ({"overrides": None}, True)])
def test_one_pair_that_does_not_fit_gets_another_attempt_only_if_the_weights_were_gathered(work, tmp_path, zero, again):
    rows = [row | {"prompt": " cat" * 300} for row in tiny.text_rows(1)]
    data = {"train": {"source": str(tiny.write_rows(tmp_path / "long.jsonl", rows))}}
    spec = overlay(METHODS["lora"], {"data": data, "zero": zero, "training": {"gradientCheckpointing": False}})
    job, run = (
        job_config(work, tmp_path, **spec),
        attempt(work, tmp_path, tamper=run_out_of_memory_on_long_rows, **spec),
    )

    history = end_attempt(job.history, job.spec.run_policy, the_failure(run), now())
    assert history.failed != again and may_stay_gathered(job) == again
    assert not may_stay_gathered(job.model_copy(update={"history": history}))
    advice = "even alone. Set training.gradientCheckpointing: true, or training.sequenceParallel: 2. Or give"
    message = the_failure(run).message
    assert (advice in message, "Lower training.microBatchTokens" in message) == (not again, again)


@pytest.mark.exhaustive
def test_one_pair_that_does_not_fit_does_on_the_ranks_that_are_advised_to_share_it(work, tmp_path):
    rows = [row | {"prompt": " cat" * 300} for row in tiny.text_rows(1)]
    data = {"train": {"source": str(tiny.write_rows(tmp_path / "long.jsonl", rows))}}
    changes = {"data": data, "training": {"gradientCheckpointing": True, "maxSteps": 1}, "evaluation": {"prompts": 0}}
    spec = overlay(METHODS["lora"], changes)
    run = attempt(work, tmp_path, tamper=run_out_of_memory_on_long_rows, **spec)
    assert "Set training.sequenceParallel: 2. Or give" in the_failure(run).message
    spec = overlay(spec, {"training": {"sequenceParallel": 2}, "workers": {"processesPerReplica": 2}})
    assert not any(attempt(work, tmp_path, tamper=run_out_of_memory_on_long_rows, **spec).failures)


@pytest.mark.matrix
def test_one_tree_that_does_not_fit_gets_another_attempt_that_cuts_it(work, tmp_path):
    row = {
        "prompt": "why",
        "answers": [f" {word}" * 60 for word in ("cat", "dog", "sun", "rain")],
        "ranks": [1, 2, 3, 4],
    }
    data = {"train": {"source": str(tiny.write_rows(tmp_path / "tree.jsonl", [row]))}, "pairing": "all", "eval": None}
    training = {"gradientCheckpointing": False, "microBatchTokens": 4096, "maxSteps": 1}
    spec = overlay(METHODS["lora"], {"data": data, "training": training})
    job = job_config(work, tmp_path, **spec)
    run = attempt(work, tmp_path, 1, tamper=run_out_of_memory_on_long_rows, **spec)

    history = end_attempt(job.history, job.spec.run_policy, the_failure(run), now())
    assert not history.failed and 60 < history.resolved.micro_batch_tokens < 200
    spec["training"]["microBatchTokens"] = history.resolved.micro_batch_tokens
    assert not any(attempt(work, tmp_path / "again", 1, tamper=run_out_of_memory_on_long_rows, **spec).failures)


def skip_the_rehearsal(_rank):
    rehearsal.rehearse = lambda *_: None


@pytest.mark.parametrize(
    "changes",
    [
        {"training": {"optimizer": "rmsprop"}},
        {"training": {"precision": "bf16"}, "zero": {"stage": 1, "offloadOptimizer": True}},
    ],
    ids=["rmsprop", "bf16"],
)
@pytest.mark.matrix
def test_run_with_dropout_is_bit_for_bit_the_same_without_the_rehearsal(work, tmp_path, changes):
    spec = overlay(overlay(METHODS["lora"], {"lora": {"dropout": 0.3}, "output": {"dtype": "fp32"}}), changes)
    rehearsed = train(work, tmp_path / "with", **spec)
    bare = train(work, tmp_path / "without", tamper=skip_the_rehearsal, **spec)
    torch.testing.assert_close(rehearsed.weights(), bare.weights(), atol=0, rtol=0)


def count_the_rehearsals_work(_rank):
    counts, rehearse = collections.Counter(), rehearsal.rehearse

    def counted(function, name):
        return lambda *arguments, **options: counts.update([name]) or function(*arguments, **options)

    def counting(*arguments):
        Engine.__call__, Exporter._value = counted(Engine.__call__, "passes"), counted(Exporter._value, "tensors")
        rehearse(*arguments)
        print(f"Work: {dict(counts)}", flush=True)
        os._exit(0)

    rehearsal.rehearse = counting


def test_its_work_grows_with_neither_the_data_nor_the_steps_nor_the_layers(work, tmp_path):
    many = {
        split: {"source": str(tiny.write_rows(tmp_path / f"{split}.jsonl", tiny.text_rows(400, seed)))}
        for seed, split in enumerate(("train", "eval"))
    }
    large = {
        "model": {"source": "pvc://work/deep"},
        "data": many,
        "training": {"maxSteps": 9999},
    }
    for name, changes in (("small", {}), ("large", large)):
        run = train(work, tmp_path / name, tamper=count_the_rehearsals_work, **overlay(METHODS["all-weights"], changes))
        # The embedding, the nine tensors of a layer, and the last norm.
        assert "Work: {'tensors': 11, 'passes': 2}" in run.log()
        assert run.contents() == ["checkpoints", "metrics.jsonl"] and not any((run.out / "checkpoints").iterdir())
