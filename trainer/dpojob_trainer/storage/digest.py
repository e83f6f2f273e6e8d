"""What a data source counts as in a run's fingerprint. It loads no torch."""

import hashlib
import json
import os
from io import BufferedReader
from pathlib import Path

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.spec.locations import hub_id_of
from dpojob_trainer.runtime.diagnosis import is_about_the_file
from dpojob_trainer.storage.downloads import local_copy
from dpojob_trainer.storage.local_listing import is_data, list_files

VARIABLE = "DPOJOB_DATA_DIGESTS"
"""Names the file in which a supervisor has left its digests for its ranks."""

known: dict[str, str] = {}
"""The digests of the data files that this attempt has hashed, by each file's path, size and times."""


def _digest(stream: BufferedReader) -> str:
    return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return _digest(stream)


def data_file_digest(path: Path) -> str:
    """A data file's digest. The file is not read if it is `known`, and has not changed since."""
    # NFS answers `stat` from a cache, and asks the server when a file is opened.
    with path.open("rb") as stream:
        facts = os.fstat(stream.fileno())
        if (stamp := f"{path} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}") not in known:
            known[stamp] = _digest(stream)
    return known[stamp]


def leave_for_the_ranks(folder: Path) -> dict[str, str]:
    """Writes `known` to a folder of the pod, and returns the variable by which the ranks find it."""
    (file := folder / "data-digests.json").write_text(json.dumps(known))
    return {VARIABLE: str(file)}


def left_by_the_supervisor() -> dict[str, str]:
    return json.loads(Path(os.environ[VARIABLE]).read_bytes()) if VARIABLE in os.environ else {}


def data_digest(job: JobConfig, location: str) -> str:
    if location.startswith("hf://"):
        # The run keeps the commit beside its fingerprint.
        return location.removeprefix("hf://")
    try:
        path = local_copy(job, location)
        if (listing := list_files(job, path)) is None:
            return data_file_digest(path)
        names = [name for name in listing.names if is_data(name)] or listing.names
        digests = [(name, data_file_digest(listing.root / name)) for name in names]
        return hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:32]
    except OSError as error:
        if not is_about_the_file(error):
            raise
        # The ranks will say what is wrong with it.
        return hub_id_of(location) or "unreadable"
