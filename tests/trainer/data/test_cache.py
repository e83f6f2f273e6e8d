import hashlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dpojob_trainer.data import dataset
from dpojob_trainer.data.cache import cached
from dpojob_trainer.data.conditions import Conditions
from dpojob_trainer.destination.identity import identify
from tests.support import tiny
from tests.support.data_samples import LAYOUTS
from tests.support.ranks import job_config, train

ROWS = [LAYOUTS["chat"](prompt, "a", "b") for prompt in ("sun", "rain")]


@pytest.fixture
def builds(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folders, prepare = [], dataset.prepare
    monkeypatch.setattr(dataset, "prepare", lambda *arguments: (folders.append(arguments[-1]), prepare(*arguments)))
    return folders


def test_data_is_prepared_again_only_when_something_that_it_follows_from_has_changed(load, tokenizer, builds):
    first = list(load(ROWS).train)
    assert (list(load(ROWS).train), len(builds)) == (first, 1)
    (builds[0] / "records").write_bytes(b"")
    assert (list(load(ROWS).train), len(builds)) == (first, 2)
    assert list(load(ROWS[::-1]).train) == first[::-1]
    assert load(ROWS, conditions=Conditions(99)).summary.max_length == 99
    assert load(ROWS, maxLength=98).summary.max_length == 98
    tokenizer.chat_template = "big" + tiny.TEMPLATE
    second = list(load(ROWS).train)
    tokenizer.add_tokens(["[user]"])
    assert first != second != list(load(ROWS).train)


def test_data_file_is_hashed_once_for_the_run_and_the_cache_and_again_only_if_it_changes(load, tmp_path, monkeypatch):
    hashed, hash_file = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, how: hashed.append(file.name) or hash_file(file, how))
    file = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    identify(job_config(tmp_path, tmp_path / "out", data={split: {"source": file.name} for split in ("train", "eval")}))
    first = list(load(file.name).train)
    assert hashed.count(str(file)) == 1

    before = file.stat()
    os.utime(tiny.write_rows(file, ROWS[::-1]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (list(load(file.name).train), hashed.count(str(file))) == (first[::-1], 2)


def test_cache_that_cannot_be_written_stops_nothing(load, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert len(load(ROWS).train) == 2


def test_pods_that_share_a_folder_prepare_once_and_see_nothing_half_done(tmp_path):
    calls, together = [], threading.Barrier(3)

    def build(folder):
        calls.append(folder)
        with (folder / "data").open("w") as file:
            threading.Event().wait(0.1)
            file.write("whole")

    def pod(_):
        together.wait()
        return (cached(tmp_path, "key", build) / "data").read_text()

    with ThreadPoolExecutor(3) as pool:
        assert (list(pool.map(pod, range(3))), len(calls)) == (["whole"] * 3, 1)


def test_data_unused_for_a_week_is_removed(tmp_path):
    old, recent = (cached(tmp_path, key, lambda _: None) for key in ("old", "recent"))
    os.utime(old, (0, 0))
    cached(tmp_path, "new", lambda _: None)
    assert (old.exists(), recent.exists()) == (False, True)


def _say_who_reads(rank):
    locate = dataset.locate
    dataset.locate = lambda *arguments: (print("reads the data", flush=True), locate(*arguments))[1]
    hash_file = hashlib.file_digest
    hashlib.file_digest = lambda file, how: (print(f"hashes {file.name}", flush=True), hash_file(file, how))[1]


def test_one_rank_of_a_pod_prepares_and_none_hashes_the_data_again(work, tmp_path):
    rows = [LAYOUTS["sharegpt"](*row.values()) for row in tiny.text_rows(6)]
    data = {"train": {"source": str(tiny.write_rows(tmp_path / "pairs.jsonl", rows))}, "maxSamples": 5}
    run = train(work, tmp_path, tamper=_say_who_reads, data=data)
    assert [run.log(rank).count("reads the data") for rank in (0, 1)] == [1, 0]
    assert "hashes " in run.log() and f"hashes {tmp_path}/pairs.jsonl" not in run.log() + run.log(1)
    assert (run.progress().data.train, run.progress().data.dropped) == (5, {"overMaxSamples": 1})
