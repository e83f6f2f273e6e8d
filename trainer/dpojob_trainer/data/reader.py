"""Reads a source's rows in batches, and counts each one as used or dropped."""

import functools
import itertools
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from dpojob_api.spec.judge_roles import JudgeRole
from dpojob_api.spec.online import Judge
from dpojob_api.spec.spec import Spec
from dpojob_trainer.data.budget import OverBudget, within_budget
from dpojob_trainer.data.errors import Drop, DroppedRow, RowError, bad_data, quoted
from dpojob_trainer.data.example import Kind
from dpojob_trainer.data.forest import Forest, Root
from dpojob_trainer.data.formats.columns import is_known
from dpojob_trainer.data.formats.detect import FormatDetector
from dpojob_trainer.data.formats.detect_single import SingleDetector
from dpojob_trainer.data.formats.filters import apply_filters
from dpojob_trainer.data.formats.labels import as_number
from dpojob_trainer.data.formats.messages import Template
from dpojob_trainer.data.formats.pairing import Grading
from dpojob_trainer.data.formats.single import losses_for_one_answer
from dpojob_trainer.data.judge_row import ground_truth, reads_every_column
from dpojob_trainer.data.limits import measure
from dpojob_trainer.data.readers.files import read_rows, reading
from dpojob_trainer.data.row import Row, is_blank
from dpojob_trainer.data.sources.origin import Origin
from dpojob_trainer.data.text_example import DatasetFormat, TextExample
from dpojob_trainer.reporting.log_lines import duration
from dpojob_trainer.runtime import heartbeat

_BATCH_ROWS = 128
_BATCH_CHARACTERS = 2**18
PROGRESS_SECONDS = 5.0
_MOST_WEIGHT = 10**9
_MOST_UNUSED, _LONGEST_NAME = 50, 200
# An Arrow file may be one compressed batch, which can only be unpacked whole.
_MEMORY_PER_STORED_BYTE = 8
_OF_A_SOURCE = re.compile(r"data(?=\.columns|\.filters\.)")
_TOO_COSTLY = "Remove very large cells and long runs of blank lines, or save Parquet and Arrow in smaller row groups."


@dataclass(frozen=True)
class Entry:
    """A usable example or prompt, with its row and the row's place in the file."""

    where: str
    number: int
    """Which row of the source it is, from 1."""
    row: Row
    example: TextExample
    weight: float
    root: Root | None


@dataclass
class Tally:
    """The counts and warnings from reading one or more sources.

    `rows` and `layouts` count rows. With `data.pairing: all`, `dropped` counts each of a row's pairs that is left out,
    and counts once a row that is filtered or not read.
    """

    rows: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    layouts: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    """The first of the columns that have a value in a usable row, and that nothing reads."""
    grading: Grading = field(default_factory=Grading)
    has_conversations: bool = False
    kind: Kind | None = None
    """What the rows are read as. The first row decides, where the loss takes more than one kind."""
    tree_numbers: Iterator[int] = field(default_factory=itertools.count)
    has_trees: bool = False


def kind_for(spec: Spec) -> Kind:
    """The kind of rows that the job's loss is for. sft also takes a file of pairs."""
    if spec.online:
        return Kind.PROMPT
    return {"sft": Kind.ANSWER, "kto": Kind.LABELLED}.get(spec.loss.type, Kind.PAIR)


def _weight(row: Row, name: str | None, *, is_optional: bool) -> float:
    if name is None or (is_optional and name not in row):
        return 1
    if name not in row:
        raise row.missing(name, "data.columns.weight")
    weight = as_number(value := row.take(name))
    if weight is None or not 0 <= weight <= _MOST_WEIGHT:
        leave_out = f" To leave out such rows, add {{column: {name}}} to data.filters." * is_blank(value)
        raise RowError(f'"{name}" must be a weight from 0 to {_MOST_WEIGHT:,}, and is {quoted(value)}.{leave_out}')
    if weight < 1 / _MOST_WEIGHT**2:
        raise DroppedRow(Drop.ZERO_WEIGHT)
    return weight


def _as_a_whole_table(value: Any) -> str | None:
    """A better error message for an unusable row, if it seems to hold a whole table."""
    cells = list(value.values()) if isinstance(value, dict) else []
    by_index = cells and all(isinstance(cell, dict) and cell and all(map(str.isdigit, cell)) for cell in cells)
    if by_index or (cells and isinstance(value.get("data", value.get("instances")), list) and len(cells) <= 3):
        return 'this object holds a whole table. Save an object for each row, as with pandas\' orient="records".'
    return None


class Reader:
    """Filters a source's rows and detects their format, within a budget of memory and time.

    `text_stays_plain` is for runs that began when TRL's formats were read just as TRL reads them: text gets no template
    by default, no other column joins the prompt, and empty rows are kept.
    """

    def __init__(
        self, spec: Spec, origin: Origin, template: Template, tally: Tally, *, text_stays_plain: bool = False
    ) -> None:
        self._spec, self._origin, self._tally = spec, origin, tally
        self._data = data = spec.data.for_file(origin.field)
        if spec.data.mix and not origin.is_eval:
            # Each source of a mix may number its labels in its own way.
            tally.grading.label_numbers = {}
        self._detector = FormatDetector(data, template, self._objects, tally.grading, as_trl=text_stays_plain)
        self._singles = SingleDetector(data, template, self._objects, tally.grading, as_trl=text_stays_plain)
        self.forest = Forest(tally.tree_numbers, joins_rows=data.pairing == "all" and not spec.online)
        self._place = origin.source
        self._first: dict[DatasetFormat, str] = {}
        """The place of the first row in each format."""
        self._template, self._judges = template, spec.judges()

    def _values(self) -> Iterator[tuple[str, Any]]:
        for name, path in self._origin.files.items():
            self._place = name
            for where, value in read_rows(path, name, functools.partial(is_known, self._data)):
                heartbeat.tick("the data")
                self._place = where
                yield where, value

    def _objects(self) -> Iterator[Row]:
        return (Row(value) for _, value in self._values() if isinstance(value, dict))

    def _take_for_judge(self, role: JudgeRole, judge: Judge, row: Row, example: TextExample) -> None:
        """Notes the columns that a judge reads as used, and checks that the row has those that it needs."""
        if judge.similarity:
            row.take(name := judge.similarity.column)
            # Beside data.eval, a judge that only watches sees training rows only to make up its number of prompts.
            is_needed = role.trains or self._origin.is_eval or not self._spec.data.eval
            if is_needed and ground_truth(row, name, example, self._template) is None:
                if name not in row:
                    raise row.missing(name, f"{role.field}.similarity.column")
                problem = f"must be text, or messages with the assistant's answer, and is {quoted(row.get(name))}"
                raise RowError(f'for {role.field}, "{name}" {problem}. {row.found()}')
        if reads_every_column(judge):
            for name in row.values.keys() - map(row.key, example.prompt_columns):
                row.put_back(name)
                row.take(name)

    def _kind(self, row: Row) -> Kind:
        if not self._tally.kind:
            kind, names_one = kind_for(self._spec), self._data.columns and self._data.columns.completion
            has_pairs = kind == Kind.ANSWER and not (names_one or self._data.mix) and self._detector.has_pairs(row)
            self._tally.kind = Kind.PAIR if has_pairs else kind
        return self._tally.kind

    def _outcomes(self, row: Row) -> list[TextExample | Drop]:
        if (kind := self._kind(row)) == Kind.PROMPT:
            return [self._detector.prompt(row)]
        if kind == Kind.PAIR:
            if self._spec.loss.type == "sft" and losses_for_one_answer(row) and not self._detector.has_pairs(row):
                raise RowError(
                    "the row has one answer, and the first training row has a pair. Give every row its answer in the "
                    "same column, and name that in data.columns.completion."
                )
            return self._detector.pairs(row)
        return self._singles.answers(row, is_labelled=kind == Kind.LABELLED)

    def _examples(self, where: str, row: Row) -> list[TextExample | Drop]:
        """What the row gives: its prompt or its examples, and the reason for each that is left out."""
        tally, outcomes = self._tally, self._outcomes(row)
        if example := next((outcome for outcome in outcomes if isinstance(outcome, TextExample)), None):
            for role, judge in self._judges.items():
                self._take_for_judge(role, judge, row, example)
            tally.layouts[example.format.value] += 1
            tally.has_conversations |= not isinstance(example.prompt, str)
            self._first.setdefault(example.format, where)
            for test in self._data.filters or ():
                row.take(test.column)
            for name in row.unused():
                if len(tally.unused_columns) == _MOST_UNUSED:
                    break
                if name[:_LONGEST_NAME] not in tally.unused_columns:
                    tally.unused_columns.append(name[:_LONGEST_NAME])
        return list(outcomes)

    @contextmanager
    def _showing_progress(self) -> Iterator[None]:
        done, start = threading.Event(), time.monotonic()

        def show() -> None:
            interval = PROGRESS_SECONDS
            while not done.wait(interval):
                elapsed = duration(time.monotonic() - start)
                print(f"Reading the data for {elapsed}: at {self._place!r}", file=sys.stderr, flush=True)
                interval = min(2 * interval, 6 * PROGRESS_SECONDS)

        threading.Thread(target=show, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def batches(self, room: Callable[[], int | None]) -> Generator[list[Entry], None, None]:
        """Yields the usable pairs or prompts in batches.

        `room` says how many more are wanted. Rows past that are filtered and counted, but not checked.
        """
        largest = 0
        for name, path in self._origin.files.items():
            with reading(path, name):
                largest = max(largest, path.stat().st_size)
        batches = self._batches(room)
        with self._showing_progress():
            while True:
                try:
                    with within_budget(_MEMORY_PER_STORED_BYTE * largest):
                        batch = next(batches, None)
                except OverBudget as excess:
                    raise bad_data(self._place, f"reading on from here takes {excess}. {_TOO_COSTLY}") from None
                if batch is None:
                    return
                yield batch

    def _batches(self, room: Callable[[], int | None]) -> Iterator[list[Entry]]:
        tally, filters, columns = self._tally, self._data.filters or (), self._data.columns
        unseen, row = {rule.column for rule in filters}, None
        batch: list[Entry] = []
        size = 0
        for number, (where, value) in enumerate(self._values(), 1):
            tally.rows += 1
            try:
                if not isinstance(value, dict):
                    raise RowError(f"a row must be an object with named columns, and is {quoted(value)}.")
                row = Row(value)
                unseen = {column for column in unseen if column not in row}
                apply_filters(row, filters)
                if room() == 0:
                    raise DroppedRow(Drop.OVER_MAX_SAMPLES)
                row_size = measure(value)
                weight = _weight(row, columns.weight if columns else None, is_optional=self._origin.is_eval)
                outcomes = self._examples(where, row)
            except DroppedRow as drop:
                tally.dropped[drop.reason.value] += 1
                continue
            except RowError as error:
                raise bad_data(where, _as_a_whole_table(value) or self._for_this_source(str(error))) from None
            root = self.forest.root_of([outcome for outcome in outcomes if isinstance(outcome, TextExample)])
            for outcome in outcomes:
                if isinstance(outcome, Drop) or room() == 0:
                    tally.dropped[(outcome if isinstance(outcome, Drop) else Drop.OVER_MAX_SAMPLES).value] += 1
                    continue
                batch.append(Entry(where, number, row, outcome, weight, root))
                size += row_size
                # The first row goes alone, so that a template that loops is not tried twice.
                if len(batch) in (_BATCH_ROWS, room()) or size > _BATCH_CHARACTERS or tally.rows == 1:
                    yield batch
                    batch, size = [], 0
        if row is None:
            raise bad_data(self._origin.source, "the file has no rows.")
        if unseen:
            raise bad_data(self._origin.source, str(row.missing(min(unseen), "the column in data.filters")))
        tally.has_trees |= self.forest.has_joined
        if self._first and self._origin.field not in list(self._data.training_files())[:-1]:
            self._refuse_idle_settings(row)
        if batch:
            yield batch
        tally.warnings += self._warnings()

    def _for_this_source(self, problem: str) -> str:
        """Points a remedy at the source's own columns and filters, where it is one of a mix."""
        is_mixed = self._data.mix and not self._origin.is_eval
        return _OF_A_SOURCE.sub(self._origin.field, problem) if is_mixed else problem

    def _refuse_idle_settings(self, row: Row) -> None:
        """Refuses a setting that had no row to apply to. The training data is read first, so it must have one."""
        data, source = self._data, self._origin.source
        pairing = None if data.pairing == "all" and self._tally.has_trees else data.pairing
        if (pairing or data.min_score_gap is not None) and not self._tally.grading.has_scores:
            setting = "data.pairing" if pairing else "data.minScoreGap"
            if self._spec.online:
                raise bad_data(source, f"with online, the model writes the answers. Remove {setting}.")
            if self._tally.kind != Kind.PAIR:
                raise bad_data(source, f"{self._spec.loss.name} takes one answer from a row. Remove {setting}.")
            problem = f"no row has scores or ranks. {row.found()}"
            raise bad_data(source, f"{problem} Remove {setting}, or add score_chosen and score_rejected.")
        if data.chat_template_kwargs and not self._tally.has_conversations:
            raise bad_data(source, "no row goes through the chat template. Remove data.chatTemplateKwargs.")

    def _warnings(self) -> Iterator[str]:
        """The warnings about the whole source."""
        yield from (f"{self._origin.source}: {warning}" for warning in self._detector.warnings + self._singles.warnings)
        if len(self._first) > 1 and (where := self._first.get(DatasetFormat.IMPLICIT_TEXT)):
            problem = "unlike other rows, this has no prompt, and takes the start that both answers share."
            yield f"{where}: {problem} Give it one, or remove it."
        if others := self._origin.passed_over:
            names = ", ".join(others[:5]) + ", ..." * (len(others) > 5)
            problem = f"These files are of another type or in no split, and are not read: {names}."
            yield f"{self._origin.source}: {problem} To read them, name them with a glob."
