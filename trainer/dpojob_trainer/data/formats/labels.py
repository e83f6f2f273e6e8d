"""Two answers, and a label that says which is better."""

import re
from typing import Any

from dpojob_api.spec.data import Columns
from dpojob_trainer.data.errors import Drop, DroppedRow, RowError, quoted
from dpojob_trainer.data.formats.filters import is_one_of
from dpojob_trainer.data.row import Row, as_text, folded

ANSWER = re.compile("((?:response|answer|output|completion|conversation|human_ref)_?)([ab012])")
LABELS = ("label", "labels", "winner", "preferred", "preference", "choice", "better", "better_response_id", "chosen")
_TIE = re.compile("(tie|draw|equal|same|both|neither)([^a-z].*)?")


def two_answers(row: Row) -> list[str] | None:
    """The row's two columns with names such as response_a and response_b, if it has them."""
    names = sorted(name for name in row.spellings if ANSWER.fullmatch(name))
    return names if len(names) == 2 and names[0][:-1] == names[1][:-1] else None


def _label_column(row: Row, columns: Columns) -> str:
    found = [columns.label] if columns.label else [name for name in LABELS if name in row]
    if len(found) > 1:
        raise RowError(f'"{found[0]}" and "{found[1]}" could both be the label. Set data.columns.label.')
    if not found or found[0] not in row:
        raise row.missing(columns.label or "label", "data.columns.label")
    return found[0]


def _names(label: Any, answer: str) -> bool:
    """Whether the label is the column's name, or ends as it does: b and model_b both name response_b."""
    text, name = folded((as_text(label) or "")[:256]).removesuffix(".0"), folded(answer)
    end = re.search(r"(?<=_)[^_]+$|\d+$", name)
    return text == name or bool(end and re.fullmatch(f"([a-z]+_|[a-z]+(?=[0-9]))?{re.escape(end[0])}", text))


def better_first(row: Row, answers: list[str], columns: Columns, filtered: set[str]) -> list[str]:
    """The two answers' columns, with the one that the label prefers first. A tie drops the row."""
    column = _label_column(row, columns)
    label, values = row.get(column), columns.label_values
    # In the Stanford Human Preferences, 1 means A.
    if values is None and (answers, column) == (["human_ref_a", "human_ref_b"], "labels"):
        values = ["1", "0"]
    # A scale from -3 to 3 gives itself away by its other values, unless a filter hides them.
    if values is None and folded(column) in filtered and re.fullmatch(r"[\d.]+", as_text(label) or ""):
        raise RowError(f'"{column}" is filtered, so its numbers may be a scale. Set data.columns.labelValues.')
    wins = [is_one_of(label, [value]) for value in values] if values else [_names(label, answer) for answer in answers]
    if wins[0] != wins[1]:
        return answers if wins[0] else answers[::-1]
    if isinstance(label, str) and _TIE.fullmatch(label.strip().lower()):
        raise DroppedRow(Drop.TIE)
    raise RowError(
        f'"{column}" is {quoted(label)}, which names neither "{answers[0]}" nor "{answers[1]}". Set '
        "data.columns.labelValues to the label of each, and leave out other rows with data.filters."
    )
