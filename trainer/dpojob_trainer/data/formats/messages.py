"""Converts each way of writing a conversation to the messages that chat templates read."""

import functools
import re
from collections.abc import Callable
from typing import Any

from dpojob_api.schema import Json
from dpojob_trainer.data.errors import RowError, quoted
from dpojob_trainer.data.formats.columns import MEDIA
from dpojob_trainer.data.formats.content import ONLY_TEXT, Content, content_of, text_of
from dpojob_trainer.data.formats.tools import is_tool_call, tool_calls
from dpojob_trainer.data.row import Row, as_text, folded, is_blank

Messages = list[Json]

_CALL = "tool_call"
_ROLES = {
    alias: role
    for role, aliases in {
        "system": "system",
        "developer": "developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt bot ai model",
        "tool": "tool observation function function_response tool_response",
        _CALL: "tool_call function_call",
    }.items()
    for alias in aliases.split()
}
_USUAL_ROLES = ("user", "assistant", "system", "human", "gpt")
_SPEAKERS = ("role", "from")
_CONTENT = ("content", "value", "parts", "text")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "loss", "loss_weight", "loss_scale", "train", "training", "trainable")
_EXCHANGES = (
    ("human", "assistant"),
    ("user", "assistant"),
    ("user", "bot"),
    ("query", "response"),
    ("question", "answer"),
    ("input", "output"),
)
_OPENS = re.compile(r"""\s*(\[\s*)?\{\s*["']\w+["']\s*:""")
_HAS_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)
_TRANSCRIPT = re.compile(r"\s*Human:")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")


class Reweighted(dict[str, Any]):
    """A message that asks for another weight in the loss than its role has. That matters only in an answer."""

    flag: str
    is_off: bool
    """Whether it asks not to be scored."""


class NoText(str):
    """The content of a message that has only tool calls. A template can tell it from empty text."""


def said(role: str, content: str) -> Json:
    """A message."""
    return {"role": role, "content": content}


def is_written_out(value: Any) -> bool:
    """Whether this is a conversation as the text of a cell."""
    return isinstance(value, str) and bool(_OPENS.match(value) and _HAS_ROLE.search(value))


def transcript(text: str) -> Messages | None:
    """The turns of Anthropic's "Human: ... Assistant: ..." text."""
    if not _TRANSCRIPT.match(text):
        return None
    _, *parts = _SPEAKER.split(text)
    turns = [said(_ROLES[who.lower()], words.strip()) for who, words in zip(parts[::2], parts[1::2], strict=True)]
    return turns if turns[-1]["role"] == "assistant" else None


def open_transcript(text: str) -> Messages | None:
    """The turns of a transcript that ends with "Assistant:", where the answer is to follow."""
    turns = transcript(text)
    return turns[:-1] if turns and not turns[-1]["content"] else None


def _usual(given: Any) -> Json | None:
    """A message with only a common role and its text, as nearly all have. It needs no checks."""
    if type(given) is not dict or len(given) != 2:
        return None
    role, text = (given["role"], given.get("content")) if "role" in given else (given.get("from"), given.get("value"))
    return {"role": _ROLES[role], "content": text} if type(text) is str and role in _USUAL_ROLES else None


def _exchange(given: Any) -> Messages | None:
    """A question and its answer that are written as one item, as in Alpaca's history."""
    if isinstance(given, dict):
        given = next(([given[key] for key in keys] for keys in _EXCHANGES if given.keys() == set(keys)), None)
    if isinstance(given, list) and len(given) == 2 and isinstance(given[0], str) and as_text(given[1]) is not None:
        return [said("user", given[0]), said("assistant", given[1])]
    return None


def _first(keys: dict[str, tuple[str, Any]], names: tuple[str, ...]) -> Any:
    """Removes the first of those keys that the message has, and returns its value."""
    return next((keys.pop(name)[1] for name in names if name in keys), None)


def _content(keys: dict[str, tuple[str, Any]], role: str, where: str) -> Content:
    """Removes the keys that hold what the message says."""
    value = _first(keys, _CONTENT)
    if role == _CALL and not is_blank(value):
        content = Content(calls=tool_calls(value, where))
    elif role == "tool" and isinstance(value, dict):
        content = content_of({"json": value}, where)
    else:
        content = Content() if value is None else content_of(value, where)
    for name in _REASONING:
        if name in keys and (text := text_of(keys.pop(name)[1], f'"{name}" of {where}')).strip():
            if content.reasoning not in ("", text):
                raise RowError(f'{where} has reasoning twice, in different words. Remove "{name}" or the other.')
            content.reasoning = text
    for name in ("tool_calls", "function_call"):
        if calls := _first(keys, (name,)):
            content.calls += [call for call in tool_calls(calls, where) if call not in content.calls]
    if refusal := as_text(_first(keys, ("refusal",))):
        if content.text.strip() not in ("", refusal.strip()):
            raise RowError(f'{where} has both "content" and "refusal". Keep the one that the assistant says.')
        content.text = refusal
    if value is None and content == Content():
        raise RowError(f'{where} must have text as its "content".')
    return content


def _weighed(message: Json, keys: dict[str, tuple[str, Any]]) -> Json:
    """Removes the keys that give the message a weight, and marks it if that is not the weight of its role."""
    for name in _WEIGHTS:
        if name in keys and (weight := keys.pop(name)[1]) != (message["role"] == "assistant"):
            message = Reweighted(message)
            message.flag, message.is_off = name, weight == 0
    return message


def awaits_an_answer(given: dict[Any, Any]) -> bool:
    """Whether a message, as the file has it, is from anyone but the assistant."""
    speaker = next((value for key, value in given.items() if value and folded(str(key)) in _SPEAKERS), "")
    return _ROLES.get(folded(str(speaker)[:64])) in ("system", "developer", "user", "tool")


class Template:
    """What reading rows needs to know of the chat template. It converts conversations to the template's form."""

    def __init__(
        self,
        template: str | dict[str, str] | None,
        is_applied_to: Callable[[str], bool] = lambda text: False,
        *,
        known: bool = True,
    ) -> None:
        self.is_applied_to = is_applied_to
        """Whether a prompt's text is already in the template's form."""
        self._text = "\n".join(template.values()) if isinstance(template, dict) else template or ""
        self._known = known
        self.exists = bool(self._text) or not known

    @functools.cached_property
    def _words(self) -> set[str]:
        """The names that the template has in quotes or after a dot: any role or key of its own is among them."""
        return {word or name for word, name in re.findall(r"""["']([\w-]+)(?=["'])|\.(\w+)""", self._text)}

    def _role(self, role: str, where: str) -> str:
        if known := _ROLES.get(folded(role[:64])):
            return known
        if f"'{role}'" in self._text or f'"{role}"' in self._text or not self._known:
            return role
        raise RowError(
            f"{where} has the role {quoted(role)}, which the chat template does not name. "
            "Use system, user, assistant or tool."
        )

    def _add(self, messages: Messages, given: Any, where: str) -> list[str]:
        """Converts one message and appends it. Returns its keys that nothing reads."""
        items = given.items() if isinstance(given, dict) else ()
        keys = {folded(str(key)): (key, value) for key, value in items if value is not None}
        if not isinstance(speaker := _first(keys, _SPEAKERS), str):
            raise RowError(f'{where} must be an object with "role" and "content", or with "from" and "value".')
        role, last = self._role(speaker, where), messages[-1] if messages else {}
        # LMFlow's "function" is a call, and OpenAI's is the result of one.
        if speaker == "function" and "tool_calls" not in last and is_tool_call(given.get("content")):
            role = _CALL
        has_empty_text = any(keys[name][1] == "" for name in _CONTENT if name in keys)
        content = _content(keys, role, where)
        messages += content.results
        message = said("assistant" if role == _CALL else role, content.text)
        # ms-swift and ShareGPT write one turn's text and each of its calls as separate messages.
        if role == _CALL and last.get("role") == "assistant":
            message = messages.pop()
        if content.reasoning:
            message["reasoning_content"] = message.get("reasoning_content", "") + content.reasoning
        if content.calls:
            message["tool_calls"] = [*message.get("tool_calls", ()), *content.calls]
            if not message["content"] and not has_empty_text:
                message["content"] = NoText()
        message, unused = _weighed(message, keys), []
        for name, (key, value) in keys.items():
            if name in MEDIA and value:
                raise RowError(f'{where} has "{key}". {ONLY_TEXT} Remove such rows.')
            if name in ("name", "tool_call_id"):
                message |= {name: value} if value != "" else {}
            elif key in self._words and name not in ("id", "type", "index", *_SPEAKERS, *_CONTENT):
                message[key] = value
            elif not is_blank(value):
                unused.append(key)
        if not content.results or content != Content(results=content.results):
            messages.append(message)
        return unused

    def messages(self, row: Row, name: str, value: Any) -> Messages:
        """Converts a message or a list of messages, which is from that column of the row."""
        if not isinstance(value, list | dict):
            remedy = f" To leave out such rows, add {{column: {name}}} to data.filters." * is_blank(value)
            raise RowError(f'"{name}" must be text or a list of messages, and is {quoted(value)}.{remedy}')
        messages: Messages = []
        for number, given in enumerate(value if isinstance(value, list) else [value], 1):
            if type(given) is Reweighted:
                messages.append(given)
            elif usual := _usual(given):
                messages.append(usual)
            else:
                for message in _exchange(given) or [given]:
                    unused = self._add(messages, message, f'message {number} of "{name}"')
                    row.unused_keys += (f"{row.key(name) or name}.{key}" for key in unused)
        return messages
