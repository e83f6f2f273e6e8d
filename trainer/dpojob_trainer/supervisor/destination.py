"""The supervisor's part in the destination: it guards it, and keeps `status.json`."""

import fcntl
import json
from pathlib import Path

from dpojob_api.failures import JobError, Reason
from dpojob_api.handoff import Handoff
from dpojob_api.status import Status
from dpojob_trainer.diagnosis import diagnose
from dpojob_trainer.workdir import replace_text


class Destination:
    """Holds a lock on the destination until the process ends."""

    def __init__(self, job: Handoff) -> None:
        self._path = job.destination
        name = f"output.destination: {job.spec.output.destination}"
        remedy = "Choose another destination"
        if taken := self._taken():
            raise JobError(Reason.DESTINATION_IN_USE, f"{name} already holds {taken}. {remedy}, or remove that.")
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            self._lock = (self._path / ".lock").open("a")
        except OSError as error:
            if diagnose(error).reason == Reason.STORAGE_FULL:
                raise
            raise JobError(Reason.BAD_SPEC, f"{name} cannot be written: {error.strerror}. {remedy}.") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(Reason.DESTINATION_IN_USE, f"{name} is being written by another job. {remedy}.") from None
        except OSError as error:
            print(f"Warning: {name} cannot be locked ({error.strerror}). Keep other jobs away from it.", flush=True)
        # What is there is from a run that ended with no model.
        (self._path / "metrics.jsonl").write_text("")

    def _taken(self) -> str | None:
        """An export, or a file of ours by name that some other program wrote."""
        names = ["model", "adapter"] + ([] if (self._path / ".lock").exists() else ["metrics.jsonl", "status.json"])
        return next((name for name in names if (self._path / name).exists()), None)

    def write_status(self, status: Status) -> None:
        write_status(self._path, status)


def write_status(destination: Path, status: Status) -> None:
    replace_text(destination / "status.json", json.dumps(status.to_json(), indent=2) + "\n")
