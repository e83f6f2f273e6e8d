"""Converts the two answers of a pair to text or to messages, and checks that they can be trained on."""

import itertools
import re
from collections.abc import Container, Sequence
from typing import Any

from dpojob_trainer.data.errors import Drop, DroppedRow, RowError
from dpojob_trainer.data.formats.answers import Answer
from dpojob_trainer.data.formats.cells import decoded, decoded_if_possible
from dpojob_trainer.data.formats.columns import header
from dpojob_trainer.data.formats.content import ONLY_TEXT
from dpojob_trainer.data.formats.messages import Messages, Reweighted, is_written_out, said
from dpojob_trainer.data.formats.prompt_parts import PromptParts, is_empty_message
from dpojob_trainer.data.row import Row, is_blank
from dpojob_trainer.data.text_example import TextExample

_HAS_CONTENT = re.compile(r"""["'](content|value|parts|tool_calls)["']\s*:""")


def _differ(first: Row, second: Row) -> bool:
    """Whether the objects of two answers have different system messages or histories."""
    names = header(first.names).beside_prompt
    return any(
        first.has_value(name) and second.has_value(name) and first.get(name) != second.get(name) for name in names
    )


def read_sides(items: Sequence[Answer], parts: PromptParts, holders: list[Row], prompt: Any) -> list[Any]:
    """The two answers, both as text or both as messages. Objects around their messages are added to `holders`."""
    values = [item.value for item in items]
    in_cells = list(map(is_written_out, values))
    if not any(in_cells) and isinstance(values[0], str) and isinstance(values[1], str):
        return values
    if any(in_cells):
        # Beside a plain answer, an object with a role may be the very text of an answer.
        in_cells = [
            cell and (all(in_cells) or bool(_HAS_CONTENT.search(value)))
            for cell, value in zip(in_cells, values, strict=True)
        ]
        values = [
            decoded(item.name, item.value) if cell else item.value for item, cell in zip(items, in_cells, strict=True)
        ]
    sides = [parts.side(item.row, item.name, value, holders) for item, value in zip(items, values, strict=True)]
    if [] in sides:
        raise DroppedRow(Drop.EMPTY_ANSWER)
    if len(holders) == 3 and _differ(*holders[1:]):
        raise DroppedRow(Drop.DIFFERENT_PROMPTS)
    is_text = [isinstance(side, str) for side in sides]
    if is_text[0] == is_text[1]:
        return sides
    text, messages = sides if is_text[0] else sides[::-1]
    assert isinstance(text, str) and isinstance(messages, list)
    if text.strip() and not (any(in_cells) or isinstance(prompt, list | dict) or is_written_out(prompt)):
        kinds = ["text" if side is text else "messages" for side in sides]
        problem = f'"{items[0].name}" is {kinds[0]}, "{items[1].name}" is {kinds[1]}.'
        raise RowError(f"{problem} Make both text, or both messages.")
    # The plain answer replies to the last question of the other side, if that is a whole conversation.
    asked = max((at + 1 for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    return [[*messages[:asked], said("assistant", text)] if side is text else side for side in sides]


def text_of_answer(answer: str | Messages) -> str:
    """An answer as it follows a prompt that is already in the template's form."""
    if isinstance(answer, str):
        return answer
    if answer != [said("assistant", answer[0]["content"])]:
        raise RowError(
            "the prompt is already in the chat template's form, and an answer is more than text. Write the prompt as "
            "messages, without the template's markers."
        )
    return str(answer[0]["content"])


def is_empty(side: str | Messages, *, any_role: bool = False) -> bool:
    """Whether the assistant says nothing, or with `any_role`, whether nobody does."""
    if isinstance(side, str):
        return not side.strip()
    if len(side) == 1:
        return is_empty_message(side[0])
    own = [] if any_role else [message for message in side if message["role"] == "assistant"]
    return all(map(is_empty_message, own or side))


def check_weights(example: TextExample) -> None:
    """Refuses an answer whose messages ask to be scored otherwise than they would be."""
    for message in () if isinstance(example.prompt, str) else itertools.chain(*example.answers):
        if isinstance(message, Reweighted):
            raise RowError(
                f'a message from the {message["role"]} in an answer has its own "{message.flag}". The assistant\'s '
                f'messages in an answer count in full, and no others do. Remove "{message.flag}", or the row.'
            )


def refuse_media(row: Row, named: Container[str]) -> None:
    """Refuses a row with images, audio or video. `named` are the columns that `data.columns` reads as text."""
    for name in header(row.names).media:
        value = decoded_if_possible(row.get(name))
        if name not in named and value and not is_blank(value):
            raise RowError(
                f'the row has "{row.key(name)}". {ONLY_TEXT} Remove such rows, or the column if the text stands alone.'
            )
