import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dpojob_api.status.failures import JobError
from dpojob_trainer.destination.identity import identify
from dpojob_trainer.plan.report import report
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.storage.downloads import Growth, local_copy
from tests.support.bucket_jobs import LARGE, once
from tests.support.ranks import job_config
from tests.support.waiting import eventually

FILES = ["data/a.jsonl", "data/b.csv", "data/more/a.jsonl", "data/[x].jsonl", "data-old/a.jsonl"]


@pytest.fixture
def job(work, store, relay, prefix, tmp_path):
    for name in FILES:
        store.put(f"{prefix}/{name}", name.encode())
    return job_config(work, tmp_path / "out")


@pytest.mark.parametrize(
    ("location", "last", "expected"),
    [
        ("data/a.jsonl", "a.jsonl", [0]),
        ("data/[x].jsonl", "[x].jsonl", [3]),
        ("data", "data", [0, 1, 2, 3]),
        ("data/more/", "more", [2]),
        ("data/*.jsonl", "*.jsonl", [0, 3]),
        ("data/**/a.*", "a.*", [0, 2]),
        ("dat*/a.jsonl", "a.jsonl", [0, 4]),
    ],
)
def test_file_folder_or_glob_comes_with_its_last_name_and_nothing_else(job, prefix, location, last, expected):
    path = local_copy(job, f"s3://work/{prefix}/{location}")
    pattern = str(path.relative_to(job.cache))
    found = [path] if path.is_file() else path.rglob("*.*") if path.is_dir() else job.cache.glob(pattern)
    wanted = sorted(FILES[name] for name in expected)
    assert path.name == last and sorted(file.read_text() for file in found) == wanted
    assert sorted(file.read_text() for file in job.cache.rglob("*.*")) == wanted


@pytest.mark.parametrize("location", ["dat", "data/A.jsonl", "data/*.parquet"])
def test_missing_object_is_named(job, prefix, location):
    with pytest.raises(JobError, match=f"data.train.source: s3://work/{prefix}/.* does not exist. Check") as error:
        local_copy(job, f"s3://work/{prefix}/{location}")
    assert error.value.failure.reason == "BadData"


def test_judges_count_in_the_fingerprint_and_a_missing_one_is_named(job, work, store, prefix, tmp_path):
    def judged(**judge):
        return job_config(work, tmp_path, online={"judge": judge})

    file = f"s3://work/{prefix}/judges.py"
    python, model = judged(python={"function": f"{file}:score"}), judged(rewardModel={"source": f"s3://work/{prefix}"})
    with pytest.raises(JobError, match=r"online\.judge\.python\.function: .* does not exist") as error:
        local_copy(python, file)
    assert error.value.failure.reason == "BadJudge"
    without = [identify(job) for job in (python, model)]
    store.put(f"{prefix}/judges.py", b"score = len")
    assert local_copy(python, file).read_text() == "score = len"
    assert list(identify(python).differences(without[0])) == ["online.judge.python.function"]
    assert list(identify(model).differences(without[1])) == ["online.judge.rewardModel.source"]


def test_ranks_that_ask_at_once_download_once_and_a_changed_object_comes_again(job, store, relay, prefix):
    location = f"s3://work/{prefix}/data/a.jsonl"
    with ThreadPoolExecutor() as pool:
        (first,) = set(pool.map(lambda _: local_copy(job, location), range(4)))
    assert len(relay.seen("GET", "a.jsonl")) == 1
    store.put(f"{prefix}/data/a.jsonl", b"data/A.jsonl")
    assert (local_copy(job, location).read_text(), first.read_text()) == ("data/A.jsonl", "data/a.jsonl")


def test_object_that_changes_during_its_download_is_never_kept(job, store, relay, prefix):
    store.put(f"{prefix}/large", LARGE)
    relay.before = once(lambda: store.put(f"{prefix}/large", LARGE[::-1]), lambda request: request.method == "GET")
    with pytest.raises(JobError, match="changed while it was being read"):
        local_copy(job, f"s3://work/{prefix}/large")
    assert [file.name for file in job.cache.rglob("*") if file.is_file() and file.name != "lock"] == []


def test_download_that_another_pod_has_frozen_in_is_passed_over(job, work, relay, prefix, tmp_path):
    location, thawed = f"s3://work/{prefix}/data/a.jsonl", threading.Event()
    relay.before = once(lambda: thawed.wait(60) and None, lambda request: request.method == "GET")
    with ThreadPoolExecutor() as pool:
        frozen = pool.submit(local_copy, job, location)
        eventually(lambda: relay.seen("GET", "a.jsonl"))
        path = local_copy(job_config(work, tmp_path, timeouts={"stallSeconds": 6}), location)
        assert path.read_text() == FILES[0] and not frozen.done()
        thawed.set()
    assert frozen.result() == path


def test_another_pods_download_counts_as_progress(tmp_path):
    with Growth(tmp_path), (tmp_path / "blob").open("wb", buffering=0) as blob:
        before = heartbeat.current().ticks
        eventually(lambda: blob.write(b"a") and heartbeat.current().ticks > before)
    assert heartbeat.current().task == "a download"


def test_fingerprint_follows_contents_and_downloads_nothing(job, work, store, relay, prefix, tmp_path):
    def run(model, data):
        model, data = ({"source": f"s3://work/{key}"} for key in (model, data))
        return identify(job_config(work, tmp_path, model=model, data={"train": data}))

    first = run("in/model", "in/train.jsonl")
    store.upload(work / "model", f"{prefix}/moved")
    store.put(f"{prefix}/moved/checkpoint-5/model.safetensors", b"not the model")
    store.put(f"{prefix}/renamed.jsonl", (work / "train.jsonl").read_bytes())
    assert run(f"{prefix}/moved/", f"{prefix}/renamed.jsonl").differences(first) == {}
    assert list(run("in/deep", "in/eval.jsonl").differences(first)) == ["data.train.source", "model.source"]
    folder = run("in/model", f"{prefix}/data")
    store.put(f"{prefix}/data/more/a.jsonl", FILES[2].upper().encode())
    assert list(run("in/model", f"{prefix}/data").differences(folder)) == ["data.train.source"]
    assert all("list-type" in request.query for request in relay.requests if request.method == "GET")


def test_plan_fetches_only_the_config_from_a_bucket(work, store, relay, prefix, tmp_path):
    store.put(f"{prefix}/model/config.json", (work / "model" / "config.json").read_bytes())
    for name in ("model.safetensors", "original/consolidated.pth", "tokenizer.json"):
        store.put(f"{prefix}/model/{name}", b"never read")
    job = job_config(work, tmp_path, model={"source": f"s3://work/{prefix}/model"}, data={"maxLength": 8}, lora={})
    assert report(job, None)["model"]["trained"] == 2 * 16 * (2 * 64 + 2 * 48 + 3 * 80)
    assert [file.name for file in job.cache.rglob("*.*")] == ["config.json"]
