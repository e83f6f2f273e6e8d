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
    given = [test.column for test in data.filters or ()]
    if columns := data.columns:
        given += filter(
            None,
            (
                columns.prompt,
                columns.input,
                columns.system,
                columns.chosen,
                columns.rejected,
                columns.label,
                *(columns.answers or ()),
            ),
        )
    return name in _NAMES or name in map(folded, given) or bool(labels.ANSWER.fullmatch(name))


def answer_columns(row: Row, columns: Columns) -> tuple[list[str], bool]:
    """The names of the two answers' columns, and whether a label must order them. The row may lack them."""
    if columns.chosen or columns.rejected:
        return [columns.chosen or "chosen", columns.rejected or "rejected"], False
    if columns.answers:
        return columns.answers, True
    if columns.label or columns.label_values:
        return labels.two_answers(row) or ["response_a", "response_b"], True
    has = row.spellings
    if named := [list(pair) for pair in _ANSWERS if pair[0] in has and pair[1] in has]:
        return next((pair for pair in named if row.get(pair[0]) is not None), named[0]), False
    if answers := labels.two_answers(row):
        return answers, True
    return list(next((pair for pair in _ANSWERS if pair[0] in has or pair[1] in has), _ANSWERS[0])), False


def prompt_column(row: Row, columns: Columns) -> str | None:
    for setting in ("prompt", "input", "system"):
        if (name := getattr(columns, setting)) and name not in row:
            raise row.missing(name, f"data.columns.{setting}")
    if columns.prompt:
        return columns.prompt
    if row.get("prompt") is not None:
        return "prompt"
    present = [name for name in PROMPTS if name in row.spellings and name != columns.input]
    return next((name for name in present if row.has_value(name)), present[0] if present else None)
