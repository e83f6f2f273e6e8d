"""Files that are lost, cut or overwritten cost no work that could be kept, and never make a job succeed wrongly."""

import errno
import os
import shutil
from functools import partial

import pytest
import torch

from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.model.loader import ModelLoader
from dpojob_trainer.storage.volume import VolumeFolder
from tests.support import ranks, tiny
from tests.support.compare import assert_undisturbed
from tests.support.destinations import flip_a_bit, next_attempt, snapshot
from tests.support.faults.sitecustomize import before
from tests.support.manifests import overlay
from tests.support.ranks import attempt, job_config, the_failure, train
from tests.support.tampers import stop_at

SPEC = {
    "lora": {"rank": 2},
    "training": {"globalBatchSize": 6, "learningRate": 2e-3},
    "checkpoint": {"everySteps": 1},
}


@pytest.fixture(scope="module")
def finished(work, tmp_path_factory):
    return train(work, tmp_path_factory.mktemp("finished"), **SPEC)


@pytest.fixture(scope="module")
def stopped(work, tmp_path_factory):
    """It has checkpoints of steps 2 and 3, of 4."""
    return attempt(work, tmp_path_factory.mktemp("stopped"), tamper=partial(stop_at, Engine, "backward", 3), **SPEC)


def cut(file):
    file.write_bytes(file.read_bytes()[:-9])


def files_of(out):
    """All but those that each attempt writes as it takes the destination."""
    kept = snapshot(out).items()
    return {path: content for path, (_, content) in kept if path.name not in (".lock", "run.json")}


@pytest.mark.parametrize(
    ("pattern", "damage", "words"),
    [
        ("*/rank-00001-*", os.unlink, "rank-00001-0000.safetensors is missing"),
        ("*/reference.safetensors", flip_a_bit, "reference.safetensors is cut short or changed"),
        ("*/checkpoint.json", cut, "checkpoint.json is missing or cannot be read"),
        ("*/checkpoint.json", os.unlink, "has no sound checkpoint"),
    ],
    ids=["part-lost", "bit-flipped", "manifest-cut", "manifest-lost"],
)
def test_with_no_sound_checkpoint_the_job_fails_and_touches_nothing(work, tmp_path, stopped, pattern, damage, words):
    out = shutil.copytree(stopped.out, tmp_path / "out")
    for path in list((out / "checkpoints").glob(pattern)):
        damage(path)
    kept = files_of(out)
    # The second attempt must not take what the first has left for a new run.
    for _ in range(2):
        failure = the_failure(attempt(work, tmp_path, ranks=1, **SPEC))
        assert failure.reason == "BadCheckpoint" and words in failure.message
        assert files_of(out) == kept


def test_restart_that_finds_its_checkpoints_gone_fails_and_a_new_job_starts_over(work, tmp_path, stopped, monkeypatch):
    shutil.copytree(stopped.out, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoints"))
    with monkeypatch.context() as patch:
        patch.setattr(ranks, "job_config", lambda *arguments, **spec: next_attempt(job_config(*arguments, **spec)))
        assert the_failure(attempt(work, tmp_path, ranks=1, **SPEC)).reason == "BadCheckpoint"
    assert "step 1/4" in train(work, tmp_path, ranks=1, **SPEC).log()


def fail_to_read_the_newest(_rank):
    chunks = VolumeFolder.chunks

    def failing(folder, name):
        if folder.name == "step-00000003":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return chunks(folder, name)

    VolumeFolder.chunks = failing


def test_checkpoint_that_cannot_be_read_for_a_while_is_not_taken_for_damaged(work, tmp_path, stopped, finished):
    kept = files_of(out := shutil.copytree(stopped.out, tmp_path / "out"))
    for _ in range(2):
        assert the_failure(attempt(work, tmp_path, tamper=fail_to_read_the_newest, **SPEC)).reason == "StorageError"
        assert files_of(out) == kept
    assert "Resuming from step 3" in train(work, tmp_path, **SPEC).log()
    assert_undisturbed(out, finished)


def overwrite(file, other, owner, method, step, rank):
    """In place, as cp does."""

    def copy():
        with file.open("r+b") as stream:
            stream.write(other.read_bytes())

    if rank == 0:
        before(owner, method, step, copy)


@pytest.fixture
def source(work, tmp_path):
    """A spec with a model of its own, and what to give `overwrite` to put other weights in that model's file."""
    start, other = shutil.copytree(work / "model", tmp_path / "start"), tiny.save_model(tmp_path / "other", seed=1)
    files = (folder / "model.safetensors" for folder in (start, other))
    return overlay(SPEC, {"model": {"source": str(start)}}), partial(overwrite, *files)


@pytest.mark.parametrize("stage", range(4))
def test_run_keeps_the_weights_that_it_loaded_when_their_file_is_overwritten(work, tmp_path, source, finished, stage):
    spec, tamper = source
    run = train(work, tmp_path, tamper=partial(tamper, Engine, "step", 2), **spec, zero={"stage": stage})
    assert "Fault at" in run.log()
    assert_undisturbed(run.out, finished, tolerance=1e-5)


def test_source_that_is_overwritten_while_it_loads_fails_the_job(work, tmp_path, source):
    spec, tamper = source
    failure = the_failure(attempt(work, tmp_path, tamper=partial(tamper, ModelLoader, "load", 1), **spec))
    assert failure.reason == "BadModel" and "changed while the job was loading it" in failure.message


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model/model.safetensors", os.unlink),
        ("model/model.safetensors", flip_a_bit),
        ("model/tokenizer.json", cut),
        ("adapter", shutil.rmtree),
    ],
    ids=["weights-lost", "bit-flipped", "tokenizer-cut", "adapter-lost"],
)
def test_finished_run_makes_a_damaged_export_again_and_keeps_the_users_files(work, tmp_path, finished, name, damage):
    out = shutil.copytree(finished.out, tmp_path / "out")
    damage(out / name)
    (out / "model" / "notes.txt").write_text("mine")
    (out / "model" / "README.md").write_text("My own card")
    run = train(work, tmp_path, ranks=1, **SPEC)

    assert f"exported again because {name}" in run.log() and "\nstep " not in run.log()
    assert_undisturbed(out, finished)
    torch.testing.assert_close(run.weights("adapter"), finished.weights("adapter"), atol=0, rtol=0)
    assert (out / "model/tokenizer.json").read_bytes() == (finished.out / "model/tokenizer.json").read_bytes()
    assert (out / "model" / "notes.txt").read_text() == "mine"
    assert [file.read_text() for file in out.glob("model/README.md.*.old")] == ["My own card"]
    assert "already finished" in train(work, tmp_path, ranks=1, **SPEC).log()


def test_model_of_an_export_before_the_last_is_not_taken_for_the_current_one(work, tmp_path, finished):
    shutil.copytree(finished.out, tmp_path / "out")
    train(work, tmp_path, ranks=1, **SPEC, output={"dtype": "bf16", "mergeAdapter": False})
    run = train(work, tmp_path, ranks=1, **SPEC, output={"dtype": "bf16"})
    assert {weight.dtype for weight in run.weights().values()} == {torch.bfloat16}


def test_finished_run_needs_a_checkpoint_only_to_export_again(work, tmp_path, finished):
    out = shutil.copytree(finished.out, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoints"))
    assert "already finished" in train(work, tmp_path, ranks=1, **SPEC).log()

    kept = files_of(out)
    (failure,) = attempt(work, tmp_path, ranks=1, **SPEC, output={"dtype": "bf16"}).failures
    assert failure.reason == "BadCheckpoint" and "output.dtype was auto, and is now bf16" in failure.message
    assert files_of(out) == kept
    assert "already finished" in train(work, tmp_path, ranks=1, **SPEC).log()
