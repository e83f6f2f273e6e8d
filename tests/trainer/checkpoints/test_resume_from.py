"""`training.resumeFrom` carries a checkpoint on into a new destination."""

import shutil
from functools import partial

import pytest

from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.logprobs.runner import ModelRunner
from tests.support import tiny
from tests.support.compare import METHODS, assert_weights
from tests.support.destinations import flip_a_bit, snapshot
from tests.support.manifests import overlay
from tests.support.ranks import Run, attempt, the_failure, train
from tests.support.tampers import stop_at


def steps_of(method, steps, parent=None, **changes):
    training = {"schedule": "constant", "maxSteps": steps}
    if parent:
        training["resumeFrom"] = str(max((parent.out / "checkpoints").glob("step-*")))
    return overlay(overlay(METHODS[method], {"training": training}), changes)


@pytest.fixture(scope="module")
def parent(work, tmp_path_factory):
    return train(work, tmp_path_factory.mktemp("parent"), **steps_of("lora", 3))


@pytest.mark.parametrize(("method", "first"), [("tr-dpo", 2), ("tr-dpo-lora", 3), ("lisa", 2), ("lisa", 3)])
@pytest.mark.matrix
def test_at_a_constant_rate_it_ends_as_an_unbroken_run(work, tmp_path, method, first):
    """Step 2 is followed by a sync or by new layers, which the shorter run had no use for."""
    unbroken = train(work, tmp_path / "unbroken", 1, **steps_of(method, 6))
    parent = train(work, tmp_path / "parent", **steps_of(method, first))
    kept = snapshot(parent.out)
    child = train(work, tmp_path / "child", 1, **steps_of(method, 6, parent, zero={"stage": 1, "overrides": None}))

    assert_weights(child.weights(), unbroken.weights())
    ours, theirs = (
        [line | {"tokensPerSecond": 0, "split": 0} for line in run.metrics("train")] for run in (child, unbroken)
    )
    assert ours == [pytest.approx(line, abs=1e-5, rel=1e-5) for line in theirs[first:]]
    assert child.metrics("eval")[-1]["loss"] == pytest.approx(unbroken.metrics("eval")[-1]["loss"], abs=1e-5)
    assert snapshot(parent.out) == kept


def count_trained_pairs(_rank):
    from dpojob_trainer.runtime import heartbeat

    learn = ModelRunner.learn

    def counted(runner, pairs, *rest):
        if heartbeat.current().activity == "Training":
            print(f"Trained on {len(pairs)}", flush=True)
        return learn(runner, pairs, *rest)

    ModelRunner.learn = counted


def test_more_data_gets_a_whole_epoch_at_the_new_rate_against_the_first_reference(work, tmp_path, parent):
    more = {"train": {"source": str(tiny.write_rows(tmp_path / "more.jsonl", tiny.text_rows(30)))}}
    spec = steps_of("lora", None, parent, data=more, training={"learningRate": 5e-4})
    child = train(work, tmp_path, 1, tamper=count_trained_pairs, **spec)

    assert [(line["step"], line["learningRate"]) for line in child.metrics("train")] == [
        (step, 5e-4) for step in range(4, 9)
    ]
    assert [int(line.split()[-1]) for line in child.log().splitlines() if "Trained on" in line] == [7, 7, 7, 7, 2]
    first, parents_last = (line | {"split": 0} for line in (child.metrics("eval")[0], parent.metrics("eval")[-1]))
    assert first == pytest.approx(parents_last, abs=1e-5, rel=1e-6)


def test_run_with_a_checkpoint_of_its_own_no_longer_needs_the_one_it_began_with(work, tmp_path, parent):
    copy = Run(shutil.copytree(parent.out, tmp_path / "copy"), [], [])
    spec = steps_of("lora", 6, copy)
    calm = train(work, tmp_path / "calm", **spec)
    attempt(work, tmp_path, tamper=partial(stop_at, Engine, "backward", 5), **spec)
    shutil.rmtree(copy.out)
    run = train(work, tmp_path, **spec)
    assert "Resuming from step 5" in run.log()
    assert_weights(run.weights(), calm.weights(), tolerance=0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lora": {"alpha": 16}}, "lora.alpha was 8"),
        ({"model": {"source": "pvc://work/deep"}}, "model.source was content"),
        ({"training": {"optimizer": "rmsprop"}}, "training.optimizer was adamw, and is now rmsprop"),
        ({"training": {"maxSteps": 3}}, "Raise training.maxSteps, which counts the steps that are already done"),
    ],
)
def test_job_that_the_checkpoint_does_not_fit_is_refused(work, tmp_path, parent, changes, words):
    failure = the_failure(attempt(work, tmp_path, 1, **steps_of("lora", 6, parent, **changes)))
    assert failure.reason == "BadSpec" and words in failure.message


def test_run_that_adds_nothing_to_the_checkpoint_fails_in_every_attempt(work, tmp_path, parent):
    spec = steps_of("lora", 4, parent, training={"learningRate": 1e-30})
    for ranks in (2, 1):
        assert the_failure(attempt(work, tmp_path, ranks, **spec)).reason == "NothingLearned"


def test_damaged_checkpoint_is_refused(work, tmp_path, parent):
    copy = Run(shutil.copytree(parent.out, tmp_path / "copy"), [], [])
    flip_a_bit(next(copy.out.glob("checkpoints/*/rank-00001-*")))
    failure = the_failure(attempt(work, tmp_path, 1, **steps_of("lora", 6, copy)))
    assert failure.reason == "BadCheckpoint" and "is cut short or changed" in failure.message
