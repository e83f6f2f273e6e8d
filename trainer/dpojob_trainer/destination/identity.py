"""`run.json`: which run a destination holds, and how far it has come."""

import json
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any, Literal

from pydantic import Field

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.schema import Json, Record
from dpojob_api.spec.data import SPLIT_SEED
from dpojob_api.spec.judge_roles import REWARD_MODELS
from dpojob_api.status.failures import JobError, Reason
from dpojob_api.status.status import TrainingStatus
from dpojob_trainer.destination import claim, version1
from dpojob_trainer.destination.fingerprint import (
    OPTIONAL_SECTIONS,
    RESUME_FROM,
    UNREADABLE,
    content_of,
    held_out_of,
    identifying_locations,
    settings_of,
)
from dpojob_trainer.destination.preparation import EARLIER, Preparation, start_time
from dpojob_trainer.storage.folder import Folder
from dpojob_trainer.storage.reward_base import with_reward_base

RUN_FILE = "run.json"
FORMAT_VERSION = 3
POLICY_FIELDS = ("model.source", "model.adapter", "model.chatTemplateFrom")
MODEL_FIELDS = (*POLICY_FIELDS, "reference.source")
FIXED_BY_A_CHECKPOINT = {
    *MODEL_FIELDS,
    *("model", "model.revision", "model.quantization", "model.trustRemoteCode"),
    *("reference", "reference.sync", "lisa", "training.optimizer"),
    *("lora", "lora.rank", "lora.alpha", "lora.rsLora", "lora.targetModules", "lora.modulesToSave"),
}
"""The fields that give a checkpoint's tensors their meaning. `training.resumeFrom` allows any other to differ."""

_SHOWN, _SHOWN_CHARACTERS = 6, 60


def of_training_data(by_field: Mapping[str, str]) -> dict[str, str]:
    """Those of a run's contents or commits that are of the sources that it trains on."""
    return {field: value for field, value in by_field.items() if field.startswith(("data.train.", "data.mix["))}


class Origin(Record):
    """Where a run with `training.resumeFrom` began."""

    step: int
    epochs_start: int
    """The step after which its first epoch began."""
    weights: str | None = None
    """A digest of the weights that it began with."""


class Collapse(Record):
    """Where a run ended as Degenerated."""

    step: int
    sound_step: int | None = None
    """The last sound step that has a checkpoint."""


class Export(Record):
    """How the run was last exported."""

    dtype: str
    held_out: str | None = None
    checksums: dict[str, int] = Field(default={})
    """By the files' paths in the destination."""


class Arrived(Record):
    """A file of the export that the Hub's storage has taken."""

    checksum: int | None = None
    size: int
    sha256: str


class UploadRecord(Record):
    """What the run has sent to one repository on the Hub."""

    arrived: dict[str, Arrived] = Field(default={})
    """By the files' paths in the repository."""
    committed: list[tuple[str, str]] = Field(default=[])
    """The path and hash of each file that it has ever set out to commit. Any other file there is someone else's."""


class Run(Record):
    """The content of `run.json`."""

    version: int = FORMAT_VERSION
    settings: Json
    """By field, all that decides the result."""
    contents: dict[str, str]
    """By field, a digest of what each location holds."""
    unknown: list[str] = Field(default=[], exclude=True)
    """The sections of a migrated run that are known only to differ from the job's."""
    is_migrated: bool = Field(default=False, exclude=True)
    """Whether it was read from an earlier format."""
    held_out: str | None = None
    """A digest of `data.eval`, which may change."""
    commits: dict[str, str] = Field(default={})
    """By field, the Hub commits that the first attempt took."""
    start_rounding: Literal["stochastic", "nearest"] = "stochastic"
    """How `model.adapter` is rounded where it is merged into a 16-bit starting model."""
    lora_targets: Literal["dpojob", "peft"] = "peft"
    """Whose rules choose what a new adapter goes on. A run that does not say began with PEFT's."""
    preparation: Preparation = Preparation()
    trained_on: dict[str, str] = Field(default={})
    """By the digest of each training source of this run and of those before it, which of its rows they trained on.

    See `checkpoints/continuity.py`.
    """
    origin: Origin | None = None
    tracker_id: str | None = None
    """With training.reportTo, the name of the run there."""
    has_checkpoint: bool = False
    """Whether it has ever saved one."""
    collapse: Collapse | None = None
    export: Export | None = None
    finished: TrainingStatus | None = None
    uploads: dict[str, UploadRecord] | None = None
    """By the repository's name, in lower case as the Hub compares it."""

    @property
    def split_seed(self) -> int:
        recorded = self.preparation.split_seed
        return int(self.settings["training.seed"]) if recorded is None else recorded

    def upload_to(self, repo: str) -> UploadRecord:
        return (self.uploads or {}).get(repo.lower(), UploadRecord())

    def with_upload(self, repo: str, record: UploadRecord) -> "Run":
        return self.model_copy(update={"uploads": (self.uploads or {}) | {repo.lower(): record}})

    def differences(self, new: "Run") -> dict[str, str]:
        """By field, how `new` differs from this run, in words."""
        found = dict.fromkeys(self.unknown, "was otherwise, and the run's format kept only a digest of the section")
        # By the earlier rules it made no difference whether the default length was written out.
        unset = {"data.maxLength": self.preparation.default_max_length} if self.preparation.by_earlier_rules else {}
        for field in sorted(self.settings.keys() | new.settings.keys()):
            before, after = (run.settings.get(field, unset.get(field)) for run in (self, new))
            # Once a whole method differs, its fields add nothing.
            if before != after and not any(field.startswith(f"{name}.") for name in found.keys() & OPTIONAL_SECTIONS):
                found[field] = _change(before, after, is_section=field in OPTIONAL_SECTIONS)
        for field in sorted(self.contents.keys() | new.contents.keys()):
            before, after = self.contents.get(field), new.contents.get(field)
            # A run that has its own checkpoints no longer needs the one that it began with.
            if before != after and not (field == RESUME_FROM and before and after == UNREADABLE):
                found[field] = f"was {_content(before)}, and is now {_content(after)}"
        return found


def _change(before: Any, after: Any, *, is_section: bool) -> str:
    texts = ["unset" if value is None else "set" if is_section else json.dumps(value) for value in (before, after)]
    # Long values, such as templates, are shown from just before their first difference.
    shared = sum(1 for _ in takewhile(bool, map(str.__eq__, *texts)))
    start = max(0, shared - 20) if max(map(len, texts)) > _SHOWN_CHARACTERS else 0
    end = start + _SHOWN_CHARACTERS
    old, new = ("..." * (start > 0) + text[start:end] + "..." * (len(text) > end) for text in texts)
    return f"was {old}, and is now {new}"


def _content(digest: str | None) -> str:
    if digest is None or digest == UNREADABLE:
        return "missing or unreadable" if digest else "unset"
    return f"{digest} on the Hub" if "/" in digest else f"content with the digest {digest[:8]}"


def describe(differences: dict[str, str]) -> str:
    lines = [f"{field} {change}" for field, change in differences.items()]
    return "; ".join(lines[:_SHOWN] + [f"and {len(lines) - _SHOWN} more"] * (len(lines) > _SHOWN))


def refuse_newer(path: str, version: Any, known: int) -> None:
    if isinstance(version, int) and version > known:
        message = f"{path} has format version {version}, and this trainer knows {known}. Use a newer trainer."
        raise JobError(Reason.DESTINATION_IN_USE, message)


def parse_run(stored: Json, job: JobConfig) -> Run:
    """The stored run, in today's format."""
    version = stored["version"]
    migrated = {"version": FORMAT_VERSION, "preparation": EARLIER, "is_migrated": True} if version < 3 else {}
    return Run.model_validate((version1.migrate(stored, job) if version == 1 else stored) | migrated)


def read_run(job: JobConfig, destination: Folder) -> Run | None:
    try:
        stored = json.loads(destination.read(RUN_FILE))
        refuse_newer(f"{destination}/{RUN_FILE}", stored["version"], FORMAT_VERSION)
        run = parse_run(stored, job)
        if not run.preparation.time:
            run = run.model_copy(update={"preparation": run.preparation.dated(start_time(destination))})
        # Version 1 did not record it, and in a bucket a checkpoint that has lost its manifest looks unfinished.
        if stored["version"] == 1 and any(name.startswith("step-") for name in (destination / "checkpoints").names()):
            return run.model_copy(update={"has_checkpoint": True})
        return run
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def current_run(job: JobConfig) -> Run:
    """Reads `run.json`. Call it only once the supervisor has found the destination to be this run's."""
    if (found := read_run(job, claim.destination(job))) is None:
        raise RuntimeError("run.json has gone from the destination")
    return found


def write_run(job: JobConfig, run: Run) -> None:
    claim.destination(job).write(RUN_FILE, (json.dumps(run.to_json(), indent=2) + "\n").encode(), durable=True)


def identify(job: JobConfig, only: Iterable[str] | None = None) -> Run:
    """The run that the job describes. `only` names the locations to read, in place of all."""
    fields = set(identifying_locations(job))
    fields = fields if only is None else fields & set(only)
    locations = with_reward_base(job, {field: job.spec.locations()[field] for field in sorted(fields)})
    contents = {field: content_of(job, field, location) for field, location in locations.items()}
    held_out = held_out_of(job, contents.pop("data.eval.source", None))
    today = Preparation(split_seed=SPLIT_SEED)
    return Run(
        settings=settings_of(job), contents=contents, held_out=held_out, lora_targets="dpojob", preparation=today
    )


def check_models_unchanged(job: JobConfig, run: Run) -> None:
    """Raises if the models' files are no longer those that identify the run. Call it once they are loaded."""
    models = {
        field: place for field, place in identifying_locations(job).items() if field in (*MODEL_FIELDS, *REWARD_MODELS)
    }
    for field, location in with_reward_base(job, models).items():
        if field in run.contents and content_of(job, field, location) != run.contents[field]:
            message = f"{field}: {location} changed while the job was loading it."
            raise JobError(Reason.BAD_MODEL, f"{message} Let whatever writes there finish, and run the job again.")
