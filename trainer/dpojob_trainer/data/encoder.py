"""Turns rows into token ids, whether they are conversations or plain text."""

from collections.abc import Sequence
from typing import Any

from dpojob_trainer.data.chat.control import checked, checked_answer
from dpojob_trainer.data.chat.conversations import Conversations, Rendered
from dpojob_trainer.data.chat.stops import Markers
from dpojob_trainer.data.chat.turn_tokenizer import TurnTokenizer
from dpojob_trainer.data.errors import Drop, DroppedRow
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.text_example import TextExample
from dpojob_trainer.data.tokens import Ids, PlainText, check_size, template_budget, template_ids


class Encoder:
    """Encodes a batch of rows, with no truncation. An example of online training has no completions."""

    def __init__(self, tokenizer: Any, stop_ids: Sequence[int], max_length: int) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        self._markers = markers = Markers(tokenizer, stop_ids)
        self._plain, self._conversations = PlainText(tokenizer, max_length), Conversations(tokenizer, markers)
        self._turns = TurnTokenizer(tokenizer, markers)
        self.is_applied_to, self.notes = markers.is_applied_to, self._conversations.notes

    def _rendered(self, example: TextExample) -> Rendered:
        names = ("the answer",) if example.rejected is None else ("the chosen answer", "the rejected answer")
        prompt = checked(example.prompt, self._markers)
        answers = {name: checked(answer, self._markers) for name, answer in zip(names, example.answers, strict=False)}
        rendered = self._conversations.render(prompt, answers, example.template_arguments)
        for side in rendered.sides:
            check_size("".join(side), self._max_length, from_template=True)
        return rendered

    def _own_ids(self, rendered: Rendered) -> Ids:
        messages = self._conversations.as_given_to_the_template(rendered)
        return template_ids(messages, self._tokenizer, add_generation_prompt=True, **rendered.arguments)

    def _encode_conversations(self, examples: dict[int, TextExample], results: dict[int, Example | Drop]) -> None:
        rows: dict[int, Rendered] = {}
        with template_budget():
            for number, example in examples.items():
                try:
                    rows[number] = self._rendered(example)
                except DroppedRow as drop:
                    results[number] = drop.reason
        is_simple = self._conversations.renderer.text_is_enough
        known = {} if is_simple else {row.served: self._own_ids(row) for row in rows.values()}
        results.update(zip(rows, self._turns.examples([row.sides for row in rows.values()], known), strict=True))

    def _encode_texts(self, examples: dict[int, TextExample], results: dict[int, Example | Drop]) -> None:
        markers, rows, ends = self._markers, dict[int, TextExample](), []
        for number, example in examples.items():
            is_templated = markers.is_applied_to(example.prompt)
            try:
                answers = [checked_answer(text, markers, is_turn=is_templated) for text in example.answers]
            except DroppedRow as drop:
                results[number] = drop.reason
                continue
            rows[number] = example.with_answers(*(text for text, _ in answers))
            usual = markers.end_of_turn if is_templated else self._tokenizer.eos_token
            ends.append([markers.ids[stop or usual] for _, stop in answers])
        results.update(zip(rows, self._plain.examples(list(rows.values()), ends), strict=True))

    def encode(self, examples: Sequence[TextExample]) -> list[Example | Drop]:
        """Each row's example, or why it has none. After a RowError, try the rows one at a time to find its place."""
        results: dict[int, Example | Drop] = {}
        for is_text, encode in ((True, self._encode_texts), (False, self._encode_conversations)):
            if group := {at: row for at, row in enumerate(examples) if isinstance(row.prompt, str) == is_text}:
                encode(group, results)
        return [results[number] for number in range(len(examples))]
