"""Each way to train gives its one-process oracle's losses, evaluation and export, in fp32, on every layout."""

import functools

import pytest

from dpojob_trainer.kernels.attention import cpu_short
from tests.support import tiny
from tests.support.compare import METHODS, assert_same, check, oracle
from tests.support.manifests import overlay
from tests.support.ranks import job_config, train
from tests.support.sweeps import every_pair


@pytest.fixture(scope="module")
def matches(work, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("oracle")
    expected = functools.cache(lambda method: oracle(job_config(work, scratch, **METHODS[method]), scratch))

    def matches(run, method):
        job = job_config(work, scratch, **METHODS[method])
        assert_same(run, expected(method), job.path(job.spec.model.source))
        return expected(method)

    return matches


# Stages 1 and 2 are one optimizer in DeepSpeed, so they share the methods between them.
STAGES_IN_CI = {
    0: ["all-weights", "tr-dpo-lora"],
    1: ["lora", "tr-dpo"],
    2: ["all-weights", "lisa"],
    3: METHODS,
}


@pytest.mark.parametrize(("stage", "method"), every_pair(STAGES_IN_CI, METHODS))
def test_each_zero_stage_on_two_ranks_matches_and_really_shards(work, tmp_path, matches, stage, method):
    run = train(work, tmp_path, **overlay(METHODS[method], {"zero": {"stage": stage}}))

    expected = matches(run, method)
    assert "; packed pairs" in run.log()
    assert run.held("weights") == pytest.approx([expected.total / (2 if stage == 3 else 1)] * 2, rel=0.01)
    assert run.held("adam") == pytest.approx([expected.trained / (2 if stage else 1)] * 2, rel=0.01)
    assert max(step["grad_norm"] for step in expected.steps) > 1, "clipping never applied"
    assert run.log(1) == ""


def take_every_pair_as_long(_rank):
    cpu_short._LONGEST = 0


BOTH_OFFLOADS = {"offloadOptimizer": True, "offloadParameters": True}
# The tiny model's norms and smaller matrices are under this threshold, and its embedding and MLPs over it.
SOME_PERSIST = {"zero_optimization": {"stage3_param_persistence_threshold": 1200}}
LAYOUTS = {
    "one-rank-one-pass": (1, {"training": {"microBatchTokens": 4096}}),
    "three-ranks-evaluated-often": (3, {"training": {"evalEverySteps": 3}}),
    "default-persistence-flash-attention": (2, {"zero": {"overrides": None}}),
    "plain-rows-recomputed": (2, {"training": {"packing": False, "gradientCheckpointing": True}}),
    "offload-1-three-ranks": (3, {"zero": {"stage": 1, "offloadOptimizer": True}}),
    "offload-2-a-pair-a-pass": (
        2,
        {"zero": {"stage": 2, "offloadOptimizer": True}, "training": {"microBatchTokens": 1}},
    ),
    "offload-3-some-persist-recomputed": (
        2,
        {"zero": BOTH_OFFLOADS | {"overrides": SOME_PERSIST}, "training": {"gradientCheckpointing": True}},
    ),
}
# A layout that is not named here runs with every method.
LAYOUTS_IN_CI = dict.fromkeys(LAYOUTS, METHODS) | {
    "one-rank-one-pass": ["all-weights", "tr-dpo-lora"],
    "three-ranks-evaluated-often": ["tr-dpo", "lora", "lisa"],
    "default-persistence-flash-attention": ["tr-dpo", "lora", "lisa"],
    "plain-rows-recomputed": ["lora", "lisa"],
    "offload-1-three-ranks": ["tr-dpo", "lisa"],
    "offload-2-a-pair-a-pass": ["all-weights", "tr-dpo-lora"],
    "offload-3-some-persist-recomputed": ["tr-dpo", "tr-dpo-lora", "lisa"],
}


@pytest.mark.parametrize(("layout", "method"), every_pair(LAYOUTS_IN_CI, METHODS))
@pytest.mark.matrix
def test_layout_does_not_change_the_result(work, tmp_path, matches, layout, method):
    ranks, changes = LAYOUTS[layout]
    tamper = take_every_pair_as_long if "flash-attention" in layout else None
    run = train(work, tmp_path, ranks, tamper=tamper, **overlay(METHODS[method], changes))
    assert "no fast kernel" not in run.log()
    matches(run, method)
    assert [line["step"] for line in run.metrics("eval")] == ([0, 3, 6] if "evaluated-often" in layout else [0, 6])
    assert run.metrics("train")[0]["rewardMargin"] == 0


@pytest.mark.parametrize(("rows", "ranks", "batch"), [(1, 3, 7), (5, 2, 4)])
@pytest.mark.matrix
def test_each_held_out_row_counts_once(work, tmp_path, rows, ranks, batch):
    held_out = tiny.write_rows(tmp_path / "eval.jsonl", tiny.text_rows(rows, seed=3))
    changes = {"data": {"eval": {"source": str(held_out)}}, "training": {"globalBatchSize": batch}}
    check(work, tmp_path, overlay(METHODS["lora"], changes), ranks)
