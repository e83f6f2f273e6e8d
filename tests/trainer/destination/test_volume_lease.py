"""One job at a time writes to a volume, whatever its flock does."""

import errno
import fcntl
import json
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dpojob_api.status.failures import JobError
from dpojob_trainer.destination import claim, lock_files, locks
from dpojob_trainer.destination.locks import State, lock_of
from tests.support.destinations import guard, next_attempt
from tests.support.ranks import job_config
from tests.support.waiting import eventually

OLD_LOCK = json.dumps({"job": "old", "uid": "0", "attempt": 1})


def no_flock(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.05)
    (tmp_path / "out").mkdir()
    return lambda: job_config(tmp_path, tmp_path / "out")


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "out" / ".lock"


@pytest.fixture(params=["refused", "ignored", "local to a node"])
def move_to_another_node(request, tmp_path, monkeypatch):
    """The volume's flock is of no use from there."""
    if request.param != "local to a node":
        monkeypatch.setattr(fcntl, "flock", no_flock if request.param == "refused" else lambda *_: None)
        return lambda: None

    def move():
        (tmp_path / "boot_id").write_text("another")
        monkeypatch.setattr(lock_files, "_BOOT_ID", tmp_path / "boot_id")
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)

    return move


def kill_while_it_holds(job):
    def hold():
        guard(job)
        os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=hold)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and claim.is_ours(job)


def test_live_job_keeps_its_destination_until_it_ends(job, move_to_another_node):
    with closing(guard(first := job())):
        move_to_another_node()
        with pytest.raises(JobError, match="being written by another job"):
            guard(job())
        assert claim.is_ours(first)
    eventually(lambda: lock_of(job()).poll()[0] == State.FREE, seconds=30)


@pytest.mark.parametrize("written_at", [0, 2**32], ids=["clock-behind", "clock-ahead"])
def test_killed_jobs_lease_runs_out_by_the_watchers_clock(job, lock, move_to_another_node, monkeypatch, written_at):
    kill_while_it_holds(job())
    move_to_another_node()
    os.utime(lock, (written_at, written_at))
    watcher = lock_of(job())
    assert [watcher.poll()[0] for _ in range(2)] == [State.UNSURE] * 2
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0)
    assert watcher.poll()[0] == State.FREE


def test_rerun_on_the_machine_of_a_killed_job_does_not_wait(job):
    kill_while_it_holds(job())
    assert lock_of(job()).poll()[0] == State.FREE


def test_earlier_attempt_cannot_renew_or_release_a_later_ones_lease(job, lock, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_flock)
    first, file = job(), lock_files.VolumeLockFile(lock.parent, 60)
    fields = claim.Claim.of(first).model_dump() | {"lease": "first"}
    assert file.replace(None, fields)
    seen = file.read()
    with closing(file), closing(guard(second := next_attempt(first))):
        file.rewrite(seen, fields | {"lease": None})
        assert claim.is_ours(second) and json.loads(lock.read_text())["lease"]


def test_of_jobs_that_all_find_it_free_one_signs(job, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_flock)
    leases, together = [lock_of(job()) for _ in range(8)], threading.Barrier(8, timeout=60)

    def take(lease):
        assert lease.poll()[0] == State.FREE
        together.wait()
        return lease.sign()

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(take, leases)) == 1
    for lease in leases:
        lease.close()


def test_draft_of_a_job_that_was_killed_as_it_signed_blocks_only_for_a_lease(job, lock, monkeypatch):
    lock.with_name("..lock.partial").touch()
    assert not lock_of(job()).sign()
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0)
    guard(ours := job()).close()
    assert claim.is_ours(ours)


def test_trainer_that_knows_only_flock_keeps_out_and_is_kept_out(job, lock):
    lock.write_text(OLD_LOCK)
    with lock.open("a") as old:
        fcntl.flock(old, fcntl.LOCK_EX)
        assert lock_of(job()).poll()[0] == State.HELD
    assert lock_of(job()).poll()[0] == State.FREE
    with closing(guard(job())), lock.open("a") as old, pytest.raises(BlockingIOError):
        signed = lock.read_text()
        eventually(lambda: lock.read_text() != signed)
        fcntl.flock(old, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_without_flock_a_trainer_with_no_lease_is_known_by_its_status(job, lock, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_flock)
    lock.write_text(OLD_LOCK)
    watcher = lock_of(job())
    assert watcher.poll()[0] == State.UNSURE
    lock.with_name("status.json").write_text("{}")
    assert watcher.poll()[0] == State.HELD
