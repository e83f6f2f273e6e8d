"""Which of a row's columns hold the prompt and the answers: those of `data.columns`, or those with a known name."""

from dpojob_api.spec.data import Columns, Data
from dpojob_trainer.data.formats import labels
from dpojob_trainer.data.row import Row, folded
from dpojob_trainer.data.text_example import DatasetFormat

# The first of these that a row has is its prompt.
PROMPTS = {
    "prompt": DatasetFormat.TEXT,
    "conversations": DatasetFormat.SHAREGPT,
    "messages": DatasetFormat.MESSAGES,
    "instruction": DatasetFormat.ALPACA,
    "question": DatasetFormat.ORCA,
    "query": DatasetFormat.ORCA,
    "input": DatasetFormat.ORCA,
    "context": DatasetFormat.ORCA,
    "history": DatasetFormat.ORCA,
}
_ANSWERS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
)
_NAMES = {*PROMPTS, "system", *labels.LABELS, *(name for pair in _ANSWERS for name in pair)}


def is_known(data: Data, name: str) -> bool:
    """Whether a cell with this folded text would be a column's name."""
    given = [it.column for it in data.filters or ()]
    if it := data.columns:
        given += filter(None, (it.prompt, it.input, it.system, it.chosen, it.rejected, it.label, *(it.answers or ())))
    return name in _NAMES or name in map(folded, given) or bool(labels.ANSWER.fullmatch(name))


def answer_columns(row: Row, columns: Columns) -> tuple[list[str], bool]:
    """Their names, and whether a label must order them. The row may lack them."""
    if columns.chosen or columns.rejected:
        return [columns.chosen or "chosen", columns.rejected or "rejected"], False
    if columns.answers:
        return columns.answers, True
    if columns.label or columns.label_values:
        return labels.two_answers(row) or ["response_a", "response_b"], True
    has = row.spellings
    if named := [list(it) for it in _ANSWERS if it[0] in has and it[1] in has]:
        return next((it for it in named if row.get(it[0]) is not None), named[0]), False
    if answers := labels.two_answers(row):
        return answers, True
    return list(next((it for it in _ANSWERS if it[0] in has or it[1] in has), _ANSWERS[0])), False


def prompt_column(row: Row, columns: Columns) -> str | None:
    for setting in ("prompt", "input", "system"):
        if (name := getattr(columns, setting)) and name not in row:
            raise row.missing(name, f"data.columns.{setting}")
    if columns.prompt:
        return columns.prompt
    if row.get("prompt") is not None:
        return "prompt"
    present = [it for it in PROMPTS if it in row.spellings and it != columns.input]
    return next((it for it in present if row.has_value(it)), present[0] if present else None)
