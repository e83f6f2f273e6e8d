"""The private folder through which a pod's ranks and their supervisor talk."""

import os
from dataclasses import dataclass
from pathlib import Path

from dpojob_api.status.failures import Failure, root_cause
from dpojob_api.status.status import TrainingStatus
from dpojob_trainer.runtime.atomic import replace_text
from dpojob_trainer.runtime.heartbeat import Heartbeat
from dpojob_trainer.runtime.output import sanitize


@dataclass(frozen=True)
class Workdir:
    path: Path

    def write_progress(self, progress: TrainingStatus) -> None:
        if progress.warnings:
            progress = progress.model_copy(update={"warnings": list(map(sanitize, progress.warnings))})
        replace_text(self.path / "progress.json", progress.model_dump_json())

    def progress(self) -> TrainingStatus | None:
        try:
            progress = TrainingStatus.model_validate_json((self.path / "progress.json").read_bytes())
        except FileNotFoundError:
            return None
        more = [text for file in sorted(self.path.glob("warning-*.txt")) if (text := file.read_text())]
        return progress.model_copy(update={"warnings": [*(progress.warnings or ()), *more]}) if more else progress

    def write_warning(self, subject: str, warning: str | None) -> None:
        """The supervisor's own, which stand beside the ranks' until they are taken back."""
        replace_text(self.path / f"warning-{subject}.txt", sanitize(warning or ""))

    @property
    def metrics_file(self) -> Path:
        """For the trackers: the lines of `metrics.jsonl`. It only grows."""
        return self.path / "metrics.jsonl"

    def write_failure(self, failure: Failure) -> None:
        failure = failure.model_copy(update={"message": sanitize(failure.message)})
        replace_text(self.path / f"failure-{os.getpid()}.json", failure.brief().model_dump_json())

    def failure(self) -> Failure | None:
        files = sorted(self.path.glob("failure-*.json"), key=lambda file: file.stat().st_mtime_ns)
        return root_cause(Failure.model_validate_json(file.read_bytes()) for file in files)

    def write_heartbeat(self, beat: Heartbeat) -> None:
        replace_text(self.path / f"pulse-{beat.rank}.json", beat.model_dump_json())

    def beats(self) -> list[Heartbeat]:
        return [Heartbeat.model_validate_json(file.read_bytes()) for file in sorted(self.path.glob("pulse-*.json"))]

    def beat(self, rank: int) -> Heartbeat:
        """An empty one, for a rank that has not joined."""
        return next((beat for beat in self.beats() if beat.rank == rank), Heartbeat(rank=rank))

    def stack_file(self, rank: int) -> Path:
        return self.path / f"stack-{rank}.txt"

    def ask_to_stop(self) -> None:
        (self.path / "stop").touch()

    def is_asked_to_stop(self) -> bool:
        return (self.path / "stop").exists()
