"""Finds the prompt and the two answers in a row, whichever dataset format it has."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from dpojob_api.schema import Json
from dpojob_api.spec.data import Columns, Data
from dpojob_trainer.data.errors import Drop, DroppedRow, RowError
from dpojob_trainer.data.formats.columns import PROMPTS, answer_columns, prompt_column
from dpojob_trainer.data.formats.labels import better_first
from dpojob_trainer.data.formats.messages import Messages, Template, decoded, is_written_out, said, transcript
from dpojob_trainer.data.formats.prompt_parts import PromptParts
from dpojob_trainer.data.row import Row, folded, is_blank
from dpojob_trainer.data.text_example import DatasetFormat, TextExample, shared_start

# A test of whether a row has some trait. It gives None for a row that says nothing either way.
Sign = Callable[[Row], bool | None]
_LIST_OF_TEXTS = re.compile(r'\[".*"\]\Z', re.DOTALL)


def _template_arguments(row: Row) -> Json:
    request = row.get("input")
    if is_written_out(request):
        request = decoded("input", request)
    tools = row.get("tools") or (request.get("tools") if isinstance(request, dict) else None)
    extra = decoded("chat_template_kwargs", row.get("chat_template_kwargs") or {})
    if not isinstance(extra, dict):
        raise RowError('"chat_template_kwargs" must be an object.')
    return ({"tools": tools} if (tools := decoded("tools", tools or None)) else {}) | extra


def _is_empty(side: Any) -> bool:
    if isinstance(side, str):
        return not side.strip()
    return all(is_blank(message.get("content")) and not message.get("tool_calls") for message in side)


def _split_conversations(dataset_format: DatasetFormat, chosen: Messages, rejected: Messages) -> TextExample:
    # Where one conversation only continues the other, each still needs a message as its answer.
    length = min(shared_start(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
    return TextExample(dataset_format, chosen[:length], chosen[length:], rejected[length:])


def _without_repeat(start: TextExample, chosen: Messages, rejected: Messages) -> TextExample:
    """Adds the answers to the prompt in `start`. Whole conversations lose the turns that repeat the prompt."""
    prompt, whole = start.prompt, _split_conversations(start.format, chosen, rejected)
    shared = whole.prompt
    if any(shared[at : at + len(prompt)] == prompt for at in range(len(shared))):
        return replace(whole, prompt_columns=start.prompt_columns)
    overlap = next((count for count in range(len(shared), 0, -1) if prompt[-count:] == shared[:count]), 0)
    chosen, rejected = chosen[overlap:], rejected[overlap:]
    if any(side[0]["role"] == "system" or (len(side) > 1 and side[0] == prompt[-1]) for side in (chosen, rejected)):
        raise RowError("the answers are whole conversations, and do not start as the prompt does. Make them agree.")
    return replace(start, chosen=chosen, rejected=rejected)


class FormatDetector:
    """Turns rows into examples, and collects warnings about doubtful ones.

    `rows` reads the source again, for the rare row whose format cannot be told without the others.
    """

    def __init__(self, data: Data, template: Template, rows: Callable[[], Iterator[Row]]) -> None:
        self._columns, self._chat = data.columns or Columns(), data.apply_chat_template
        self._template, self._rows, self._parts = template, rows, PromptParts(data, template, self._warn)
        self._filtered = {folded(test.column) for test in data.filters or ()}
        self._always: dict[Sign, bool] = {}
        self.warnings: list[str] = []

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings and len(self.warnings) < 10:
            self.warnings.append(warning)

    def _throughout(self, sign: Sign, row: Row) -> bool:
        """Whether this row shows the sign, and no other row contradicts it.

        One answer may open with its question by chance, so one row does not settle the format.
        """
        if not sign(row):
            return False
        if sign not in self._always:
            signs = Counter(map(sign, self._rows()))
            self._always[sign] = not signs[False]
            if 0 < signs[False] < signs[True]:
                self._warn(
                    f"The answers repeat the prompt in {signs[True]:,} rows and not in {signs[False]:,}, so every "
                    "row is read as it stands, with the prompt twice where it is repeated. Make the rows alike."
                )
        return self._always[sign]

    def _texts(self, row: Row) -> list[str]:
        texts = [row.get(name) for name in answer_columns(row, self._columns)[0]]
        return texts if all(isinstance(text, str) for text in texts) else []

    def _opens_with_the_prompt(self, row: Row) -> bool | None:
        prompt, texts = row.get(self._columns.prompt or "prompt"), self._texts(row)
        if not (texts and isinstance(prompt, str) and prompt.strip()):
            return None
        return all(text.startswith(prompt) for text in texts)

    def _quotes_the_question(self, row: Row) -> bool | None:
        if "prompt" in row.values or not (texts := self._texts(row)):
            return None
        start = texts[0][: shared_start(*texts)]
        return all(str(row.get(name) or "").strip() in start for name in (*PROMPTS, "system"))

    def _answers(self, row: Row, names: list[str]) -> list[Any]:
        values = {name: row.get(name) for name in names}
        if all(map(is_written_out, values.values())):
            values = {name: decoded(name, value) for name, value in values.items()}
        sides = [self._template.side(name, values[name]) for name in names]
        kinds = ["text" if isinstance(side, str) else "messages" for side in sides]
        if kinds[0] != kinds[1]:
            raise RowError(f'"{names[0]}" is {kinds[0]}, "{names[1]}" is {kinds[1]}. Make both text, or both messages.')
        return sides

    def _split_texts(self, row: Row, chosen: str, rejected: str) -> TextExample:
        if self._chat or self._columns.system:
            setting = "data.applyChatTemplate" if self._chat else "data.columns.system"
            raise RowError(f"{setting} needs a prompt, and the row has none. {row.found()} Set data.columns.prompt.")
        # Tokenizers attach a space to the word after it.
        length = len(chosen[: shared_start(chosen, rejected)].removesuffix(" "))
        if not length and len(row.values) > 2:
            self._warn(f"Some rows have no prompt. {row.found()} If one of them holds it, set data.columns.prompt.")
        return TextExample(DatasetFormat.IMPLICIT_TEXT, chosen[:length], chosen[length:], rejected[length:])

    def _within_answers(self, row: Row, dataset_format: DatasetFormat, chosen: Any, rejected: Any) -> TextExample:
        """The example whose prompt is the start that both answers share."""
        if self._columns.input:
            raise RowError("the prompt is inside the answers, so data.columns.input cannot be added to it. Remove it.")
        if isinstance(chosen, str):
            first, second = transcript(chosen), transcript(rejected)
            if not (first and second and self._parts.wants_chat(by_default=True)):
                return self._split_texts(row, chosen, rejected)
            if first[:-1] != second[:-1]:
                raise DroppedRow(Drop.DIFFERENT_PROMPTS)
            dataset_format, chosen, rejected = DatasetFormat.ANTHROPIC, first, second
        example = _split_conversations(dataset_format, chosen, rejected)
        if example.prompt:
            return replace(example, prompt=self._parts.completed(row, example.prompt))
        if not dataset_format.is_trls:
            raise DroppedRow(Drop.DIFFERENT_PROMPTS)
        raise RowError(
            f'there is no "prompt", and the two answers do not start with the same message. {row.found()} '
            "Set data.columns.prompt to one of them."
        )

    def _hold_the_prompt(self, row: Row, name: str, chosen: Any, rejected: Any) -> bool:
        """Whether the answers are whole, and the column `name` only says their prompt again."""
        if isinstance(chosen, str):
            return not self._columns.prompt and self._throughout(self._quotes_the_question, row)
        if min(len(chosen), len(rejected)) < 2:
            return False
        has_question = chosen[0]["role"] != "assistant" and any(message["role"] != "system" for message in chosen[:-1])
        if self._columns.prompt or name == "prompt":
            value = row.get(name)
            return has_question and not (isinstance(value, list | dict) or is_written_out(value))
        return bool(has_question or chosen[0] == rejected[0])

    def _example(self, row: Row, chosen: Any, rejected: Any) -> TextExample:
        name, is_text = prompt_column(row, self._columns), isinstance(chosen, str)
        is_named = bool(self._columns.prompt) or name == "prompt"
        if name is None or self._hold_the_prompt(row, name, chosen, rejected):
            dataset_format = (
                DatasetFormat.ULTRAFEEDBACK
                if name and is_named and row.has_value(name)
                else DatasetFormat.IMPLICIT_CHAT
            )
            example = self._within_answers(row, dataset_format, chosen, rejected)
            return replace(example, prompt_columns=(name,) if name and is_named else ())
        start = self._parts.joined(row, name, as_messages=not is_text)
        if is_text and is_named and self._throughout(self._opens_with_the_prompt, row):
            chosen, rejected = (text.removeprefix(str(row.get(name))) for text in (chosen, rejected))
        if isinstance(start.prompt, str):
            return replace(start, chosen=chosen, rejected=rejected)
        if is_text:
            chosen, rejected = [said("assistant", chosen)], [said("assistant", rejected)]
        # Some files keep the chosen answer at the end of the conversation as well.
        if not is_named and start.prompt[1:][-1:] == chosen:
            start = replace(start, prompt=start.prompt[:-1])
        return _without_repeat(start, chosen, rejected)

    def _finished(self, row: Row, example: TextExample) -> TextExample:
        if isinstance(example.prompt, str):
            return example
        if self._chat is False:
            raise RowError("the row is a conversation, which needs a template. Remove data.applyChatTemplate.")
        arguments = _template_arguments(row)
        if "tools" in arguments and not self._template.reads("tools"):
            self._warn('The chat template leaves out "tools". To show them, set model.chatTemplate.')
        return replace(example, template_arguments=arguments) if arguments else example

    def pair(self, row: Row) -> TextExample:
        """The row's prompt, with its chosen and its rejected answer."""
        names, by_label = answer_columns(row, self._columns)
        for name, setting in zip(names, ("chosen", "rejected"), strict=True):
            if name not in row:
                raise row.missing(name, f"data.columns.{'answers' if by_label else setting}")
        if by_label:
            names = better_first(row, names, self._columns, self._filtered)
        example = self._example(row, *self._answers(row, names))
        if all(isinstance(text := row.get(name), str) and _LIST_OF_TEXTS.match(text) for name in (*names, "prompt")):
            self._warn(
                'The prompt and the answers look like lists, as in ["one", "two"], and train as that very text. '
                "If they are turns, write each as a list of messages, with a role and content."
            )
        if by_label:
            example = replace(example, format=DatasetFormat.LABELLED)
        if _is_empty(example.chosen) or _is_empty(example.rejected):
            if not example.format.is_trls:
                raise DroppedRow(Drop.EMPTY_ANSWER)
            if example.format != DatasetFormat.IMPLICIT_TEXT:
                self._warn(
                    "Some answers are empty, and train as an answer that ends at once. To leave out empty text, "
                    f"add {{column: {names[0]}}} and {{column: {names[1]}}} to data.filters."
                )
        if example.format == DatasetFormat.TEXT and not example.prompt:
            self._warn("Some prompts are empty. To leave out those rows, name the prompt's column in data.filters.")
        return self._finished(row, example)

    def _prompt_alone(self, row: Row, name: str) -> TextExample:
        example = self._parts.joined(row, name, as_messages=False)
        if isinstance(example.prompt, list) and not example.format.is_trls:
            # A conversation for supervised training ends with the answer, which the model is now to generate.
            while example.prompt and example.prompt[-1]["role"] == "assistant":
                example.prompt.pop()
        return example

    def prompt(self, row: Row) -> TextExample:
        """The row's prompt alone, for online training.

        Answers matter only where they hold the prompt, or show that it is a user's message.
        """
        name, (names, _) = prompt_column(row, self._columns), answer_columns(row, self._columns)
        answers = None
        try:
            answers = self._answers(row, names) if all(map(row.has_value, names)) else None
        except RowError:
            if name is None:
                raise
        if answers:
            example = replace(self._example(row, *answers), chosen=None, rejected=None)
        elif name:
            example = self._prompt_alone(row, name)
        else:
            raise row.missing("prompt", "data.columns.prompt")
        if _is_empty(example.prompt):
            raise DroppedRow(Drop.EMPTY_PROMPT)
        return self._finished(row, example)
