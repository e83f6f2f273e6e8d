"""The private folder through which a pod's ranks tell their supervisor how they are doing."""

import os
from dataclasses import dataclass
from pathlib import Path

from dpojob_api.failures import Failure, root_cause
from dpojob_api.status import TrainingStatus


def replace_text(path: Path, text: str) -> None:
    """A reader sees the old text or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


@dataclass(frozen=True)
class Workdir:
    path: Path

    def write_progress(self, progress: TrainingStatus) -> None:
        replace_text(self.path / "progress.json", progress.model_dump_json())

    def progress(self) -> TrainingStatus | None:
        try:
            return TrainingStatus.model_validate_json((self.path / "progress.json").read_bytes())
        except FileNotFoundError:
            return None

    def write_failure(self, failure: Failure) -> None:
        replace_text(self.path / f"failure-{os.getpid()}.json", failure.brief().model_dump_json())

    def failure(self) -> Failure | None:
        files = sorted(self.path.glob("failure-*.json"), key=lambda it: it.stat().st_mtime_ns)
        return root_cause(Failure.model_validate_json(it.read_bytes()) for it in files)
