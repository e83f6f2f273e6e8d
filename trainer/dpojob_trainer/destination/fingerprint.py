"""What decides a run's result: its settings by field, and a digest of what each of its locations holds."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dpojob_api.lifecycle.changes import WHILE_SUSPENDED
from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.schema import Json
from dpojob_api.spec.judge_roles import in_each_judge, only_watches
from dpojob_api.spec.locations import hub_id_of, is_s3, is_template_file
from dpojob_trainer.runtime.diagnosis import is_about_the_file
from dpojob_trainer.storage.digest import data_digest, file_digest
from dpojob_trainer.storage.locate import read_only_folder
from dpojob_trainer.storage.s3_listing import (
    MODEL_FILES,
    NAMED_TEMPLATES,
    list_location,
    list_model,
    with_named_templates,
)

UNREADABLE = "unreadable"
RESUME_FROM = "training.resumeFrom"
OPTIONAL_SECTIONS = ("lora", "lisa", "online", "reference.sync", "output.best")
"""Each turns a method on, and is recorded as true beside its own fields."""

_SAMPLES, _SAMPLE_BYTES = 256, 4096
_HOW_THE_JUDGE_IS_REACHED = (
    "online.judge.python.configMap",
    *(f"online.judge.http.{name}" for name in ("url", "apiKeySecret", "timeoutSeconds", "retries", "concurrency")),
)
_LEFT_OUT = {*WHILE_SUSPENDED, *_HOW_THE_JUDGE_IS_REACHED, "output", "runPolicy"}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _by_field(section: Json, prefix: str, left_out: set[str]) -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if (field := prefix + name) in left_out:
            continue
        if field == "online.judge.http.parameters":
            # They may hold a key.
            yield field, digest(value)
        elif isinstance(value, dict):
            yield from [(field, True)] * (field in OPTIONAL_SECTIONS)
            yield from _by_field(value, f"{field}.", left_out)
        else:
            yield field, value


def settings_of(job: JobConfig) -> Json:
    """The settings that decide the result, by field. Unset fields are left out.

    Defaults are included, so that a run can keep its own when a release changes one.
    """
    spec = job.spec
    # Locations count by what they hold, so that a run can move.
    settings = dict(_by_field(spec.to_json(), "", _LEFT_OUT | spec.locations().keys()))
    for field, file in spec.data.training_files().items() if settings.pop("data.mix", None) else ():
        settings |= _by_field(file.to_json(), f"{field}.", {f"{field}.source"})
    if spec.output.best:
        settings |= _by_field({"best": spec.output.best.to_json()}, "output.", set())
    settings["training.learningRate"] = job.resolved.learning_rate
    if job.resolved.epochs:
        settings["training.epochs"] = job.resolved.epochs
    if spec.online and (python := spec.online.judge.python):
        settings["online.judge.python.name"] = python.name
    if spec.lora and (spec.model.adapter or not spec.lora.rs_lora):
        settings.pop("lora.rsLora", None)
    if spec.lora and spec.model.adapter:
        # The adapter has its own shape.
        for name in ("rank", "alpha", "targetModules", "modulesToSave"):
            del settings[f"lora.{name}"]
    return settings


def identifying_locations(job: JobConfig) -> dict[str, str]:
    """By field, the locations that `run.json` keeps a digest of."""
    locations = job.spec.locations().items()
    return {field: place for field, place in locations if field != "output.destination" and not only_watches(field)}


def _sampled(file: Path) -> str:
    """A digest of a file's size and of samples from all through it.

    Reading all of a large model would double its load time, and training changes nearly every part of a file.
    """
    size = file.stat().st_size
    samples = hashlib.sha256(str(size).encode())
    with file.open("rb", buffering=0) as stream:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            stream.seek(start)
            samples.update(stream.read(_SAMPLE_BYTES))
    return samples.hexdigest()


def _template_digest(job: JobConfig, location: str) -> str:
    """A digest of `model.chatTemplateFrom`: the file, or the model's files with its named templates."""
    if is_s3(location):
        if is_template_file(location):
            return list_location(job, location).digest()
        return with_named_templates(list_model(job, location)).digest()
    if not (path := job.path(location)).is_dir():
        return file_digest(path)
    files = [*path.iterdir(), *path.glob(f"{NAMED_TEMPLATES}/*")]
    wanted = [file for file in files if file.suffix in MODEL_FILES and file.is_file()]
    return digest({str(file.relative_to(path)): _sampled(file) for file in wanted})


def content_of(job: JobConfig, field: str, location: str) -> str:
    """A digest of what a location holds, or else its Hub id, or else UNREADABLE."""
    try:
        if field == RESUME_FROM:
            return hashlib.sha256(read_only_folder(job, location).read("checkpoint.json")).hexdigest()[:32]
        if field == "model.chatTemplateFrom":
            return _template_digest(job, location)
        if is_s3(location):
            is_model = not field.startswith(("data.", *in_each_judge("python")))
            return (list_model(job, location) if is_model else list_location(job, location).only_data()).digest()
        if field.startswith("data."):
            return data_digest(job, location)
        if not (path := job.path(location)).is_dir():
            return file_digest(path)
        files = [file for file in path.iterdir() if file.suffix in MODEL_FILES and file.is_file()]
        return digest({file.name: _sampled(file) for file in files})
    except OSError as error:
        if not is_about_the_file(error):
            raise
        # It is on the Hub, or the ranks will say what is wrong with it.
        return (field != RESUME_FROM and hub_id_of(location)) or UNREADABLE


def held_out_of(job: JobConfig, content: str | None) -> str | None:
    """A digest of `data.eval`, given that of its files."""
    file = job.spec.data.eval
    return digest([file.model_dump(exclude={"source"}, exclude_none=True), content]) if file else None
