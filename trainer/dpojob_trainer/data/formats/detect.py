"""Finds the prompt and the pairs of answers in a row, whichever dataset format it has."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from dpojob_api.spec.data import Columns, Data
from dpojob_trainer.data.errors import Drop, DroppedRow, RowError
from dpojob_trainer.data.formats.answers import Answers, find_answers
from dpojob_trainer.data.formats.beside import added_to_messages, is_distinct
from dpojob_trainer.data.formats.columns import prompt_column
from dpojob_trainer.data.formats.messages import Messages, Template, is_written_out, said, transcript
from dpojob_trainer.data.formats.overlap import split_conversations, without_repeat
from dpojob_trainer.data.formats.pairing import Grading, Pair, Pairing
from dpojob_trainer.data.formats.prompt_parts import PromptParts
from dpojob_trainer.data.formats.sides import check_weights, is_empty, read_sides, refuse_media, text_of_answer
from dpojob_trainer.data.formats.single import losses_for_one_answer
from dpojob_trainer.data.formats.survey import Sign, Survey, opens_with, quotes
from dpojob_trainer.data.formats.template_arguments import template_arguments
from dpojob_trainer.data.formats.turns import rejected_turns
from dpojob_trainer.data.row import Row
from dpojob_trainer.data.text_example import DatasetFormat, TextExample, shared_start

_LIST_OF_TEXTS = re.compile(r'\[".*"\]\Z', re.DOTALL)
_LOOK_LIKE_LISTS = (
    'The prompt and the answers look like lists, as in ["one", "two"], and train as that very text. '
    "If they are turns, write each as a list of messages, with a role and content."
)


def _looks_like_a_list(value: Any) -> bool:
    return isinstance(value, str) and bool(_LIST_OF_TEXTS.match(value))


def _without_prompt(answer: str, prompt: str) -> str:
    return answer[len(prompt) :] if answer.startswith(prompt) else answer.lstrip().removeprefix(prompt.strip())


class FormatDetector:
    """Turns rows into examples, and collects warnings about doubtful ones.

    `rows` reads the source again, for the rare row whose format cannot be told without the others. With `as_trl`,
    TRL's formats are read just as TRL reads them.
    """

    def __init__(
        self, data: Data, template: Template, rows: Callable[[], Iterator[Row]], grading: Grading, *, as_trl: bool
    ) -> None:
        self._data, self._columns, self._template, self._as_trl = data, data.columns or Columns(), template, as_trl
        self._parts = PromptParts(data, template, as_trl=as_trl)
        self._survey = Survey(data, template, rows, as_trl=as_trl)
        self._pairing = Pairing(data, rows, grading)
        self._wants_chat = self._parts.wants_chat(by_default=True)
        self.warnings: list[str] = []

    def _repeats(self, sign: Sign, row: Row, name: str, answers: list[str]) -> bool:
        return self._survey.repeats(sign, row, name, answers)

    def _prompt_column(self, row: Row, answer_columns: tuple[str, ...]) -> str | None:
        name = prompt_column(row, self._columns, self._parts.named.union(answer_columns))
        return "prompt" if self._as_trl and not self._columns.prompt and row.get("prompt") is not None else name

    def _split_texts(self, row: Row, chosen: str, rejected: str) -> tuple[str, str, str]:
        # Tokenizers attach a space to the word after it.
        length = len(chosen[: shared_start(chosen, rejected)].removesuffix(" "))
        if not self._template.is_applied_to(chosen[:length]):
            if self._data.apply_chat_template:
                problem = "data.applyChatTemplate needs a prompt, and the row has none."
                raise RowError(f"{problem} {row.found()} Set data.columns.prompt.")
            self._survey.require_prompt(row)
        return chosen[:length], chosen[length:], rejected[length:]

    def _within_answers(self, holders: list[Row], form: DatasetFormat, chosen: Any, rejected: Any) -> TextExample:
        """The example whose prompt is the start that both answers share."""
        row = holders[0]
        if self._columns.input:
            raise RowError("the prompt is inside the answers, so data.columns.input cannot be added to it. Remove it.")
        prompt: Any
        if isinstance(chosen, str):
            form, (prompt, chosen, rejected) = DatasetFormat.IMPLICIT_TEXT, self._split_texts(row, chosen, rejected)
        else:
            prompt, chosen, rejected = split_conversations(chosen, rejected)
            if not prompt and form.is_trls:
                raise RowError(
                    f'there is no "prompt", and the two answers do not start with the same message. {row.found()} '
                    "Set data.columns.prompt to one of them."
                )
            asks_again = (
                prompt and prompt[-1]["role"] == "system" and "user" in (chosen[0]["role"], rejected[0]["role"])
            )
            if not prompt or (asks_again and not self._as_trl):
                raise DroppedRow(Drop.DIFFERENT_PROMPTS)
        return TextExample(form, self._parts.completed(holders, prompt, chosen), chosen, rejected)

    def _hold_the_prompt(self, row: Row, name: str, chosen: Any, rejected: Any, *, is_named: bool) -> bool:
        """Whether the answers are whole, so that the column `name` is not their prompt, or only says it again."""
        if isinstance(chosen, str):
            if not is_named:
                return self._repeats(quotes, row, name, [chosen, rejected])
            prompt = row.get(name)
            is_quoted = isinstance(prompt, str) and quotes(prompt, [chosen, rejected])
            if not is_quoted or opens_with(prompt, [chosen]):
                return False
            if self._template.is_applied_to(chosen):
                return True
            if not self._as_trl and is_distinct(prompt) and self._repeats(quotes, row, name, [chosen, rejected]):
                raise RowError(
                    f'the answers of every row repeat "{name}" after other text, so the prompt would be doubled. '
                    "Remove all that comes before each answer itself."
                )
            return False
        if min(len(chosen), len(rejected)) < 2:
            return False
        has_question = chosen[0]["role"] != "assistant" and any(message["role"] != "system" for message in chosen[:-1])
        if is_named:
            value = row.get(name)
            return has_question and not (value and (isinstance(value, list | dict) or is_written_out(value)))
        return bool(has_question or (chosen[0] == rejected[0] and chosen[0]["role"] != "assistant"))

    def _example(self, holders: list[Row], name: str | None, chosen: Any, rejected: Any) -> TextExample:
        row, is_text = holders[0], isinstance(chosen, str)
        is_named = name is not None and (bool(self._columns.prompt) or name == "prompt")
        may_repeat = is_text and (is_named or (self._wants_chat and not self._as_trl))
        is_repeated = bool(may_repeat and name and self._repeats(opens_with, row, name, [chosen, rejected]))
        if is_repeated:
            chosen, rejected = (_without_prompt(text, row.get(name or "")) for text in (chosen, rejected))
        elif is_text and self._wants_chat and (first := transcript(chosen)) and (second := transcript(rejected)):
            if first[:-1] != second[:-1]:
                raise DroppedRow(Drop.DIFFERENT_PROMPTS)
            return self._within_answers(holders, DatasetFormat.ANTHROPIC, first, second)
        if name is None or self._hold_the_prompt(row, name, chosen, rejected, is_named=is_named):
            is_said_again = name and is_named and row.has_value(name)
            form = DatasetFormat.ULTRAFEEDBACK if is_said_again else DatasetFormat.IMPLICIT_CHAT
            example = self._within_answers(holders, form, chosen, rejected)
            return replace(example, prompt_columns=(name,) if name and is_named else ())
        start = self._parts.start(holders, name, as_messages=not is_text)
        prompt = start.prompt
        if isinstance(prompt, str):
            return TextExample(
                start.format, prompt, text_of_answer(chosen), text_of_answer(rejected), {}, start.columns
            )
        if is_text:
            # The space that parted an answer from the text before it is no part of a message.
            if start.is_transcript or (is_repeated and not self._as_trl):
                chosen, rejected = chosen.lstrip(), rejected.lstrip()
            chosen, rejected = [said("assistant", chosen)], [said("assistant", rejected)]
        # Some files keep one of the answers at the end of the conversation as well.
        last = prompt[1:][-1:]
        if (last == chosen and not is_named) if self._as_trl else last in (chosen, rejected):
            prompt = prompt[:-1]
        if len(chosen) > 1 or len(rejected) > 1:
            prompt, chosen, rejected = without_repeat(prompt, chosen, rejected)
        prompt = added_to_messages(prompt, start.additions, chosen)
        return TextExample(start.format, prompt, chosen, rejected, {}, start.columns)

    def _finished(self, holders: list[Row], example: TextExample, form: DatasetFormat | None) -> TextExample:
        for holder in holders:
            refuse_media(holder, self._parts.named)
        arguments = {}
        if not isinstance(example.prompt, str):
            if self._data.apply_chat_template is False:
                raise RowError("the row is a conversation, which needs a template. Remove data.applyChatTemplate.")
            arguments = template_arguments(holders, self._data.chat_template_kwargs or {})
        if form is None and len(holders) > 2 and example.format == DatasetFormat.IMPLICIT_CHAT:
            form = DatasetFormat.LMFLOW
        if form or arguments:
            return replace(example, format=form or example.format, template_arguments=arguments)
        return example

    def _pair(self, answers: Answers, name: str | None, pair: Pair) -> TextExample:
        row, items = answers.row, [answers.items[at] for at in pair]
        holders = [row]
        example = self._example(holders, name, *read_sides(items, self._parts, holders, row.get(name or "prompt")))
        if not (self._as_trl and example.format.is_trls and not answers.format):
            if is_empty(example.chosen) or is_empty(example.rejected):
                raise DroppedRow(Drop.EMPTY_ANSWER)
            check_weights(example)
        if _looks_like_a_list(row.get("prompt")) and all(_looks_like_a_list(item.value) for item in items):
            self.warnings[:] = [_LOOK_LIKE_LISTS]
        # An answer inside an object has a key of that object for its name, which is no column.
        columns = tuple(item.name if item.row is row else "" for item in items)
        return self._finished(holders, replace(example, answer_columns=columns), answers.format)

    def _answers(self, row: Row) -> list[Answers]:
        try:
            return rejected_turns(row, self._template) or [find_answers(row, self._columns, self._template)]
        except RowError as error:
            raise RowError(f"{error}{losses_for_one_answer(row)}") from None

    def has_pairs(self, row: Row) -> bool:
        """Whether the row has several answers, in a layout that gives pairs."""
        try:
            return any(len(answers.items) > 1 for answers in self._answers(Row(row.values)))
        except RowError:
            return False

    def pairs(self, row: Row) -> list[TextExample | Drop]:
        """The row's prompt with each of its pairs of answers, and the reason for each pair that is left out."""
        outcomes: list[TextExample | Drop] = []
        for answers in self._answers(row):
            pairs, name = self._pairing.pairs(answers), self._prompt_column(answers.row, answers.columns)
            for pair in pairs:
                try:
                    outcomes.append(pair if isinstance(pair, Drop) else self._pair(answers, name, pair))
                except DroppedRow as drop:
                    outcomes.append(drop.reason)
        return outcomes

    def _prompt_alone(self, holders: list[Row], name: str, chosen: Messages) -> TextExample:
        start = self._parts.start(holders, name, as_messages=False)
        prompt = start.prompt
        if isinstance(prompt, list):
            # A conversation for supervised training ends with the answer, which the model is now to generate.
            while prompt and prompt[-1]["role"] == "assistant" and not start.format.is_trls:
                prompt.pop()
            prompt = prompt and added_to_messages(prompt, start.additions, chosen)
        return TextExample(start.format, prompt, prompt_columns=start.columns)

    def prompt(self, row: Row) -> TextExample:
        """The row's prompt alone, for online training.

        Answers matter only where they hold the prompt, or show that it is a user's message.
        """
        name, holders, sides, answers = self._prompt_column(row, ()), [row], None, None
        try:
            answers = find_answers(row, self._columns, self._template)
            row = holders[0] = answers.row
            if len(answers.items) > 1:
                sides = read_sides(answers.items[:2], self._parts, holders, row.get(name or "prompt"))
                name = self._prompt_column(row, answers.columns)
        except (RowError, DroppedRow):
            if name is None and answers:
                raise
        if sides and (name is None or self._as_trl or isinstance(sides[0], list) or transcript(sides[0])):
            example = replace(self._example(holders, name, *sides), chosen=None, rejected=None)
        elif name:
            example = self._prompt_alone(holders, name, [said("assistant", sides[0])] if sides else [])
        else:
            raise row.missing("prompt", "data.columns.prompt")
        if is_empty(example.prompt, any_role=True):
            raise DroppedRow(Drop.EMPTY_PROMPT)
        is_in_answers = not example.prompt_columns or example.format == DatasetFormat.ULTRAFEEDBACK
        for column in answers.columns if answers and not is_in_answers else ():
            if column not in example.prompt_columns:
                row.put_back(column)
        return self._finished(holders, example, answers.format if answers else None)
