"""One tracker's process. It prints a line of JSON once it is up to date, or as it fails, and nothing else."""

import importlib
import json
import os
import select
import sys
from pathlib import Path
from typing import Any

from dpojob_api.lifecycle.job_config import read_job_config
from dpojob_trainer.runtime.output import sanitize
from dpojob_trainer.runtime.workdir import Workdir
from dpojob_trainer.trackers.tracker import Tracker

_CLASSES = {"tensorboard": "TensorBoard", "wandb": "WandB", "mlflow": "MLflow"}


def _tell(channel: int, kind: str, text: str) -> None:
    os.write(channel, json.dumps({kind: " ".join(sanitize(text).split())[:500]}).encode() + b"\n")


def _follow(tracker: Tracker, workdir: Workdir, channel: int) -> None:
    """Sends new lines of metrics until the outcome comes on stdin, or the supervisor has gone."""
    rest, is_first, is_last = b"", True, False
    with workdir.metrics_file.open("rb") as metrics:
        while True:
            *lines, rest = (rest + metrics.read()).split(b"\n")
            if lines:
                tracker.send([json.loads(line) for line in lines])
            if is_first:
                _tell(channel, "place", tracker.place)
            if is_last:
                break
            is_first, is_last = False, bool(select.select([sys.stdin], [], [], tracker.interval)[0])
    outcome: Any = sys.stdin.readline().strip() or "interrupted"
    tracker.close(outcome)


def main(name: str, run: str, config: str, workdir: str) -> int:
    channel = os.dup(1)
    os.dup2(2, 1)
    try:
        kind = getattr(importlib.import_module(f"dpojob_trainer.trackers.{name}"), _CLASSES[name])
        _follow(kind(read_job_config(Path(config)), run), Workdir(Path(workdir)), channel)
    except Exception as error:
        _tell(channel, "error", str(error) or type(error).__name__)
        return 1
    return 0


if __name__ == "__main__":
    # A library's exit handler may wait for its server for ever.
    os._exit(main(*sys.argv[1:]))
