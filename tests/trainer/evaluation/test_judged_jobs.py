"""Whole jobs with `evaluation.judge`, against answers and scores that transformers gives one at a time."""

import functools
import json
from functools import partial
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from dpojob_trainer.engine.engine import Engine
from tests.support import fluent, online_jobs
from tests.support.judge_server import judge_server
from tests.support.manifests import overlay
from tests.support.ranks import SHARD_EVERYTHING, attempt, the_failure, train
from tests.support.sweeps import exhaustive
from tests.support.tampers import stop_at

SPEC = fluent.SPEC | {
    "training": {"globalBatchSize": 4, "maxSteps": 4, "evalEverySteps": 2, "learningRate": 1e-3},
    "lora": {"rank": 2, "alpha": 32, "dropout": 0.1},
    "zero": {"stage": 3, "overrides": SHARD_EVERYTHING},
}
HELD_OUT = fluent.rows(10, seed=101)
NOISY = """
import random
random.seed(0)
def score(completions):
    return [random.random() for _ in completions]
"""
WATCHER = """
import os, random
def score(completions, salt, trainer_state):
    random.seed(1)
    if trainer_state.global_step == 2 and os.environ["RANK"] == "1":
        return "no scores"
    return [sum(map(ord, text)) * (1 if odd % 2 else -1) for text, odd in zip(completions, salt)]
"""


def answer_lines(run, step):
    lines = map(json.loads, (run.out / "answers.jsonl").read_text().splitlines())
    return [line for line in lines if line["step"] == step]


def points(start, now):
    return (1 + (now > start) - (now < start)) / 2


@functools.cache
def edit_distance(a, b):
    if not (a and b):
        return len(a + b)
    return min(edit_distance(a[1:], b) + 1, edit_distance(a, b[1:]) + 1, edit_distance(a[1:], b[1:]) + (a[0] != b[0]))


def similarity(row, answer):
    texts = answer["text"].strip(), row["chosen"].strip()
    return 1 - edit_distance(*texts) / max(map(len, texts))


def assert_wins(run, work, score):
    """Asserts the last check's wins, for answers that transformers generates from the start and from the export."""
    last, prompts = run.metrics("answers")[-1], [row["prompt"] for row in HELD_OUT]
    start, now = (
        fluent.greedy_answers(at, prompts, last["maxNewTokens"]) for at in (work / "fluent", run.out / "model")
    )
    expected = [points(score(row, old), score(row, new)) for row, old, new in zip(HELD_OUT, start, now, strict=True)]
    assert [line["win"] for line in answer_lines(run, last["step"])] == expected
    assert last["winRate"] == pytest.approx(fmean(expected)) != 0.5 and not run.progress().warnings


@pytest.mark.parametrize(
    "changes",
    [{}, exhaustive({"zero": {"stage": 2, "overrides": None}}), exhaustive({"reference": fluent.SPEC["model"]})],
)
@pytest.mark.slow
def test_judge_can_change_in_a_stopped_run_and_no_weight_depends_on_it(fluent_work, tmp_path, changes):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(fluent_work / "fluent", num_labels=1, pad_token_id=None)
    tokenizer = AutoTokenizer.from_pretrained(fluent_work / "fluent")
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "reward")

    def reward(row, answer):
        text = row["prompt"] + answer["text"] + tokenizer.eos_token * answer["ended"]
        return model(**tokenizer(text, return_tensors="pt")).logits.item()

    spec = overlay(SPEC, changes)
    by_model = {"judge": {"rewardModel": {"source": str(tmp_path / "reward")}}}
    judged = train(fluent_work, tmp_path / "judged", **spec, evaluation=by_model)
    assert judged.metrics("answers")[0]["winRate"] == 0.5
    assert_wins(judged, fluent_work, reward)

    stopped = attempt(fluent_work, tmp_path, tamper=partial(stop_at, Engine, "step", 3), **spec)
    assert the_failure(stopped).reason == "Preempted"
    run = train(fluent_work, tmp_path, **spec, evaluation={"judge": {"similarity": {"column": "chosen"}}})
    assert "Resuming from step 3" in run.log()
    assert_wins(run, fluent_work, similarity)
    torch.testing.assert_close(judged.weights(), run.weights(), atol=0, rtol=0)


def test_second_judge_watches_an_online_run_and_its_breakdown_on_one_rank_costs_only_its_prompts(tmp_path):
    work = online_jobs.fill(tmp_path)
    (work / "noisy.py").write_text(NOISY)
    (work / "watcher.py").write_text(WATCHER)
    steps = {"training": {"maxSteps": 3, "evalEverySteps": 2, "learningRate": 1e-2}, "zero": {"overrides": None}}
    spec = online_jobs.online(steps, judge={"python": {"function": "noisy.py:score"}})
    alone = train(work, tmp_path / "alone", **spec)
    run = train(work, tmp_path / "watched", **spec, evaluation={"judge": {"python": {"function": "watcher.py:score"}}})
    torch.testing.assert_close(run.weights(), alone.weights(), atol=0, rtol=0)
    assert run.metrics("eval")[-1]["winRate"] == alone.metrics("eval")[-1]["winRate"]

    def expected(line):
        # The salt is the row's number, from 0.
        scores = (sum(map(ord, line[which]["text"])) * (-1) ** line["row"] for which in ("start", "answer"))
        return points(*scores)

    broken, last = answer_lines(run, 2), answer_lines(run, 3)
    assert [line.get("win") for line in broken] == [
        None if at % 2 else expected(line) for at, line in enumerate(broken)
    ]
    assert [line["win"] for line in last] == list(map(expected, last)) and {0, 1} <= {line["win"] for line in last}
    (warning,) = run.progress().warnings
    assert warning.startswith("evaluation.judge.python failed on 4 of 8 prompts at step 2: score was given")


@pytest.mark.exhaustive
def test_server_that_is_down_stops_a_new_run_and_not_one_that_has_trained(fluent_work, tmp_path, monkeypatch):
    def watched(url):
        return SPEC | {"evaluation": {"judge": {"http": {"url": url, "model": "wise", "retries": 0}}}}

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with judge_server(lambda _: (503, {}, "away")) as (down, _), judge_server() as (up, _):
        failure = the_failure(attempt(fluent_work, tmp_path, **watched(down)))
        assert failure.reason == "JudgeFailed" and failure.message.startswith("evaluation.judge.http failed on every")
        assert_wins(
            train(fluent_work, tmp_path / "up", **watched(up)), fluent_work, lambda _, answer: len(answer["text"])
        )

        attempt(fluent_work, tmp_path, tamper=partial(stop_at, Engine, "step", 3), **watched(up))
        run = train(fluent_work, tmp_path, **watched(down))
    assert "winRate" not in run.metrics("answers")[-1] and len(run.progress().warnings) == 1
