"""Trackers that keep their files in a bucket."""

import threading

from dpojob_trainer.supervisor import tracker_processes
from tests.support.tracker_files import expected, in_tensorboard, isolate, synced_to_wandb
from tests.support.tracker_processes import LINES, append, supervising
from tests.support.wandb_server import WandbServer


def test_tensorboard_and_offline_wandb_go_on_as_one_run(work, store, relay, prefix, tmp_path, monkeypatch):
    monkeypatch.setitem(tracker_processes.PATIENCE, "interrupted", 120)
    with WandbServer() as server:
        isolate(monkeypatch, tmp_path, server)
        with monkeypatch.context() as offline:
            offline.setenv("WANDB_MODE", "offline")
            for lines, outcome in ((LINES[:3], "interrupted"), (LINES, "succeeded")):
                with supervising(work, f"s3://work/{prefix}", "tensorboard", "wandb") as (supervisor, workdir):
                    assert supervisor.check(threading.Event()) is None
                    append(workdir, lines)
                    supervisor.finish(outcome)
                    assert not workdir.progress().warnings

        out = store.download(prefix, tmp_path / "out")
        assert in_tensorboard(out) == expected(LINES)
        assert not server.rows
        assert not any(server.env["WANDB_API_KEY"].encode() in file.read_bytes() for file in out.glob("wandb/*/*"))
        assert synced_to_wandb(out, server) == expected(LINES)
