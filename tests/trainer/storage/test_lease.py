"""One attempt at a time writes to a bucket, which has neither locks nor renames."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dpojob_api.status.failures import JobError
from dpojob_trainer.destination import claim, locks
from dpojob_trainer.destination.guard import write_status
from dpojob_trainer.destination.logs import keep_log
from tests.support.bucket_jobs import LARGE, once, snapshot
from tests.support.destinations import guard, next_attempt
from tests.support.ranks import job_config
from tests.support.waiting import eventually


@pytest.fixture
def job(work, relay, prefix, monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 2)
    return lambda: job_config(work, f"s3://work/{prefix}")


def test_later_attempt_takes_over_at_once_and_another_job_only_once_it_has_ended(store, prefix, job):
    first = job()
    held = [guard(first), guard(second := next_attempt(first))]
    kept = snapshot(store, prefix)
    write_status(first, first.history.status())
    keep_log(first, "pod-0.log", "late")
    for late, words in ((first, "taken by a later attempt"), (job(), "being written by another job")):
        with pytest.raises(JobError, match=words):
            guard(late)
    held[0].close()
    assert snapshot(store, prefix) == kept and claim.is_ours(second)

    held[1].close()
    eventually(lambda: json.loads(store.get(f"{prefix}/.lock"))["lease"] is None)
    assert claim.is_ours(second)
    guard(other := job()).close()
    assert claim.is_ours(other)


def test_lease_of_a_job_that_was_killed_runs_out(store, prefix, job, monkeypatch, capsys):
    poll = locks.Lease.poll

    def poll_then_shorten_the_lease(lock):
        """The first poll finds it running, however slow the machine is."""
        seen = poll(lock)
        monkeypatch.setattr(locks, "LEASE_SECONDS", 1.5)
        return seen

    monkeypatch.setattr(locks.Lease, "poll", poll_then_shorten_the_lease)
    store.put(f"{prefix}/.lock", json.dumps({"job": "dead", "uid": "0", "attempt": 1, "lease": "0"}).encode())
    guard(ours := job()).close()
    assert claim.is_ours(ours) and "whether dead still writes" in capsys.readouterr().out


def test_of_two_jobs_that_both_find_it_free_one_is_refused(relay, job):
    both, first_writes = threading.Barrier(2, timeout=60), iter(range(2))

    def meet(request):
        if request.method == "PUT" and request.key.endswith(".lock") and next(first_writes, None) is not None:
            both.wait()

    relay.before = meet
    with ThreadPoolExecutor() as pool:
        tries = [pool.submit(guard, job()) for _ in range(2)]
    (winner,), (loser,) = (
        [attempt for attempt in tries if bool(attempt.exception()) == failed] for failed in (False, True)
    )
    winner.result().close()
    assert "being written by another job" in str(loser.exception())


@pytest.mark.parametrize(("content", "earlier"), [(b"old", b""), (b"old", b"older"), (LARGE, b"")], ids="123")
def test_write_that_was_under_way_cannot_replace_a_later_attempts_file(store, relay, prefix, job, content, earlier):
    first = job()
    held = [guard(first)]
    if earlier:
        store.put(f"{prefix}/file", earlier)

    def take_over():
        held.append(guard(second := next_attempt(first)))
        claim.destination(second).write("file", b"new")

    # The last request of the write, after every check has passed.
    relay.before = once(
        take_over, lambda request: request.key.endswith("/file") and {"If-Match", "If-None-Match"} & {*request.headers}
    )
    with pytest.raises(JobError, match="no longer this attempt's"):
        claim.destination(first).write("file", content)
    assert store.get(f"{prefix}/file") == b"new"
    for holder in held:
        holder.close()


def test_folder_of_another_program_is_refused_untouched(store, prefix, job):
    store.put(f"{prefix}/model/config.json", b"{}")
    kept = store.keys(prefix)
    with pytest.raises(JobError, match="already holds model, from no run"):
        guard(job())
    assert store.keys(prefix) == kept


def test_uploads_that_a_killed_pod_began_are_ended_and_no_others(store, prefix, job):
    keys = [f"{prefix}/checkpoints/step-00000001/rank", f"{prefix}/theirs/model/part", f"{prefix}-2/model/part"]
    for key in keys:
        store.client.create_multipart_upload(Bucket="work", Key=key)
    guard(job()).close()
    left = store.client.list_multipart_uploads(Bucket="work", Prefix=prefix)["Uploads"]
    assert {upload["Key"] for upload in left} == set(keys[1:])
