"""Tokenizes as runs in formats 1 and 2 did, so that such a run ends with the tokens and the split that it began with.

They split a conversation where the tokens of its prompt and of its two whole renderings part, and scored all the rest.
"""

from collections.abc import Sequence
from typing import Any

from dpojob_trainer.data.chat.dialect import Dialect
from dpojob_trainer.data.chat.renderer import Renderer
from dpojob_trainer.data.errors import Drop
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.formats.messages import Messages
from dpojob_trainer.data.text_example import TextExample
from dpojob_trainer.data.tokens import (
    Ids,
    PlainText,
    check_size,
    split_at_first_difference,
    template_budget,
    template_ids,
    text_ids,
)

# A template may follow its last end-of-sequence token with a line break or two.
_ENDING_TOKENS = 4
_NOTE = (
    "This run, or the one that it carries on from, began in an earlier release. It keeps that release's defaults, "
    "tokens and truncation. A new run from the start would get today's."
)


class EarlierEncoder:
    """Stands in for `Encoder`."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        self._plain, self._renderer = PlainText(tokenizer, max_length), Renderer(tokenizer)
        self._dialect: Dialect | None = None
        self.notes = {_NOTE}

    def is_applied_to(self, prompt: str) -> bool:
        return False

    def _ids(self, messages: Messages, example: TextExample, *, prompts: bool) -> Ids:
        tokenizer, arguments = self._tokenizer, example.template_arguments
        with template_budget():
            self._dialect = self._dialect or Dialect(self._renderer, arguments)
            text = self._renderer(messages := self._dialect.written(messages), arguments, prompts=prompts)
        check_size(text, self._max_length, from_template=True)
        if self._renderer.text_is_enough:
            ids = text_ids([text], tokenizer, add_special_tokens=False)[0]
        else:
            ids = template_ids(messages, tokenizer, add_generation_prompt=prompts, **arguments)
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        if not prompts and messages[-1].get("content", "")[-len(tokenizer.eos_token) :] == tokenizer.eos_token:
            for at in range(len(ids) - 1, max(len(ids) - _ENDING_TOKENS, 0), -1):
                if ids[at] == ids[at - 1] == eos:
                    del ids[at]
                    break
        return ids[1:] if ids[:2] == [bos] * 2 and bos != eos else ids

    def _example(self, example: TextExample) -> Example:
        if isinstance(example.prompt, str):
            answers = [text.removesuffix(self._tokenizer.eos_token) for text in example.answers]
            example = example.with_answers(*answers)
            return self._plain.examples([example], [[self._tokenizer.eos_token_id] * len(answers)])[0]
        wholes = [self._ids(example.prompt + answer, example, prompts=False) for answer in example.answers]
        return split_at_first_difference(self._ids(example.prompt, example, prompts=True), wholes, self._plain.start)

    def encode(self, examples: Sequence[TextExample]) -> list[Example | Drop]:
        return list(map(self._example, examples))
