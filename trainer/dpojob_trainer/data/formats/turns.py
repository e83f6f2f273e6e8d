"""Conversations in which more than the last turn trains."""

from dataclasses import replace
from typing import Any

from dpojob_trainer.data.errors import RowError
from dpojob_trainer.data.formats.answers import Answer, Answers
from dpojob_trainer.data.formats.cells import decoded_if_possible
from dpojob_trainer.data.formats.columns import CONVERSATIONS, header
from dpojob_trainer.data.formats.messages import Messages, Reweighted, Template, said
from dpojob_trainer.data.formats.pairing import MOST_ANSWERS
from dpojob_trainer.data.row import Row, as_text, is_blank
from dpojob_trainer.data.text_example import DatasetFormat, TextExample

_REJECTED = "rejected"


def _has_rejected(message: Any) -> bool:
    return isinstance(message, dict) and not is_blank(message.get(_REJECTED))


def _alternatives(value: Any) -> list[Any]:
    """The rejected answers of one turn: a text, a message, or a list in which each is an answer of its own."""
    given = value if isinstance(value, list) else [value]
    return [[item if (text := as_text(item)) is None else said("assistant", text)] for item in given]


def rejected_turns(row: Row, template: Template) -> list[Answers]:
    """A pair for each rejected answer that a message of the conversation has. The message itself is the chosen one."""
    name = next((name for name in header(row.names).prompts if name in CONVERSATIONS), None)
    given = decoded_if_possible(row.get(name)) if name else None
    if not (name and isinstance(given, list) and any(map(_has_rejected, given))):
        return []
    clean = [{key: each[key] for key in each if key != _REJECTED} if isinstance(each, dict) else each for each in given]
    pairs = []
    for at in (at for at, message in enumerate(given) if _has_rejected(message)):
        chosen = template.messages(row, name, clean[at : at + 1])
        if chosen[0]["role"] != "assistant":
            raise RowError(f'message {at + 1} of "{name}" has "{_REJECTED}". Move it to the assistant\'s message.')
        for rejected in _alternatives(given[at][_REJECTED]):
            items = [Answer(row, name, chosen), Answer(row, name, rejected)]
            pairs.append(Answers(row.replaced(name, clean[:at]), items, (), DatasetFormat.REJECTED_TURNS))
        if len(pairs) > MOST_ANSWERS:
            raise RowError(f"the conversation has more than {MOST_ANSWERS} rejected answers. Keep fewer.")
    return pairs


def is_skipped(message: Any) -> bool:
    """Whether it is the assistant's, with a weight of 0."""
    return isinstance(message, Reweighted) and message.is_off


def has_several_turns(example: TextExample) -> bool:
    return not isinstance(example.chosen, str) and sum(each["role"] == "assistant" for each in example.chosen) > 1


def by_turn(example: TextExample) -> list[TextExample]:
    """An example for each of the assistant's messages in a single answer, after all that comes before it."""
    answer: Messages = example.chosen
    return [
        replace(example, prompt=example.prompt + answer[:at], chosen=[message])
        for at, message in enumerate(answer)
        if message["role"] == "assistant" and not is_skipped(message)
    ]
