"""However an attempt ends, the next goes on to the weights of a run that was never disturbed."""

import functools
import itertools
import json
import shutil
import time
from functools import partial

import pytest

from dpojob_trainer.checkpoints import parts
from dpojob_trainer.destination.drafts import VolumeDraft
from dpojob_trainer.destination.stretches import VolumeStretches
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.reference import logps_cache
from dpojob_trainer.runtime import heartbeat
from tests.support.compare import METHODS, SYNC, assert_undisturbed
from tests.support.faults.sitecustomize import kill
from tests.support.manifests import overlay
from tests.support.rank_faults import fill_the_disk
from tests.support.ranks import attempt, train
from tests.support.sweeps import exhaustive
from tests.support.tampers import fault, fault_while_saving, start_at_a_scale_that_overflows, stop_at

EACH_STEP = {"checkpoint": {"everySteps": 1}, "training": {"evalEverySteps": 2}}


def checkpoints(run):
    return sorted(int(folder.name[5:]) for folder in (run.out / "checkpoints").glob("step-*"))


@pytest.fixture(scope="module")
def undisturbed(work, tmp_path_factory):
    return functools.cache(
        lambda method: train(work, tmp_path_factory.mktemp("calm"), **overlay(METHODS[method], EACH_STEP))
    )


# A checkpoint of TR-DPO holds all that one without it does.
@pytest.mark.parametrize("method", [exhaustive("all-weights"), exhaustive("lora"), "tr-dpo", "tr-dpo-lora", "lisa"])
@pytest.mark.matrix
def test_run_that_meets_every_fault_in_turn_ends_bit_for_bit_the_same(work, tmp_path, undisturbed, method):
    def go(tamper):
        return attempt(work, tmp_path, tamper=tamper, **overlay(METHODS[method], EACH_STEP))

    mid_step = go(partial(fault, Engine, "step", 3, 1, kill))
    assert any(mid_step.killed) and checkpoints(mid_step) == [1, 2]

    mid_checkpoint = go(partial(fault_while_saving, VolumeDraft, "add", 4, 1, kill))
    assert "Resuming from step 2" in mid_checkpoint.log() and checkpoints(mid_checkpoint) == [2, 3]

    cut = max((mid_checkpoint.out / "checkpoints" / "step-00000003").glob("rank-00001-*"))
    cut.write_bytes(cut.read_bytes()[:-9])
    full = go(partial(fault_while_saving, parts.PartWriter, "write", 5, 1, fill_the_disk))
    assert f"Warning: Skipped checkpoints/step-00000003: {cut.name} is cut short" in full.log()
    assert "Resuming from step 2" in full.log()
    assert [failure.reason for failure in full.failures] == ["StorageFull"] * 2 and checkpoints(full) == [3, 4]

    before_it_counts = go(partial(fault_while_saving, VolumeDraft, "publish", 5, 0, kill))
    assert checkpoints(before_it_counts) == [3, 4]

    mid_export = go(partial(fault, VolumeStretches, "verify", 7, 0, kill))
    assert checkpoints(mid_export) == [5, 6] and not (mid_export.out / "model").exists()

    last = go(None)
    assert last.failures == [None, None] and "\nstep " not in last.log()
    assert_undisturbed(last.out, undisturbed(method))
    assert not list(last.out.rglob(".*.partial")) and len(list((last.out / "checkpoints").iterdir())) == 2


@pytest.mark.parametrize("method", [*map(exhaustive, ("all-weights", "tr-dpo-lora", "lora")), "tr-dpo", "lisa"])
def test_stop_on_one_rank_saves_that_step_and_other_numbers_of_ranks_go_on(work, tmp_path, undisturbed, method):
    spec = overlay(METHODS[method], EACH_STEP) | {"checkpoint": {}}
    stopped = attempt(work, tmp_path / "2", tamper=partial(stop_at, Engine, "backward", 3), **spec)
    assert [failure.reason for failure in stopped.failures] == ["Preempted"] * 2 and checkpoints(stopped)[-1] == 3

    for ranks in (1, 3):
        shutil.copytree(stopped.out, tmp_path / str(ranks) / "out")
        resized = train(work, tmp_path / str(ranks), ranks, **overlay(spec, {"training": {"microBatchTokens": 90}}))
        assert "Resuming from step 3" in resized.log()
        assert_undisturbed(resized.out, undisturbed(method), tolerance=1e-5)


@pytest.mark.parametrize(("method", "stages"), [("tr-dpo", (3, 0, 2)), ("lisa", (0, 3, 1)), ("tr-dpo-lora", (0, 2, 3))])
@pytest.mark.matrix
def test_run_goes_on_whatever_changes_in_how_it_is_computed(work, tmp_path, undisturbed, method, stages):
    changes = (
        {},
        {"training": {"gradientCheckpointing": True, "packing": False}},
        {"zero": {"offloadOptimizer": True, "overrides": None}, "output": {"dtype": "fp32"}},
    )
    for done, stage, change in zip((0, 2, 4), stages, changes, strict=True):
        spec = overlay(overlay(METHODS[method], EACH_STEP), overlay(change, {"zero": {"stage": stage}}))
        spec["zero"]["overrides"] = spec["zero"]["overrides"] if stage == 3 else None
        stop = partial(stop_at, Engine, "backward", done + 2) if done < 4 else None
        run = attempt(work, tmp_path, tamper=stop, **spec)
        assert f"ZeRO-{stage}" in run.log() and f"\nstep {done + 1}/" in run.log()
        assert f"\nstep {done}/" not in run.log()
    assert_undisturbed(run.out, undisturbed(method), tolerance=1e-5)


def test_stop_while_the_reference_is_in_the_model_saves_the_policy_and_syncs_only_once(work, tmp_path, undisturbed):
    spec = overlay(METHODS["tr-dpo"], EACH_STEP) | {"checkpoint": {}}
    stopped = attempt(work, tmp_path, tamper=partial(stop_at, ModelRunner, "get_logprobs", 3), **spec)
    assert checkpoints(stopped) == [2] and [line["step"] for line in stopped.metrics("eval")] == [0]
    assert_undisturbed(train(work, tmp_path, **spec).out, undisturbed("tr-dpo"))


def count_the_first_pass(kill_at, rank):
    logps_cache.SECONDS, run, calls = 0, ModelRunner._run, itertools.count(1)

    def counted(runner, trees, logps, loss=None):
        if heartbeat.current().step == 0 and heartbeat.current().activity != "Rehearsing" and loss is None:
            print("A chunk", flush=True)
            if next(calls) == kill_at and rank == 0:
                kill()
        return run(runner, trees, logps, loss)

    ModelRunner._run = counted


def test_first_pass_of_the_reference_goes_on_where_it_was_cut_off(work, tmp_path, undisturbed):
    spec = overlay(METHODS["lora"], EACH_STEP)
    assert any(attempt(work, tmp_path, tamper=partial(count_the_first_pass, 4), **spec).killed)
    run = train(work, tmp_path, tamper=partial(count_the_first_pass, None), **spec)
    # Of four chunks to train on and one held out, three were done.
    assert run.log().count("A chunk") == 2
    assert_undisturbed(run.out, undisturbed("lora"))


def overflow_and_stop(rank):
    start_at_a_scale_that_overflows(rank)
    stop_at(Engine, "backward", 3, rank)


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("lisa", SYNC | {"training": {"precision": "bf16"}, "zero": {"stage": 2, "offloadOptimizer": True}}),
        ("tr-dpo", {"training": {"precision": "bf16"}, "zero": {"stage": 1}}),
        ("lisa", {"training": {"precision": "bf16"}, "zero": {"offloadParameters": True, "overrides": None}}),
        ("lora", {"training": {"precision": "fp16"}, "lora": {"dropout": 0.2}, "zero": {"stage": 0}}),
        (
            "all-weights",
            {"training": {"optimizer": "rmsprop"}, "zero": {"stage": 1}, "reference": {"source": "pvc://work/deep"}},
        ),
    ],
    ids=["bf16-stage-2", "bf16-stage-1", "bf16-persistent", "fp16-dropout-stage-0", "rmsprop-separate-stage-1"],
)
@pytest.mark.matrix
def test_resume_is_exact_in_each_precision_and_stage(work, tmp_path, method, changes):
    spec = overlay(METHODS[method], changes | {"output": {"dtype": "fp32"}})
    calm = train(work, tmp_path / "calm", tamper=start_at_a_scale_that_overflows, **spec)
    assert checkpoints(attempt(work, tmp_path, tamper=overflow_and_stop, **spec)) == [3]
    assert_undisturbed(train(work, tmp_path, tamper=start_at_a_scale_that_overflows, **spec).out, calm)


def test_checkpoint_holds_what_changed_and_no_more(work, tmp_path, undisturbed):
    def names(run, step):
        manifest = json.loads((run.out / "checkpoints" / f"step-{step:08}" / "checkpoint.json").read_text())
        return [name for part in manifest["parts"] for name in part]

    assert all(".lora_" in name for name in names(undisturbed("tr-dpo-lora"), 6))
    changes = {"lisa": {"activeLayers": 1}, "training": {"seed": 1}}
    run = train(work, tmp_path, **overlay(METHODS["lisa"], changes))
    drawn = [line[-1] for line in run.log().splitlines() if line.startswith("Layers that train")]
    for kind, layers in (("weight/", set(drawn)), ("exp_avg/", {drawn[-1]})):
        assert {name.split(".")[2] for name in names(run, 6) if name.startswith(f"{kind}model.layers")} == layers


def nap():
    time.sleep(2)


def test_checkpoints_come_by_the_clock_too(work, tmp_path):
    run = train(
        work,
        tmp_path,
        tamper=partial(fault, Engine, "step", 2, 0, nap),
        checkpoint={"everySeconds": 2, "keep": 9},
        training={"globalBatchSize": 4},
    )
    assert {2, 6} <= set(checkpoints(run))
