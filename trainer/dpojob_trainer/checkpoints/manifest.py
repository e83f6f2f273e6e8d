"""`checkpoint.json`. A checkpoint's folder takes its name only once this and all that it lists are on disk."""

import json
import re
import zlib
from pathlib import Path

from dpojob_api.schema import Record
from dpojob_trainer import pulse
from dpojob_trainer.destination.identity import Run, refuse_newer

CHECKPOINTS = "checkpoints"
MANIFEST = "checkpoint.json"
SCORES = "reference.safetensors"
FIRST_SCORES = ".first-scores.safetensors"
FORMAT_VERSION = 1


class Damaged(Exception):
    """What is wrong with a checkpoint."""


class Progressed(Record):
    """What a checkpoint holds besides tensors. Data order, learning rate and random state follow from the step."""

    step: int
    synced: bool
    """Whether the reference has already been averaged with this step's weights."""
    optimizer_steps: dict[str, int]
    loss_scale: tuple[float, int] | None = None


class Manifest(Record):
    version: int = FORMAT_VERSION
    run: Run
    state: Progressed
    ranks: int
    parts: list[list[str]]
    """The tensors in each of a rank's files. A file holds that rank's slice of each."""
    checksums: dict[str, int]


def part_name(rank: int, part: int) -> str:
    return f"rank-{rank:05}-{part:04}.safetensors"


def folder_name(step: int) -> str:
    return f"step-{step:08}"


def stored_checkpoints(destination: Path) -> list[Path]:
    """The newest first."""
    found = (it for it in (destination / CHECKPOINTS).glob("step-*") if re.fullmatch(r"step-\d+", it.name))
    return sorted(found, key=lambda it: int(it.name[5:]), reverse=True)


def read_manifest(folder: Path) -> Manifest:
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
        refuse_newer(folder, stored["version"], FORMAT_VERSION)
        return Manifest.model_validate(stored)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        raise Damaged(f"{MANIFEST} is missing or cannot be read") from None


def checksum(file: Path) -> int:
    value = 0
    with file.open("rb") as stream:
        while chunk := stream.read(2**23):
            value = zlib.crc32(chunk, value)
            pulse.tick("a checksum")
    return value
