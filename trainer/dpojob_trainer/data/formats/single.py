"""Rows with one answer, for SFT and KTO: where that answer is, and what its label says."""

from typing import Any

from dpojob_api.spec.data import Columns
from dpojob_trainer.data.errors import Drop, DroppedRow, RowError, quoted
from dpojob_trainer.data.formats.cells import decoded_if_possible
from dpojob_trainer.data.formats.columns import COMPLETIONS, CONVERSATIONS, DOCUMENT, VERDICTS, header, named_in
from dpojob_trainer.data.formats.filters import is_one_of
from dpojob_trainer.data.formats.messages import Messages, awaits_an_answer
from dpojob_trainer.data.row import Row, as_text, folded, is_blank

_GOOD = ("true", "1", "+1", "yes", "good", "up", "thumbs_up", "like", "positive", "desirable", "chosen", "👍")
_BAD = ("false", "0", "-1", "no", "bad", "down", "thumbs_down", "dislike", "negative", "undesirable", "rejected", "👎")


def _has_its_answer(row: Row, name: str) -> bool:
    messages = decoded_if_possible(row.get(name))
    last = messages[-1] if isinstance(messages, list) and messages else None
    return isinstance(last, dict) and not awaits_an_answer(last)


def whole_conversation(row: Row) -> str | None:
    """The column with a conversation that has its answer, if there is one."""
    names = (name for name in header(row.names).prompts if name in CONVERSATIONS)
    return next((name for name in names if _has_its_answer(row, name)), None)


def completion_column(row: Row, columns: Columns) -> str | None:
    """The column with the row's one answer, if it has a column of its own."""
    if name := columns.completion:
        if name not in row:
            raise row.missing(name, "data.columns.completion")
        return name
    # Beside a conversation that has its answer, a column such as "answer" is only a reference.
    if not columns.prompt and whole_conversation(row):
        return None
    present = [name for name in COMPLETIONS if name in row.spellings and name not in named_in(columns)]
    if len(filled := [name for name in present if row.has_value(name)]) > 1:
        first, second = (row.key(name) for name in filled[:2])
        raise RowError(f'"{first}" and "{second}" could both be the answer. Set data.columns.completion to one.')
    return next(iter(filled or present), None)


def _verdict(value: Any) -> bool | None:
    text = str(value) if isinstance(value, bool) else as_text(value) or ""
    word = text.strip().removesuffix(".0")
    return next((is_good for is_good, words in ((True, _GOOD), (False, _BAD)) if {word, folded(word)} & {*words}), None)


def _label_column(row: Row, columns: Columns) -> str | None:
    return columns.label or next((name for name in VERDICTS if name in row.spellings), None)


def is_desirable(row: Row, columns: Columns) -> bool:
    """Whether the row's label calls its answer good."""
    if (name := _label_column(row, columns)) is None:
        raise RowError(
            f"kto needs a label that says whether the answer is good, and the row has none. {row.found()} "
            "Set data.columns.label to it. For answers that are all good, set loss.type to sft."
        )
    if name not in row:
        raise row.missing(name, "data.columns.label")
    if is_blank(value := row.take(name)):
        raise DroppedRow(Drop.NO_LABEL)
    if values := columns.label_values:
        if not is_one_of(value, values):
            raise DroppedRow(Drop.NO_LABEL)
        return is_one_of(value, values[:1])
    if (verdict := _verdict(value)) is None:
        raise RowError(
            f'"{name}" is {quoted(value)}, which is neither true nor false. Set data.columns.labelValues to the value '
            "of a good answer and that of a bad one."
        )
    return verdict


def refuse_bad_answer(row: Row, columns: Columns) -> None:
    """Keeps SFT from learning an answer that is labelled bad. In a named column, the answer is taken as meant."""
    if columns.label or columns.label_values:
        raise RowError("sft reads no label. Set loss.type to kto, or remove data.columns.label and labelValues.")
    name = _label_column(row, columns)
    if name and not columns.completion and _verdict(row.get(name)) is False:
        raise RowError(
            f'"{name}" is {quoted(row.get(name))}, and sft would teach this answer all the same. For answers that are '
            "labelled good or bad, set loss.type to kto, or keep the good ones with data.filters. If the column means "
            "something else, name the answer's column in data.columns.completion, or remove the label's."
        )


def losses_for_one_answer(row: Row) -> str:
    """For a row that has no pair: the losses that fit it, if it has one answer."""
    has_column = any(row.has_value(name) for name in (*COMPLETIONS, DOCUMENT) if name != "chosen")
    if "chosen" in row or not (has_column or whole_conversation(row)):
        return ""
    if (name := _label_column(row, Columns())) and _verdict(row.get(name)) is not None:
        return " If the row has one answer with a label, set loss.type to kto."
    return " If the row has one answer, set loss.type to sft."


def split_conversation(messages: Messages, *, last_only: bool) -> tuple[Messages, Messages]:
    """The prompt, and the answer: from the assistant's first reply to its last, or only its reply to the last user."""
    roles = [message["role"] for message in messages]
    end = max((at + 1 for at, role in enumerate(roles) if role == "assistant"), default=0)
    asked = [at for at, role in enumerate(roles[:end]) if role == "user"] or [0]
    start = next((at for at in range(asked[-1 if last_only else 0] + 1, end) if roles[at] == "assistant"), None)
    if start is None:
        raise DroppedRow(Drop.EMPTY_ANSWER)
    return messages[:start], messages[start:end]
