"""Reads what a report needs from a destination, whichever release wrote it and however its run ended."""

import heapq
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import ValidationError

from dpojob_api.schema import Json, Record
from dpojob_api.spec.loss import pairs_need_reference
from dpojob_api.status.status import AnswerMetrics, Metrics, Phase, Status, TrainingStatus
from dpojob_trainer.destination.identity import FORMAT_VERSION, RUN_FILE, refuse_newer
from dpojob_trainer.destination.preparation import STATUS_FILE
from dpojob_trainer.reporting.records import ANSWERS, ANSWERS_FILE, EVALUATION_FILE, AnswerLine, ExampleLine
from dpojob_trainer.storage.folder import Folder

_R = TypeVar("_R", bound=Record)
_WORST_PAIRS = 10
# Beyond this a number is as good as infinite, and no axis could show it.
_LARGEST = 1e30


class NoRun(Exception):
    """The folder is not a run's destination."""


@dataclass(frozen=True)
class Pair:
    """The figures of one held-out pair."""

    row: int
    margin: float
    length_gap: int
    """The chosen answer's tokens minus the rejected one's."""


@dataclass
class StoredRun:
    """One run, as its destination holds it."""

    name: str
    status: Status
    identity: Json
    """The content of `run.json`."""
    series: dict[tuple[str, str], dict[int, float]] = field(default_factory=dict)
    """By split and metric, the value at each step."""
    evaluations: dict[int, Metrics] = field(default_factory=dict)
    checks: dict[int, AnswerMetrics] = field(default_factory=dict)
    last_step: int = 0
    answers: list[AnswerLine] = field(default_factory=list)
    """Those of `check_step`."""
    pairs_step: int | None = None
    pairs: list[Pair] = field(default_factory=list)
    chosen_lengths: list[int] = field(default_factory=list)
    """The tokens of each held-out answer that the model was to learn toward."""
    worst_pairs: list[tuple[Pair, ExampleLine]] = field(default_factory=list)

    @property
    def training(self) -> TrainingStatus:
        return self.status.training or TrainingStatus()

    def section(self, name: str) -> Json:
        """A part of `run.json`. It is empty if the run's release wrote none."""
        return _mapping(self.identity.get(name))

    @property
    def settings(self) -> Json:
        return self.section("settings")

    @property
    def has_reference(self) -> bool:
        """Whether a reward is a gain over a reference. Otherwise it is the model's own likelihood."""
        return pairs_need_reference((self.training.objective or "dpo").split("+"))

    @property
    def has_finished(self) -> bool:
        return self.status.phase == Phase.SUCCEEDED

    @property
    def held_out(self) -> int:
        """How many held-out pairs it has, or online, prompts. 0 if that is not known."""
        return self.training.data.eval if self.training.data else len(self.pairs)

    @property
    def best_step(self) -> int | None:
        """The step that `output.best` has picked, unless the job failed before it exported that."""
        return None if self.status.phase == Phase.FAILED and not self.training.model else self.training.best_step

    def _judged(self, steps: list[int]) -> int | None:
        last = self.last_step if self.best_step is None else self.best_step
        return max((step for step in steps if 0 < step <= last), default=None)

    @property
    def evaluation_step(self) -> int | None:
        """The step of the evaluation that the verdict rests on. Step 0 is the starting model, and never that."""
        return self._judged(list(self.evaluations))

    @property
    def check_step(self) -> int | None:
        """The step of the answers that the verdict rests on."""
        return self._judged(list(self.checks))


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST


def _parse(content: bytes) -> Json:
    """The JSON object, or an empty one if a crash has cut it short."""
    try:
        return _mapping(json.loads(content.decode(errors="replace")))
    except (ValueError, RecursionError):
        return {}


def _record(kind: type[_R], fields: Any) -> _R | None:
    try:
        return kind.model_validate(fields)
    except ValidationError:
        return None


def _content(folder: Folder, name: str) -> bytes:
    # In one read: a running job may replace the file between two.
    try:
        return folder.read(name)
    except (FileNotFoundError, NotADirectoryError):
        return b""


def _lines(folder: Folder, name: str) -> Iterator[Json]:
    for line in map(_parse, _content(folder, name).splitlines()):
        if type(line.get("step")) is int and _is_number(line["step"]):
            yield line


def _read_metrics(run: StoredRun, folder: Folder) -> None:
    # A run that has lost its held-out rows keeps its old evaluations, which say nothing of today's weights.
    evaluates = not run.training.data or run.training.data.eval > 0
    for line in _lines(folder, "metrics.jsonl"):
        step, split = line.pop("step"), str(line.get("split"))
        numbers = {name: value for name, value in line.items() if _is_number(value)}
        run.last_step = max(run.last_step, step)
        for name, value in numbers.items():
            run.series.setdefault((split, name), {})[step] = value
        if split == "eval" and evaluates and (evaluation := _record(Metrics, numbers)):
            run.evaluations[step] = evaluation
        if split == ANSWERS and (check := _record(AnswerMetrics, numbers | {"collapse": line.get("collapse")})):
            run.checks[step] = check


def _read_answers(run: StoredRun, folder: Folder) -> None:
    if (step := run.check_step) is not None:
        lines = (_record(AnswerLine, line) for line in _lines(folder, ANSWERS_FILE) if line["step"] == step)
        run.answers = [line for line in lines if line]


def _read_pairs(run: StoredRun, folder: Folder) -> None:
    with_text: list[tuple[Pair, ExampleLine]] = []
    for fields in _lines(folder, EVALUATION_FILE):
        # After a restart, the file may be of a step that has been rewound.
        if not (fields["step"] and fields["step"] in run.evaluations and (line := _record(ExampleLine, fields))):
            continue
        if line.length_chosen and _is_number(line.length_chosen):
            run.chosen_lengths.append(line.length_chosen)
        if line.reward_chosen is None or line.reward_rejected is None:
            continue
        if line.length_chosen is None or line.length_rejected is None:
            continue
        gap = line.length_chosen - line.length_rejected
        pair = Pair(line.row, line.reward_chosen - line.reward_rejected, gap)
        if all(map(_is_number, (pair.margin, pair.length_gap))):
            run.pairs_step = line.step
            run.pairs.append(pair)
            with_text += [(pair, line)] * (line.chosen is not None)
    run.worst_pairs = heapq.nsmallest(_WORST_PAIRS, with_text, key=lambda entry: entry[0].margin)


def _stored_status(folder: Folder, identity: Json) -> Status:
    if (status := _record(Status, _parse(_content(folder, STATUS_FILE)))) and status.phase:
        return status
    finished = _record(TrainingStatus, identity.get("finished"))
    return Status(phase=Phase.SUCCEEDED if finished else None, training=finished)


def read(folder: Folder, name: str, status: Status | None = None) -> StoredRun:
    """Reads a run. `status` takes the place of `status.json`, for a job that has yet to write its last."""
    identity = _parse(_content(folder, RUN_FILE))
    if "version" not in identity:
        raise NoRun
    refuse_newer(f"{folder}/{RUN_FILE}", identity["version"], FORMAT_VERSION)
    run = StoredRun(name, status or _stored_status(folder, identity), identity)
    # Until a new run has begun to train, the files may be those of an earlier one that left no checkpoint.
    if run.status.phase and run.training.step is None and identity.get("hasCheckpoint") is False:
        return run
    _read_metrics(run, folder)
    _read_answers(run, folder)
    _read_pairs(run, folder)
    return run
