"""Finds the prompt and the one answer in a row, for SFT and KTO."""

from dataclasses import replace

from dpojob_trainer.data.errors import Drop, DroppedRow, RowError
from dpojob_trainer.data.formats import single
from dpojob_trainer.data.formats.answers import Answer
from dpojob_trainer.data.formats.beside import added_to_messages
from dpojob_trainer.data.formats.columns import CONVERSATIONS, DOCUMENT
from dpojob_trainer.data.formats.detect import FormatDetector
from dpojob_trainer.data.formats.messages import Messages, transcript
from dpojob_trainer.data.formats.prompt_parts import is_empty_message
from dpojob_trainer.data.formats.sides import check_weights, is_empty, read_sides
from dpojob_trainer.data.formats.survey import Sign
from dpojob_trainer.data.formats.turns import by_turn, is_skipped
from dpojob_trainer.data.row import Row, as_text, is_blank
from dpojob_trainer.data.text_example import DatasetFormat, TextExample

_WHOLE = (DatasetFormat.IMPLICIT_CHAT, DatasetFormat.ULTRAFEEDBACK, DatasetFormat.ANTHROPIC)
_NAME_THE_ANSWER = "If its answer is in another column, name that in data.columns.completion."


class SingleDetector(FormatDetector):
    """Reads prompts in every format that pairs can have, by taking the answer for both sides of a pair."""

    def _repeats(self, sign: Sign, row: Row, name: str, answers: list[str]) -> bool:
        """One answer of a pair is read as the pair would be. A lone one may well begin with a text that it edits."""
        return bool(self._columns.completion) and self.has_pairs(row) and super()._repeats(sign, row, name, answers)

    def _split(self, messages: Messages, *, last_only: bool) -> tuple[Messages, Messages]:
        prompt, answer = single.split_conversation(messages, last_only=last_only)
        if len(prompt) + len(answer) < len(messages):
            if last_only:
                problem = "the conversation ends with a message that nothing answers, so the label has no answer."
                raise RowError(f"{problem} {_NAME_THE_ANSWER} Otherwise remove that message.")
            self.warnings[:] = [f"A conversation's last message has no answer, and is not read. {_NAME_THE_ANSWER}"]
        return prompt, answer

    def _in_a_column(self, holders: list[Row], column: str, *, last_only: bool) -> TextExample:
        row, name = holders[0], self._prompt_column(holders[0], (column,))
        if is_blank(value := row.take(column)):
            raise DroppedRow(Drop.EMPTY_ANSWER)
        sides = read_sides([Answer(row, column, value)] * 2, self._parts, holders, row.get(name or "prompt"))
        if name is None and isinstance(sides[0], str) and not (self._wants_chat and transcript(sides[0])):
            raise row.missing("prompt", "data.columns.prompt")
        example = self._example(holders, name, *sides)
        prompt, answer = example.prompt, example.chosen
        if example.format in _WHOLE:
            prompt, answer = self._split(prompt + answer, last_only=last_only)
        return replace(example, prompt=prompt, chosen=answer, rejected=None, answer_columns=(column,))

    def _in_a_conversation(self, holders: list[Row], name: str, *, last_only: bool) -> TextExample:
        start = self._parts.start(holders, name, as_messages=False)
        if isinstance(start.prompt, str) or all(message["role"] != "assistant" for message in start.prompt):
            if name not in CONVERSATIONS:
                raise holders[0].missing("completion", "data.columns.completion")
            raise DroppedRow(Drop.EMPTY_ANSWER)
        prompt, answer = self._split(start.prompt, last_only=last_only)
        prompt = added_to_messages(prompt, start.additions, answer)
        return TextExample(start.format, prompt, answer, prompt_columns=start.columns)

    def _document(self, holders: list[Row], *, last_only: bool) -> TextExample:
        """Text of which every token is scored, unless it is a transcript."""
        if DOCUMENT not in (row := holders[0]):
            raise row.missing("completion", "data.columns.completion")
        text = as_text(row.take(DOCUMENT)) or ""
        if self._wants_chat and (turns := transcript(text)):
            prompt, answer = self._split(turns, last_only=last_only)
            return TextExample(DatasetFormat.ANTHROPIC, self._parts.completed(holders, prompt, answer), answer)
        if self._template.is_applied_to(text):
            raise RowError(
                f'"{DOCUMENT}" is already in the chat template\'s form, so the answers cannot be told from the rest. '
                'Give the conversation as "messages", or split the text into "prompt" and "completion".'
            )
        for_prompts = {
            "applyChatTemplate": self._data.apply_chat_template,
            "columns.system": self._columns.system,
            "columns.input": self._columns.input,
        }
        if name := next(filter(for_prompts.get, for_prompts), None):
            raise RowError(f"data.{name} needs a prompt, and the row has none. {row.found()} Remove it.")
        return TextExample(DatasetFormat.DOCUMENT, "", text)

    def _refuse_pairs(self, row: Row, *, is_labelled: bool) -> None:
        columns, takes = self._columns, "kto takes one with a label" if is_labelled else "sft takes one here"
        if not columns.completion and self.has_pairs(row):
            raise RowError(
                f"the row has several answers to compare, and {takes}. For such rows, set loss.type to sigmoid, which "
                "is DPO, or to simpo or orpo. To train on one of the answers, name its column in "
                "data.columns.completion."
            )
        if columns.chosen or columns.rejected or columns.answers:
            raise RowError(
                f"data.columns names the answers of a pair, and {takes}. Name that one in data.columns.completion, and "
                "remove chosen, rejected and answers."
            )

    def _turns(self, example: TextExample) -> list[TextExample | Drop]:
        """The example or, if some of its turns are not to be learned, one for each of the others."""
        turns = (
            [] if isinstance(example.chosen, str) else [each for each in example.chosen if each["role"] == "assistant"]
        )
        if not any(is_skipped(turn) or is_empty_message(turn) for turn in turns):
            return [example]
        return [Drop.EMPTY_ANSWER if is_empty(turn.chosen) else turn for turn in by_turn(example)] or [Drop.ZERO_WEIGHT]

    def answers(self, row: Row, *, is_labelled: bool) -> list[TextExample | Drop]:
        """The row's examples, and the reason for each that is left out. A label is about the last reply."""
        self._refuse_pairs(row, is_labelled=is_labelled)
        is_desirable = single.is_desirable(row, self._columns) if is_labelled else True
        if not is_labelled:
            single.refuse_bad_answer(row, self._columns)
        holders = [row]
        if column := single.completion_column(row, self._columns):
            example = self._in_a_column(holders, column, last_only=is_labelled)
        elif name := self._columns.prompt or single.whole_conversation(row) or self._prompt_column(row, ()):
            example = self._in_a_conversation(holders, name, last_only=is_labelled)
        else:
            example = self._document(holders, last_only=is_labelled)
        if is_empty(example.chosen):
            raise DroppedRow(Drop.EMPTY_ANSWER)
        example = replace(self._finished(holders, example, None), is_desirable=is_desirable)
        outcomes: list[TextExample | Drop] = [example] if is_labelled else self._turns(example)
        for outcome in outcomes:
            if isinstance(outcome, TextExample):
                check_weights(outcome)
        return outcomes
