"""TRL's layouts: text or chat, with the prompt given or left as the common start of both answers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dpojob_api.schema import Json

_PROMPT_LIKE = ("prompt", "instruction", "question", "query", "input", "context", "conversations", "messages", "system")


class RowError(Exception):
    """What is wrong with one row, and how to mend it."""


@dataclass(frozen=True)
class Example:
    """All three parts are text, or all three are lists of messages."""

    prompt: Any
    chosen: Any
    rejected: Any
    template_arguments: Json = field(default_factory=dict)


def shared_start(first: Sequence[Any], *others: Sequence[Any]) -> int:
    """How many leading items all the sequences have in common."""
    count = 0
    for item, *rest in zip(first, *others, strict=False):
        if any(it != item for it in rest):
            break
        count += 1
    return count


def _is_chat(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return False
    if not isinstance(value, list):
        raise RowError(f'"{name}" must be text or a list of messages, and is {json.dumps(value)[:40]}.')
    if not value:
        raise RowError(f'"{name}" has no messages.')
    for number, message in enumerate(value, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise RowError(f'message {number} of "{name}" must be an object with "role" and "content".')
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise RowError(f'message {number} of "{name}" must have text as its "content".')
    return True


def _template_arguments(row: Json) -> Json:
    tools, extra = row.get("tools"), row.get("chat_template_kwargs") or {}
    try:
        tools = json.loads(tools) if tools and isinstance(tools, str) else tools
    except json.JSONDecodeError:
        raise RowError('"tools" must be a list, or a list written as JSON text.') from None
    if not isinstance(extra, dict):
        raise RowError('"chat_template_kwargs" must be an object.')
    return {"tools": tools or None, **extra}


def _implicit_prompt_length(chosen: Any, rejected: Any) -> int:
    length = shared_start(chosen, rejected)
    if isinstance(chosen, str):
        # Tokenizers attach a space to the word after it.
        return len(chosen[:length].removesuffix(" "))
    # Where one conversation only continues the other, each still needs a message to score.
    length = min(length, len(chosen) - 1, len(rejected) - 1)
    if length == 0:
        raise RowError('there is no "prompt", and "chosen" and "rejected" do not start with the same message.')
    return length


def to_example(row: Any) -> Example:
    if not isinstance(row, dict):
        raise RowError('a row must be an object with "chosen" and "rejected".')
    for name in ("chosen", "rejected"):
        if name not in row:
            raise RowError(f'"{name}" is missing. Found: {", ".join(row) or "nothing"}. Add it, or rename a column.')
    chat = {name: _is_chat(name, row[name]) for name in ("prompt", "chosen", "rejected") if name in row}
    if len(set(chat.values())) > 1:
        kinds = ", ".join(f'"{name}" is {"messages" if it else "text"}' for name, it in chat.items())
        raise RowError(f"{kinds}. Make them all text, or all messages.")
    chosen, rejected = row["chosen"], row["rejected"]
    arguments = _template_arguments(row) if chat["chosen"] else {}
    if "prompt" in row:
        return Example(row["prompt"], chosen, rejected, arguments)
    # Training on bare answers, with the question dropped, would look fine and teach the wrong thing.
    for name, value in row.items():
        text = str(value or "").strip()
        if name.lower() in _PROMPT_LIKE and not chat["chosen"] and not (text in chosen and text in rejected):
            raise RowError(f'there is no "prompt", and "{name}" would be left out. Put the prompt in "prompt".')
    length = _implicit_prompt_length(chosen, rejected)
    return Example(chosen[:length], chosen[length:], rejected[length:], arguments)
