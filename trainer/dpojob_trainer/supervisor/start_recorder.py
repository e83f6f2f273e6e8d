"""Keeps `.starts.json` at the destination, from which the next start learns what this one lost.

The job's history cannot tell: Kueue starts a Job again with the same `job.json`.
"""

import contextlib
import threading
import time
from functools import partial

from pydantic import ValidationError

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.status.failures import JobError
from dpojob_api.status.status import Activity
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.fingerprint import digest
from dpojob_trainer.destination.identity import Run
from dpojob_trainer.destination.logs import if_storage_allows
from dpojob_trainer.destination.manifest import CHECKPOINTS, REF_LOGPS_CACHE, folder_name, stored_checkpoints
from dpojob_trainer.runtime.warning_log import warn
from dpojob_trainer.runtime.workdir import Workdir
from dpojob_trainer.storage.folder import Folder, crc32
from dpojob_trainer.supervisor import lost_work
from dpojob_trainer.supervisor.lost_work import Kept, Start, Starts

STARTS_FILE = ".starts.json"
_POLL_SECONDS = 0.2
# A pod may die without notice, so the file is rewritten each time that the start has grown this much older.
_GROWTH = 1.1


def _kept(destination: Folder, run: Run) -> Kept:
    checkpoints = destination / CHECKPOINTS
    first_pass = crc32(checkpoints.chunks(REF_LOGPS_CACHE)) if checkpoints.has(REF_LOGPS_CACHE) else None
    uploaded = sum(len(upload.arrived) for upload in (run.uploads or {}).values())
    newest = next((folder.name for folder in stored_checkpoints(destination)), None)
    return Kept(checkpoint=newest, other=digest([first_pass, bool(run.finished), uploaded]))


def _stored(destination: Folder) -> Starts | None:
    try:
        return Starts.model_validate_json(destination.read(STARTS_FILE))
    except (FileNotFoundError, ValidationError):
        return None


class StartRecorder:
    """Has the ranks save sooner after lost work, and follows their progress on a thread of its own."""

    def __init__(self, job: JobConfig, run: Run, workdir: Workdir, stop: threading.Event) -> None:
        self._job, self._destination, self._workdir, self._stop = job, claim.destination(job), workdir, stop
        self._starts = lost_work.begin_start(job, _stored(self._destination), _kept(self._destination, run))
        self.verdict = lost_work.verdict(job, self._starts)
        """The failure that ends the job in place of this start, if any."""
        if not self.verdict and (warning := lost_work.warning(job, self._starts)):
            warn(warning, to_status=partial(workdir.write_warning, "checkpoints"))
            workdir.ask_to_save_after(self._starts.save_after or 0)
        self._began = time.monotonic()
        self._training_since: float | None = None
        self._saving: object = None
        self._saving_since: float | None = None
        self._finishing, self._thread = threading.Event(), threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def _observe(self, start: Start) -> Start:
        """The start, with the ranks' latest progress."""
        now, progress = time.monotonic(), self._workdir.progress()
        if progress is None or progress.activity in (Activity.EXPORTING, Activity.UPLOADING, Activity.DONE):
            return start.model_copy(update={"seconds": now - self._began, "has_unsaved_steps": False})
        # Only a step of this start's own gives an estimate.
        has_trained = progress.eta_seconds is not None
        if progress.activity == Activity.TRAINING or has_trained:
            self._training_since = self._training_since or now
        # One write in the background may follow another with no gap.
        saving = self._workdir.heartbeat_of(0).background or progress.activity == Activity.CHECKPOINTING
        if saving != self._saving:
            self._saving, self._saving_since = saving, now if saving else None
        is_stopping = self._stop.is_set() or self._workdir.failure() is not None
        return Start(
            seconds=now - self._began,
            training_seconds=start.training_seconds if is_stopping else now - (self._training_since or now),
            save_seconds=max(start.save_seconds, now - (self._saving_since or now)),
            has_trained=has_trained,
            has_unsaved_steps=has_trained and not (progress.checkpoint or "").endswith(folder_name(progress.step or 0)),
        )

    def _follow(self) -> None:
        start, written, is_last = Start(), None, False
        while not is_last:
            is_last = self._finishing.is_set()
            # The ranks report an outage that lasts.
            with contextlib.suppress(JobError, OSError):
                start = self._observe(start)
                is_news = not written or start.has_trained > written.has_trained
                if is_last or is_news or (written and start.seconds > _GROWTH * written.seconds + 1):
                    written, starts = start, self._starts.model_copy(update={"latest": start})
                    self._destination.write(STARTS_FILE, starts.model_dump_json(by_alias=True).encode())
            self._finishing.wait(_POLL_SECONDS)

    def finish(self, *, has_succeeded: bool) -> None:
        """Writes the record a last time, or removes it if no start will follow."""

        def write() -> None:
            self._thread.join()
            if has_succeeded:
                self._destination.remove(STARTS_FILE)

        self._finishing.set()
        if_storage_allows(self._job, write)
