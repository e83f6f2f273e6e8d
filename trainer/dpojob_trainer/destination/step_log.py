"""A file of JSON lines that follow the steps, such as `metrics.jsonl`."""

import json
import threading
import time

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.schema import Json
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.background import POLL_SECONDS, BackgroundWriter
from dpojob_trainer.destination.outbox import Tail, outbox
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.runtime.atomic import flush_to_disk
from dpojob_trainer.storage.bucket import BucketFolder

UPLOAD_SECONDS = 30


class StepLog:
    """Appends lines to such a file at the destination.

    Call `rewind` first and `flush` last. In a bucket, lines arrive only twice a minute and with `flush`.
    Another thread may flush while lines are added.
    """

    def __init__(self, job: JobConfig, name: str) -> None:
        self._job, self._name, self._folder = job, name, claim.destination(job)
        self._flushed_at, self._background = time.monotonic(), BackgroundWriter(job)
        self._sending = threading.Lock()

    def lines(self, step: int) -> list[Json]:
        """The stored lines, up to that step's training."""
        lines = []
        stored = b"".join(self._folder.chunks(self._name)) if step and self._folder.has(self._name) else b""
        for text in stored.decode(errors="replace").splitlines():
            try:
                line = json.loads(text)
                if (line["step"], line["split"] != "train") <= (step, False):
                    lines.append(line)
            except (ValueError, KeyError, TypeError):
                continue  # A crash cut it short.
        return lines

    def rewind(self, step: int) -> list[Json]:
        """Drops what came after that step's training, which will be done again. Returns what stays."""
        lines = self.lines(step)
        kept = "".join(json.dumps(line) + "\n" for line in lines).encode()
        self._folder.write(self._name, kept, durable=True)
        if isinstance(self._folder, BucketFolder):
            Tail(outbox(), self._name).start_at(len(kept))
        return lines

    def add(self, step: int, split: str, fields: Json) -> None:
        self.add_all(step, split, [fields])

    def add_all(self, step: int, split: str, lines: list[Json]) -> None:
        text = "".join(json.dumps({"step": step, "split": split, **fields}) + "\n" for fields in lines)
        if isinstance(self._folder, BucketFolder):
            Tail(outbox(), self._name).add(text.encode())
            if time.monotonic() - self._flushed_at >= UPLOAD_SECONDS:
                self._background.write(self._send)
                self._flushed_at = time.monotonic()
        else:
            claim.check(self._job)
            with (self._job.destination / self._name).open("a") as file:
                file.write(text)

    def _send(self) -> None:
        assert isinstance(self._folder, BucketFolder)
        while not self._sending.acquire(timeout=POLL_SECONDS):
            heartbeat.tick("the object store")
        try:
            Tail(outbox(), self._name).send(self._folder)
        finally:
            self._sending.release()

    def flush(self) -> None:
        if isinstance(self._folder, BucketFolder):
            self._background.finish()
            self._send()
        else:
            flush_to_disk(self._job.destination / self._name)
        self._flushed_at = time.monotonic()
