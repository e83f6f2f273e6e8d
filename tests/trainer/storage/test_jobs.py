"""Whole jobs with only s3:// locations keep the promises that hold on a volume."""

import json
import os
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import psutil
import pytest
from transformers import AutoModelForCausalLM

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.status.failures import JobError
from dpojob_trainer.checkpoints import parts
from dpojob_trainer.export import tensorfiles
from dpojob_trainer.storage import objects
from tests.support.bucket_jobs import SPEC, in_the_bucket, outage_from, snapshot
from tests.support.command import Job
from tests.support.compare import assert_undisturbed, assert_weights
from tests.support.destinations import guard
from tests.support.export_command import export
from tests.support.faults import fault_env
from tests.support.manifests import overlay
from tests.support.ranks import Run, attempt, job_config, train
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def complete(store, prefix):
    return sorted(int(key[17:25]) for key in store.keys(prefix) if key.endswith("/checkpoint.json"))


@pytest.fixture(scope="module")
def calm(work, tmp_path_factory):
    return train(work, tmp_path_factory.mktemp("calm"), **SPEC)


def test_two_pods_survive_a_killed_pod_and_an_outage_during_a_checkpoint(work, store, relay, prefix, tmp_path, calm):
    token, caches, log = "hf_" + "t" * 30, tmp_path / "caches", tmp_path / "log"
    variables = relay.env | {"HF_TOKEN": token, "TEST_CACHES": str(caches)}
    env = [*fault_env(["blurt_and_hold", 4, 0]), *({"name": name, "value": value} for name, value in variables.items())]
    workers = {"replicas": 2, "env": env, "scratch": {"emptyDir": {}}}
    job = Job(work, tmp_path).write(**in_the_bucket(prefix), workers=workers)
    dropped = outage_from(relay, "step-00000004/rank-00001", until=lambda _: "Trying again" in log.read_text())
    # The command itself has the keys only from the job's file.
    outside = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_ACC", "AWS_SEC"))}
    with log.open("w") as file, subprocess.Popen(job.command(), stdout=file, stderr=file, env=outside) as process:
        try:
            eventually(lambda: "'HF_TOKEN'" in log.read_text(), 240, what=log.read_text)
            (second,) = (child for child in psutil.Process(process.pid).children() if "--index=1" in child.cmdline())
            for member in (second, *second.children(recursive=True)):
                member.kill()
            assert process.wait(300) == 0, log.read_text()
        finally:
            process.terminate()

    output, out = log.read_text(), store.download(prefix, tmp_path / "out")
    print(output)
    assert f"Resuming from step 2, in s3://work/{prefix}/checkpoints/step-00000002" in output
    assert len(dropped) > 3 and "Trying again" in output and "only on a cluster: workers.scratch" in output
    assert_undisturbed(out, calm)
    status = job.status()
    assert (status["phase"], status["restarts"], status["lastFailure"]["reason"]) == ("Succeeded", 1, "Crashed")
    assert status["training"]["model"] == f"s3://work/{prefix}/model" and complete(store, prefix) == [4, 6]
    assert status["training"]["report"] == f"s3://work/{prefix}/report.html"
    assert "Finished at step 6 of 6" in (out / "report.html").read_text()
    assert len(relay.seen("GET", "in/model/model.safetensors")) == len(list(caches.iterdir())) == 4
    # Only the command knew that cause.
    statuses = [json.loads(request.body) for request in relay.seen("PUT", "status.json")]
    assert any(
        "supervisor was killed" in str(status) and status["training"]["attempt"] == 1
        for status in statuses
        if "training" in status
    )
    # The first pod's supervisor sent the step that came after the checkpoint.
    assert any(
        request.body.splitlines()[-1].startswith(b'{"step": 3')
        for request in relay.seen("PUT", "s.jsonl")
        if request.body
    )
    assert "<HF_TOKEN>" in (out / "logs" / "attempt-1-pod-0.log").read_text()
    everything = output.encode() + b"".join(request.body for request in relay.requests)
    assert not [secret for secret in (token, store.key, store.secret) if secret.encode() in everything]


def small_files(_rank):
    parts.PART_BYTES, tensorfiles.FILE_BYTES = 10_000, 1
    objects.OUTAGE_STALLS = 0.5


def test_long_outage_damage_a_resize_and_a_bad_export_lose_nothing(work, store, relay, prefix, tmp_path, calm):
    spec = in_the_bucket(prefix)

    def go(ranks, **changes):
        run = attempt(work, tmp_path, ranks, small_files, **overlay(spec, changes))
        relay.mend()
        return run

    def held():
        return [file.name for file in tmp_path.glob("attempt-*/*/outbox/.*/*.safetensors")]

    # The lease is let through, or the next attempt, which here is another job, would have to wait it out.
    outage_from(relay, "step-00000006/rank-00001-0001")
    relay.before = partial(lambda drop, request: None if request.key.endswith(".lock") else drop(request), relay.before)
    cut_off = go(2, timeouts={"stallSeconds": 24})
    assert [failure.reason for failure in cut_off.failures] == ["StorageError"] * 2 and complete(store, prefix) == [
        2,
        4,
    ]
    assert len(relay.seen("GET", "in/model/model.safetensors")) == len(relay.seen("GET", "train.jsonl")) == 1

    damaged = f"{prefix}/checkpoints/step-00000004/rank-00001-0000.safetensors"
    store.put(damaged, store.get(damaged)[:-1] + b"?")
    left, most = len(held()), []
    relay.before = lambda _: most.append(len(held()) - left)
    relay.after = lambda request, body: (
        body[::-1] if request.method == "GET" and f"{prefix}/model/model-00003" in request.key else None
    )
    resized = go(1)
    assert "Skipped checkpoints/step-00000004: rank-00001-0000.safetensors is cut short or changed" in resized.log()
    assert "Resuming from step 2" in resized.log() and "does not read back" in resized.failures[0].message
    assert max(most) <= 1 and not [key for key in store.keys(prefix) if key.endswith("/config.json")]

    assert go(1).failures == [None]
    out = store.download(prefix, tmp_path / "out")
    assert_undisturbed(out, calm, tolerance=1e-5)
    assert not any(AutoModelForCausalLM.from_pretrained(out / "model", output_loading_info=True)[1].values())
    assert not list(out.rglob(".*.partial")) and complete(store, prefix) == [4, 6]
    for folder in (out / "checkpoints").iterdir():
        listed = json.loads((folder / "checkpoint.json").read_text())["checksums"]
        assert {file.name for file in folder.iterdir()} == {*listed, "checkpoint.json"}

    kept = store.keys(f"{prefix}/model")
    assert "already finished" in go(1).log() and store.keys(f"{prefix}/model") == kept
    kept = snapshot(store, prefix)
    with pytest.raises(JobError, match=r"of another run: loss\.beta was 0\.1, and is now 0\.3"):
        guard(job_config(work, f"s3://work/{prefix}", **spec, loss={"beta": 0.3}))
    assert snapshot(store, prefix) == kept


def test_adapter_and_reference_come_from_the_bucket_and_only_the_files_needed(
    work, store, relay, prefix, tmp_path, calm
):
    store.upload(calm.out / "adapter", f"{prefix}/adapter")
    store.upload(calm.out / "model", f"{prefix}/merged")
    store.put(f"{prefix}/merged/pytorch_model.bin", b"the same in another format")
    sources = {
        "model": {"adapter": f"s3://work/{prefix}/adapter"},
        "reference": {"source": f"s3://work/{prefix}/merged"},
    }
    run = train(work, tmp_path, 1, **sources, training={"maxSteps": 1})
    # The reference is the model with that adapter merged in.
    assert run.metrics("train")[0]["rewardMargin"] == pytest.approx(0, abs=1e-4)
    assert not relay.seen("GET", ".bin")


def test_checkpoint_in_a_bucket_is_carried_on_and_exported(work, store, relay, prefix, tmp_path, calm):
    spec = in_the_bucket(f"{prefix}/first")
    train(work, tmp_path, 1, **overlay(spec, {"checkpoint": {"keep": 9}}))
    checkpoint = f"s3://work/{prefix}/first/checkpoints/step-00000004"
    spec = overlay(in_the_bucket(f"{prefix}/second"), {"training": {"resumeFrom": checkpoint}})
    assert re.findall(r"^step (\d)/", train(work, tmp_path, 1, **spec).log(), re.MULTILINE) == ["5", "6"]

    assert export(work, spec["output"]["destination"], tmp_path / "to", spec)[0] == 0
    assert_weights(Run(tmp_path / "to", [], []).weights(), calm.weights())


def test_missing_model_is_named(work, relay, tmp_path):
    (failure,) = attempt(work, tmp_path, 1, model={"source": "s3://work/in/mode"}).failures
    assert failure.reason == "BadModel" and "model.source: s3://work/in/mode does not exist. Give" in failure.message


def look_elsewhere(folder, rank):
    if rank == 1:
        JobConfig.destination = Path(folder)


def test_pods_that_see_different_volumes_are_told_so_and_spoil_no_checkpoint(work, tmp_path, calm):
    out = tmp_path / "out"
    shutil.copytree(calm.out, out, ignore=shutil.ignore_patterns("model"))
    run = attempt(work, tmp_path, tamper=partial(look_elsewhere, tmp_path / "other"), **SPEC, workers={"replicas": 2})
    for failure in run.failures:
        assert failure.reason == "BadSpec" and re.search("not see the same.*pod 1 .* ReadWriteMany", failure.message)
    assert sorted(folder.name for folder in (out / "checkpoints").iterdir()) == ["step-00000004", "step-00000006"]


def use_the_endpoint(url, rank):
    if rank == 1:
        os.environ["AWS_ENDPOINT_URL"] = url


def test_pods_that_reach_different_stores_are_told_so(work, store, relay, prefix, tmp_path):
    with type(relay)(store) as other:
        # A store with the same bucket and inputs, and nothing at the destination.
        other.after = lambda request, _: b"<ListBucketResult/>" if prefix in request.query else None
        tamper = partial(use_the_endpoint, other.env["AWS_ENDPOINT_URL"])
        run = attempt(work, tmp_path, tamper=tamper, **in_the_bucket(prefix), workers={"replicas": 2})
    for failure in run.failures:
        assert failure.reason == "BadSpec" and re.search("not see the same.*pod 1 .* AWS_ENDPOINT_URL", failure.message)
