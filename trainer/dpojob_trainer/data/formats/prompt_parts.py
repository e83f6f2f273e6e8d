"""Puts a prompt together from the columns that hold its parts: the question, its input, the system message."""

from collections.abc import Callable, Sequence
from typing import Any

from dpojob_api.spec.data import Columns, Data
from dpojob_trainer.data.errors import Drop, DroppedRow, RowError, quoted
from dpojob_trainer.data.formats.columns import PROMPTS
from dpojob_trainer.data.formats.messages import Messages, Template, decoded, is_written_out, said
from dpojob_trainer.data.row import Row, as_text, folded, is_blank
from dpojob_trainer.data.text_example import DatasetFormat, TextExample

_BLANK_LINE = "\n\n"
_INSTRUCTIONS = (DatasetFormat.ALPACA, DatasetFormat.ORCA)


def _text(row: Row, name: str | None) -> str:
    if name is None or is_blank(value := row.get(name)):
        return ""
    if (text := as_text(value)) is None:
        raise RowError(f'"{name}" must be text, and is {quoted(value)}.')
    return text


def _after_system(text: str, prompt: Messages) -> Messages:
    return [said("system", text), *prompt] if text and prompt[0] != said("system", text) else prompt


def _left_out(row: Row, used: Sequence[str], prompt: Any) -> tuple[str, str] | None:
    """A column that looks like a part of the prompt and is not in it, and the setting that would add it."""
    for name in ("system", *PROMPTS):
        if name in row.spellings and name not in map(folded, used):
            key = row.spellings[name][0]
            value, texts = (
                row.values[key],
                [prompt] if isinstance(prompt, str) else [message.get("content", "") for message in prompt],
            )
            if (
                isinstance(value, str)
                and not is_written_out(value)
                and not any(value.strip() in text for text in texts)
            ):
                return key, f"data.columns.{'system' if name == 'system' else 'input'}"
    return None


class PromptParts:
    """Builds prompts, and reports columns that look like a part of one and are left out."""

    def __init__(self, data: Data, template: Template, warn: Callable[[str], None]) -> None:
        self._columns, self._chat = data.columns or Columns(), data.apply_chat_template
        self._template, self._warn = template, warn

    def wants_chat(self, *, by_default: bool) -> bool:
        return by_default and self._template.exists if self._chat is None else self._chat

    def _history(self, row: Row) -> Messages:
        """The earlier turns, which Alpaca keeps as [question, answer] lists."""
        turns = decoded("history", row.get("history"))
        if isinstance(turns, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
            turns = [message for asked, told in turns for message in (said("user", asked), said("assistant", told))]
        return self._template.messages("history", turns) if turns else []

    def _check_for_more(self, row: Row, used: Sequence[str], prompt: Any, *, refuse: bool = False) -> None:
        """Warns of a column that may be a part of the prompt, or refuses it.

        Training with part of the question dropped would look fine, and teach the wrong thing.
        """
        if not (found := _left_out(row, used, prompt)):
            return
        key, setting = found
        if refuse:
            raise RowError(
                f'"{used[0]}" is the prompt, and "{key}" would be left out. To add it, set {setting} to "{key}". '
                "To leave it out, set data.columns.prompt and data.applyChatTemplate."
            )
        self._warn(f'The column "{key}" is not used. If it is part of the prompt, set {setting}.')

    def completed(self, row: Row, prompt: Messages) -> Messages:
        """Adds the system message to a prompt that was found inside the answers."""
        prompt = _after_system(_text(row, self._columns.system), prompt)
        self._check_for_more(row, [self._columns.system or ""], prompt)
        return prompt

    def joined(self, row: Row, name: str, *, as_messages: bool) -> TextExample:
        """An example with no answers yet, whose prompt is the column `name` joined with the other parts."""
        columns, value = self._columns, row.get(name)
        dataset_format = DatasetFormat.TEXT if columns.prompt else PROMPTS[name]
        prompt = self._template.side(name, decoded(name, value) if is_written_out(value) else value)
        more = columns.input or ("input" if dataset_format == DatasetFormat.ALPACA else None)
        system = columns.system or (None if dataset_format.is_trls else "system")
        has_history = (
            dataset_format in _INSTRUCTIONS
            and isinstance(prompt, str)
            and name != "history"
            and row.has_value("history")
        )
        used = tuple(column for column in (name, more, system, "history" * has_history) if column and column in row)
        extra, rules = _text(row, more), _text(row, system)
        if isinstance(prompt, list):
            if dataset_format == DatasetFormat.ORCA:
                dataset_format = DatasetFormat.OPENAI if name == "input" else DatasetFormat.MESSAGES
            if extra:
                prompt[-1]["content"] = _BLANK_LINE.join(filter(None, (prompt[-1].get("content"), extra)))
        else:
            prompt, is_question = _BLANK_LINE.join(filter(None, (prompt, extra))), bool(system)
            if not dataset_format.is_trls and not prompt.strip():
                raise DroppedRow(Drop.EMPTY_PROMPT)
            history = self._history(row) if has_history else []
            if as_messages or history or self.wants_chat(by_default=is_question):
                prompt = [*history, said("user", prompt)]
            elif is_question:
                prompt = "".join(part + _BLANK_LINE for part in (rules, prompt) if part)
        if isinstance(prompt, list):
            prompt = _after_system(rules, prompt)
            dataset_format = DatasetFormat.CHAT if dataset_format.is_trls else dataset_format
        self._check_for_more(row, used, prompt, refuse=dataset_format in _INSTRUCTIONS)
        return TextExample(dataset_format, prompt, prompt_columns=used)
