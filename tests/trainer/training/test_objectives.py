"""Each objective gives its one-process oracle's losses, metrics and weights on every layout, and resumes exactly."""

import functools
import json
import shutil
from functools import partial

import pytest

from dpojob_trainer.engine.engine import Engine
from tests.support import tiny
from tests.support.compare import METHODS, OBJECTIVES, assert_same, assert_undisturbed, check, oracle
from tests.support.manifests import CONVERSATIONS, overlay
from tests.support.ranks import attempt, job_config, train
from tests.support.read_examples import talk
from tests.support.sweeps import every_pair, exhaustive
from tests.support.tampers import stop_at

LAYOUTS = {
    "three-ranks-zero3": (3, "all-weights", {}),
    "one-rank-zero0": (1, "lora", {"zero": {"stage": 0}, "training": {"microBatchTokens": 4096}}),
    "plain-rows-zero2": (2, "lora", {"zero": {"stage": 2}, "training": {"packing": False}}),
    "offload-zero1": (2, "all-weights", {"zero": {"stage": 1, "offloadOptimizer": True}}),
}
IN_CI = {
    "three-ranks-zero3": ["kto", "orpo", "ld-dpo"],
    "one-rank-zero0": ["sft", "terms", "dpop"],
    "plain-rows-zero2": ["kto", "orpo"],
    "offload-zero1": ["simpo"],
}
SINGLE_ANSWERS_IN_CI = [name if name in ("sft", "kto") else exhaustive(name) for name in OBJECTIVES]


@pytest.fixture(scope="module")
def matches(work, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("oracle")

    @functools.cache
    def expected(method, name):
        return oracle(job_config(work, scratch, **overlay(METHODS[method], OBJECTIVES[name])), scratch)

    return lambda run, method, name: assert_same(run, expected(method, name), work / "model")


@pytest.mark.parametrize("name", OBJECTIVES)
def test_objective_matches_its_oracle_on_two_ranks_under_zero3(work, tmp_path, matches, name):
    run = train(work, tmp_path, **overlay(METHODS["lora"], OBJECTIVES[name]))
    matches(run, "lora", name)
    assert "; packed pairs" in run.log() and "Checked the export" in run.log()
    step, line = run.metrics("train")[0], json.loads((run.out / "evaluation.jsonl").read_text().splitlines()[0])
    assert ("perplexity" in step) == (name == "sft") == ("accuracy" not in run.log()) == ("rewardChosen" not in line)
    assert (
        f"- {name if name in ('sft', 'kto', 'simpo', 'orpo') else 'dpo'}\n" in (run.out / "model/README.md").read_text()
    )


@pytest.mark.parametrize(("layout", "name"), every_pair(IN_CI, OBJECTIVES))
@pytest.mark.matrix
def test_layout_does_not_change_the_result(work, tmp_path, matches, layout, name):
    ranks, method, changes = LAYOUTS[layout]
    matches(train(work, tmp_path, ranks, **overlay(overlay(METHODS[method], OBJECTIVES[name]), changes)), method, name)


@pytest.mark.parametrize("name", SINGLE_ANSWERS_IN_CI)
@pytest.mark.matrix
def test_stopped_run_goes_on_bit_for_bit_and_on_other_ranks_within_rounding(work, tmp_path, name):
    spec = overlay(METHODS["lora"], OBJECTIVES[name])
    calm = train(work, tmp_path / "calm", **spec)
    stopped = attempt(work, tmp_path / "2", tamper=partial(stop_at, Engine, "backward", 3), **spec)
    assert [failure.reason for failure in stopped.failures] == ["Preempted"] * 2
    shutil.copytree(stopped.out, tmp_path / "1" / "out")
    for ranks, tolerance in ((2, 0), (1, 1e-5)):
        resumed = train(work, tmp_path / str(ranks), ranks, **spec)
        assert "Resuming from step 3" in resumed.log() and "Warning" not in resumed.log()
        assert_undisturbed(resumed.out, calm, tolerance=tolerance)


def test_sft_on_whole_conversations_matches_trl_on_the_assistants_turns(work, tmp_path):
    # TRL finds the assistant's tokens by these marks.
    said = "{{ m.content }}{{ eos_token }}"
    marked = (
        f"{{% if m.role == 'assistant' %}}{{% generation %}}{said}{{% endgeneration %}}{{% else %}}{said}{{% endif %}}"
    )
    files = {}
    for name, count in (("train", 14), ("eval", 3)):
        texts = [f"{name} {text}" for row in tiny.answer_rows(3 * count, count) for text in row.values()]
        rows = [{"messages": talk(*texts[6 * at :][: 2 + 2 * (at % 3)])} for at in range(count)]
        files[name] = {"source": str(tiny.write_rows(tmp_path / name, rows))}
    changes = {"model": {"chatTemplate": tiny.TEMPLATE.replace(said, marked)}, "data": CONVERSATIONS | files}
    check(work, tmp_path, overlay(METHODS["lora"], changes | {"loss": {"type": "sft"}}), ranks=1)


@pytest.mark.parametrize("name", SINGLE_ANSWERS_IN_CI)
@pytest.mark.matrix
def test_objective_learns_under_qlora(work, tmp_path, name):
    changes = {"model": {"quantization": "nf4"}, "training": {"maxSteps": 8}, "data": {"maxSamples": 7}}
    run = train(work, tmp_path, **overlay(overlay(METHODS["lora"], OBJECTIVES[name]), changes))
    losses = [line["loss"] for line in run.metrics("train")]
    assert losses[-1] < losses[0] and "Checked the export" in run.log()


def test_dpo_goes_on_from_an_sft_checkpoint_and_scores_the_reference(work, tmp_path):
    first = train(work, tmp_path / "sft", 1, **overlay(METHODS["lora"], OBJECTIVES["sft"]))
    changes = {"training": {"resumeFrom": str(first.out / "checkpoints" / "step-00000006"), "maxSteps": 8}}
    steps = train(work, tmp_path / "dpo", 1, **overlay(METHODS["lora"], changes)).metrics("train")
    assert [line["step"] for line in steps] == [7, 8] and 0 < steps[0]["rewardChosen"] < 2
