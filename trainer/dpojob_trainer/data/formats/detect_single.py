"""Finds the prompt and the one answer in a row, for SFT and KTO."""

from dataclasses import replace
from typing import Any

from dpojob_trainer.data.errors import Drop, DroppedRow, RowError
from dpojob_trainer.data.formats import single
from dpojob_trainer.data.formats.answers import Answer
from dpojob_trainer.data.formats.beside import added_to_messages
from dpojob_trainer.data.formats.columns import DOCUMENT
from dpojob_trainer.data.formats.detect import FormatDetector
from dpojob_trainer.data.formats.messages import transcript
from dpojob_trainer.data.formats.sides import check_weights, is_empty, read_sides
from dpojob_trainer.data.formats.turns import by_turn, is_skipped
from dpojob_trainer.data.row import Row, as_text, is_blank
from dpojob_trainer.data.text_example import DatasetFormat, TextExample


class SingleDetector(FormatDetector):
    """Reads prompts in every format that pairs can have, by taking the answer for both sides of a pair."""

    def _values(self, row: Row) -> list[Any]:
        name = single.completion_column(row, self._columns)
        return [row.get(name)] * 2 if name else []

    def _in_a_column(self, holders: list[Row], column: str) -> TextExample:
        row, name = holders[0], self._prompt_column(holders[0], (column,))
        if is_blank(value := row.take(column)):
            raise DroppedRow(Drop.EMPTY_ANSWER)
        sides = read_sides([Answer(row, column, value)] * 2, self._parts, holders, row.get(name or "prompt"))
        if name is None and isinstance(sides[0], str) and not (self._wants_chat and transcript(sides[0])):
            raise row.missing("prompt", "data.columns.prompt")
        return replace(self._example(holders, name, *sides), rejected=None, answer_columns=(column,))

    def _in_a_conversation(self, holders: list[Row], name: str, *, last_only: bool) -> TextExample:
        start = self._parts.start(holders, name, as_messages=False)
        if isinstance(start.prompt, str) or all(message["role"] != "assistant" for message in start.prompt):
            if isinstance(holders[0].get(name), str) and not name.startswith(("messages", "conversation")):
                raise holders[0].missing("completion", "data.columns.completion")
            raise DroppedRow(Drop.EMPTY_ANSWER)
        prompt, answer = single.split_conversation(start.prompt, last_only=last_only)
        prompt = added_to_messages(prompt, start.additions, answer)
        return TextExample(start.format, prompt, answer, prompt_columns=start.columns)

    def _document(self, row: Row, *, last_only: bool) -> TextExample:
        """Text of which every token is scored, unless it is a transcript."""
        if DOCUMENT not in row:
            raise row.missing("completion", "data.columns.completion")
        text = as_text(row.take(DOCUMENT)) or ""
        if self._wants_chat and (turns := transcript(text)):
            return TextExample(DatasetFormat.ANTHROPIC, *single.split_conversation(turns, last_only=last_only))
        if self._data.apply_chat_template:
            raise RowError(f"data.applyChatTemplate needs a prompt, and the row has none. {row.found()} Remove it.")
        return TextExample(DatasetFormat.DOCUMENT, "", text)

    def _refuse_pairs(self, row: Row, *, is_labelled: bool) -> None:
        if self._columns.completion or not self.has_pairs(row):
            return
        problem = "kto takes one answer with a label" if is_labelled else "sft has had rows with one answer"
        raise RowError(
            f"the row has several answers to compare, and {problem}. For such rows, set loss.type to sigmoid, which is "
            "DPO, or to simpo or orpo. To train on one of the answers, name its column in data.columns.completion."
        )

    def answers(self, row: Row, *, is_labelled: bool) -> list[TextExample | Drop]:
        """The row's example, or one for each turn that trains if some do not. A label is about the last reply."""
        self._refuse_pairs(row, is_labelled=is_labelled)
        is_desirable = single.is_desirable(row, self._columns) if is_labelled else True
        if not is_labelled:
            single.refuse_bad_answer(row, self._columns)
        holders = [row]
        if column := single.completion_column(row, self._columns):
            example = self._in_a_column(holders, column)
        elif name := self._prompt_column(row, ()):
            example = self._in_a_conversation(holders, name, last_only=is_labelled)
        else:
            example = self._document(row, last_only=is_labelled)
        if is_empty(example.chosen):
            raise DroppedRow(Drop.EMPTY_ANSWER)
        example = replace(self._finished(holders, example, None), is_desirable=is_desirable)
        skips = not is_labelled and not isinstance(example.chosen, str) and any(map(is_skipped, example.chosen))
        examples = by_turn(example) if skips else [example]
        for each in examples:
            check_weights(each)
        return [*examples] or [Drop.ZERO_WEIGHT]
