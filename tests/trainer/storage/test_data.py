"""Data in a bucket is read as it is on a volume."""

import json

import pytest

from dpojob_api.status.failures import JobError
from dpojob_cli.validate import check
from dpojob_trainer.data.dataset import load_dataset
from dpojob_trainer.destination.identity import identify
from tests.support import online_jobs, tiny
from tests.support.compare import assert_undisturbed
from tests.support.manifests import manifest
from tests.support.ranks import Run, job_config, train


@pytest.mark.parametrize("source", ["", "/**.jsonl"], ids=["folder", "glob"])
def test_own_output_and_stray_files_are_no_part_of_the_data_or_the_run(work, store, relay, prefix, source):
    store.put(f"{prefix}/pairs.jsonl", (work / "train.jsonl").read_bytes())
    job = job_config(work, f"s3://work/{prefix}/out", data={"train": {"source": f"s3://work/{prefix}{source}"}})
    before = identify(job)
    for name in ("out/run.json", "out/metrics.jsonl", "._pairs.jsonl", "README.md"):
        store.put(f"{prefix}/{name}", b"{}")
    assert identify(job) == before
    ours, theirs = (
        load_dataset(config, tiny.make_tokenizer()).train for config in (job, job_config(work, work / "none"))
    )
    assert list(ours) == list(theirs)


def test_token_that_has_expired_is_told_from_a_wrong_key(work, store, relay):
    relay.before = lambda _: (400, "ExpiredToken")
    with pytest.raises(JobError) as raised:
        identify(job_config(work, work / "none", data={"train": {"source": "s3://work/in/train.jsonl"}}))
    assert raised.value.failure.reason == "StorageError"


def test_validate_reads_the_bucket_and_leaves_it_unchecked_without_the_clusters_keys(
    store, relay, tmp_path, monkeypatch
):
    places = {"model": {"source": "s3://work/in/model"}, "data": {"train": {"source": "s3://work/in/train.jsonl"}}}
    file = tmp_path / "job.yaml"
    file.write_text(json.dumps(manifest(**places, workers={"envFrom": [{"secretRef": {"name": "s3"}}]})))
    assert check(file, {})["data"]["train"] == 22 and not relay.seen("GET", ".safetensors")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    refused = check(file, {})
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    for report in (refused, check(file, {})):
        assert report["valid"] and report["checked"] == ["spec"] and len(report["notChecked"]) == 2


def test_online_job_takes_its_judge_from_a_bucket_and_writes_to_it(store, relay, prefix, tmp_path):
    work, short = online_jobs.fill(tmp_path / "work"), {"training": {"maxSteps": 1}, "zero": {"stage": 0}}
    store.put(f"{prefix}/judges.py", (work / "judges.py").read_bytes())
    judge = {"python": {"function": f"s3://work/{prefix}/judges.py:by_ids"}}
    train(
        work,
        tmp_path,
        1,
        **online_jobs.online(short, {"output": {"destination": f"s3://work/{prefix}/out"}}, judge=judge),
    )
    out, calm = (
        store.download(f"{prefix}/out", tmp_path / "copy"),
        train(work, tmp_path / "calm", 1, **online_jobs.online(short)),
    )
    assert_undisturbed(out, calm)
    assert online_jobs.completions(Run(out, [], [])) == online_jobs.completions(calm)
