"""Tracker processes with no ranks. The test writes the lines of metrics that they read."""

import contextlib
import json
import tempfile
import threading
from pathlib import Path

from dpojob_api.status.status import TrainingStatus
from dpojob_trainer.destination.guard import Guard
from dpojob_trainer.runtime.workdir import Workdir
from dpojob_trainer.supervisor.tracker_processes import Reporting
from tests.support.ranks import job_config
from tests.support.unit_tier import skip_in_unit_tier

LINES = [
    {"step": step, "split": "train", "loss": 1 / step, "gradNorm": None if step == 2 else 3.0} for step in range(1, 6)
]


@contextlib.contextmanager
def supervising(work, destination, *trackers, must_open=True):
    """Yields the supervisor's manager of tracker processes, and the workdir that it shares with the ranks."""
    skip_in_unit_tier()
    job = job_config(work, destination, training={"reportTo": list(trackers)})
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Guard(job, threading.Event())):
        for name, text in job.files().items():
            Path(folder, name).write_text(text)
        (workdir := Workdir(Path(folder))).write_progress(TrainingStatus())
        yield Reporting(job, workdir.path, workdir, "run", must_open=must_open), workdir


def append(workdir, lines):
    with workdir.metrics_file.open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
