"""A destination holds one run, and one attempt writes to it."""

import json
import shutil
import threading
from functools import partial
from pathlib import Path

import pytest

from dpojob_api.status.failures import JobError
from dpojob_trainer.checkpoints.manager import CheckpointManager
from dpojob_trainer.destination.guard import write_status
from dpojob_trainer.destination.logs import keep_log
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.export.exporter import Exporter
from tests.support import tiny
from tests.support.destinations import guard, next_attempt, snapshot
from tests.support.faults.sitecustomize import before
from tests.support.manifests import overlay
from tests.support.ranks import attempt, job_config, train

SPEC = {"lora": {"rank": 2}, "training": {"globalBatchSize": 8}}


@pytest.fixture(scope="module")
def finished(work, tmp_path_factory):
    return train(work, tmp_path_factory.mktemp("finished"), **SPEC)


def test_finished_run_is_not_trained_again_even_after_a_move(work, tmp_path, finished):
    shutil.copytree(finished.out, tmp_path / "out")
    model, kept = shutil.copytree(work / "model", tmp_path / "moved"), snapshot(tmp_path / "out" / "model")
    again = train(work, tmp_path, ranks=3, **SPEC, model={"source": str(model)}, checkpoint={"keep": 1})
    assert "already finished" in again.log() and snapshot(tmp_path / "out" / "model") == kept
    assert (again.progress().activity, again.progress().metrics) == ("Done", finished.progress().metrics)


@pytest.mark.parametrize("lacks", [(), ("model", "adapter"), ("model", "adapter", "run.json", ".lock")], ids=str)
def test_another_run_is_refused_and_changes_nothing(work, tmp_path, finished, lacks):
    out = shutil.copytree(finished.out, tmp_path / "out", ignore=shutil.ignore_patterns(*lacks))
    rows = tiny.text_rows(22)
    rows[-1]["chosen"] += " a"
    pairs, model = tiny.write_rows(tmp_path / "pairs.jsonl", rows), tiny.save_model(tmp_path / "other", seed=1)
    others = {
        r"training.learningRate was 5e-06, and is now 0.001\. .*resumeFrom": {"training": {"learningRate": 1e-3}},
        r"loss.beta was 0.1, and is now 0.2; training.seed was 42, and is now 1\.": {
            "loss": {"beta": 0.2},
            "training": {"seed": 1},
        },
        "lora.rank was 2, and is now 3. .*another output.destination$": {"lora": {"rank": 3}},
        r"reference.sync was unset, and is now set\.": {"reference": {"sync": {}}},
        "data.train.source was content with the digest ": {"data": {"train": {"source": str(pairs)}}},
        "model.source was content with the digest ": {"model": {"source": str(model)}},
    }
    kept = snapshot(out)
    for difference, changes in others.items():
        with pytest.raises(JobError, match=f"of another run: {difference}"):
            guard(job_config(work, out, **overlay(SPEC, changes)))
    assert snapshot(out) == kept


def test_users_file_with_the_name_of_an_output_is_never_replaced(work, tmp_path):
    rows = tiny.write_rows(tmp_path / "evaluation.jsonl", tiny.text_rows(2, seed=9))
    with pytest.raises(JobError, match=r"data.eval.source: .* has the name of a file that the job writes"):
        guard(job_config(work, tmp_path, data={"eval": {"source": str(rows)}}))

    earlier = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1" / "out", tmp_path / "out")
    shutil.copy(rows, earlier)
    with pytest.raises(JobError, match=r"holds evaluation.jsonl, which is not its run's"):
        guard(job_config(work, earlier))


def test_run_that_left_nothing_worth_keeping_gives_way(work, tmp_path):
    assert attempt(work, tmp_path, data={"train": {"source": "absent.jsonl"}}).failures[0].reason == "BadData"
    assert train(work, tmp_path, **SPEC).progress().step == 3


def test_checkpoint_of_a_later_format_is_neither_skipped_nor_deleted(work, tmp_path, finished):
    out = shutil.copytree(finished.out, tmp_path / "out", ignore=shutil.ignore_patterns("model"))
    (file,) = out.glob("checkpoints/*/checkpoint.json")
    file.write_text(json.dumps({"version": 4}))
    assert "format version 4" in attempt(work, tmp_path, **SPEC).failures[0].message and file.exists()


def test_later_attempt_takes_the_lock_from_one_that_lives_on_and_no_other_job_can(work, tmp_path):
    first = job_config(work, tmp_path)
    second, held = next_attempt(first), [guard(first)]
    with pytest.raises(JobError, match="being written by another job"):
        guard(job_config(work, tmp_path))

    held.append(guard(second))
    kept = snapshot(tmp_path)
    write_status(first, first.history.status())
    keep_log(first, "pod-0.log", "late")
    for job, words in (
        (first, "taken by a later attempt"),
        (job_config(work, tmp_path), "being written by another job"),
    ):
        with pytest.raises(JobError, match=words):
            guard(job)
    assert snapshot(tmp_path) == kept


def test_job_that_is_deleted_and_applied_again_waits_for_its_old_pod(work, tmp_path):
    old, new = (job_config(work, tmp_path).model_copy(update={"namespace": "team"}) for _ in range(2))
    threading.Timer(0.5, guard(old).close).start()
    guard(new).close()
    assert json.loads((tmp_path / ".lock").read_text())["uid"] == new.history.uid


def lose_the_destination(out, owner, method, step, rank):
    def take_it():
        lock = json.loads((out / ".lock").read_text())
        (out / ".lock").write_text(json.dumps(lock | {"attempt": 2}))

    if rank == 0:
        before(owner, method, step, take_it)


@pytest.mark.parametrize(
    ("where", "steps", "saved"),
    [((Engine, "step", 2), 1, 1), ((CheckpointManager, "save", 3), 2, 1), ((Exporter, "export", 4), 3, 3)],
    ids=["metrics", "checkpoint", "export"],
)
def test_ranks_of_an_earlier_attempt_write_nothing_once_a_later_one_has_begun(work, tmp_path, where, steps, saved):
    tamper = partial(lose_the_destination, tmp_path / "out", *where)
    run = attempt(work, tmp_path, tamper=tamper, **SPEC, checkpoint={"everySteps": 1, "keep": 9})
    assert run.failures[0].reason == "DestinationInUse" and not (run.out / "model").exists()
    assert (len(run.metrics("train")), len(list(run.out.glob("checkpoints/step-*")))) == (steps, saved)
