"""`checkpoint.json`. A checkpoint counts only once this and all that it lists are stored."""

import json
import re
from collections.abc import Iterable

from pydantic import Field

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.schema import Record
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.destination.checks import Check
from dpojob_trainer.destination.identity import Run, parse_run, refuse_newer
from dpojob_trainer.storage.folder import Folder, crc32

CHECKPOINTS = "checkpoints"
MANIFEST = "checkpoint.json"
REF_LOGPS = "reference.safetensors"
REF_LOGPS_CACHE = ".first-scores.safetensors"
FORMAT_VERSION = 3


class Damaged(Exception):
    """What is wrong with a checkpoint."""


class CheckpointMetadata(Record):
    """What a checkpoint holds besides tensors. Data order, learning rate and random state follow from the step."""

    step: int
    synced: bool
    """Whether the reference has already been averaged with this step's weights."""
    optimizer_steps: dict[str, int]
    loss_scale: tuple[float, int] | None = None
    precision: str | None = None
    """What the model computed in. Version 1 did not record it."""
    checks: list[Check] = Field(default=[])


class Manifest(Record):
    """The content of `checkpoint.json`."""

    version: int = FORMAT_VERSION
    run: Run
    state: CheckpointMetadata
    ranks: int
    parts: list[list[str]]
    """The tensors in each of a rank's files. A file holds that rank's slice of each."""
    checksums: dict[str, int]


def part_name(rank: int, part: int) -> str:
    return f"rank-{rank:05}-{part:04}.safetensors"


def folder_name(step: int) -> str:
    return f"step-{step:08}"


def step_of(name: str) -> int:
    return int(name.removeprefix("step-"))


def step_folders(destination: Folder) -> list[Folder]:
    """The checkpoints' folders, complete or not, the newest first."""
    found = [name for name in (destination / CHECKPOINTS).names() if re.fullmatch(r"step-\d+", name)]
    return [destination / CHECKPOINTS / name for name in sorted(found, key=step_of, reverse=True)]


def stored_checkpoints(destination: Folder) -> list[Folder]:
    """The complete checkpoints, the newest first."""
    return [folder for folder in step_folders(destination) if folder.is_complete(MANIFEST)]


def location_of(job: JobConfig, checkpoint: Folder) -> str:
    """The location of one of the job's own checkpoints, as `training.resumeFrom` takes it."""
    return f"{job.spec.output.destination.rstrip('/')}/{CHECKPOINTS}/{checkpoint.name}"


def read_manifest(job: JobConfig, folder: Folder) -> Manifest:
    try:
        stored = json.loads(folder.read(MANIFEST))
        refuse_newer(str(folder), stored["version"], FORMAT_VERSION)
        return Manifest.model_validate(stored | {"run": parse_run(stored["run"], job)})
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        raise Damaged(f"{MANIFEST} is missing or cannot be read") from None


def first_damage(folder: Folder, checksums: Iterable[tuple[str, int]]) -> str | None:
    """Describes the first file that is missing or fails its checksum, if any."""
    for name, expected in checksums:
        try:
            if crc32(folder.chunks(name)) != expected:
                return f"{name} is cut short or changed"
        except FileNotFoundError:
            return f"{name} is missing"
        except OSError as error:
            # That says nothing of the file, which may read well once the storage has recovered.
            raise JobError(
                Reason.STORAGE_ERROR,
                f"{folder}/{name} cannot be read: {error.strerror}. Check the volume, its server and the file's "
                "owner. If the file is lost for good, move its checkpoint away, and the one before it is used.",
            ) from None
    return None
