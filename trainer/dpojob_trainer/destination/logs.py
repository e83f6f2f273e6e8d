"""`logs/` keeps what a failed attempt said, because Kubernetes deletes most of its pods."""

import contextlib
import threading
from collections.abc import Callable

from dpojob_api.handoff import Handoff
from dpojob_trainer.destination import claim

LOGS = "logs"
_PATIENCE_SECONDS = 3


def if_storage_allows(write: Callable[[], None]) -> None:
    """The failure may be that the storage is full or hangs, and the pod must end all the same."""

    def attempt() -> None:
        with contextlib.suppress(OSError):
            write()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)


def keep_log(job: Handoff, name: str, text: str) -> None:
    def write() -> None:
        if claim.is_ours(job):
            (job.destination / LOGS).mkdir(exist_ok=True)
            (job.destination / LOGS / f"attempt-{job.attempt}-{name}").write_text(text, encoding="utf-8")

    if_storage_allows(write)
