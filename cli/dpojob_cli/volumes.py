"""The folders on this machine that stand for what a pod would mount."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dpojob_api.spec.locations import CONFIG_MAP
from dpojob_api.spec.manifest import load_config_map
from dpojob_api.spec.spec import Spec


@contextmanager
def with_config_map(spec: Spec, file: Path, volumes: dict[str, str]) -> Iterator[dict[str, str]]:
    """The volumes, with a folder for the judge's ConfigMap if the job's own file holds that ConfigMap.

    If it does not, the ConfigMap's keys are looked for as files beside the job's file.
    """
    python = spec.online.judge.python if spec.online else None
    name = python.config_map if python else None
    if not name or (files := load_config_map(file, name)) is None:
        yield volumes
        return
    with tempfile.TemporaryDirectory(prefix="dpojob-") as folder:
        for key, text in files.items():
            Path(folder, key).write_text(text, encoding="utf-8")
        yield volumes | {CONFIG_MAP + name: folder}
