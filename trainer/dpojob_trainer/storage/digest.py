"""What a data source counts as in a run's fingerprint. It loads no torch."""

import hashlib
import json
from pathlib import Path

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.spec.locations import hub_id_of
from dpojob_trainer.runtime.diagnosis import is_about_the_file
from dpojob_trainer.storage.downloads import local_copy
from dpojob_trainer.storage.local_listing import is_data, list_files


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def data_digest(job: JobConfig, location: str) -> str:
    if location.startswith("hf://"):
        # The run keeps the commit beside its fingerprint.
        return location.removeprefix("hf://")
    try:
        path = local_copy(job, location)
        if (listing := list_files(job, path)) is None:
            return file_digest(path)
        names = [name for name in listing.names if is_data(name)] or listing.names
        digests = [(name, file_digest(listing.root / name)) for name in names]
        return hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:32]
    except OSError as error:
        if not is_about_the_file(error):
            raise
        # The ranks will say what is wrong with it.
        return hub_id_of(location) or "unreadable"
