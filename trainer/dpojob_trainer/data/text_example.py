"""A row as the tokenizer gets it, whichever format it had."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from dpojob_api.schema import Json


class DatasetFormat(StrEnum):
    """The arrangements of columns that are recognised. The values appear in reports."""

    TEXT = "text"
    IMPLICIT_TEXT = "text, implicit prompt"
    CHAT = "chat"
    IMPLICIT_CHAT = "chat, implicit prompt"
    ULTRAFEEDBACK = "UltraFeedback"
    SHAREGPT = "ShareGPT"
    MESSAGES = "messages"
    ALPACA = "Alpaca"
    ORCA = "Orca"
    OPENAI = "OpenAI"
    ANTHROPIC = "Anthropic transcripts"
    LABELLED = "two answers and a label"
    SCORED = "ranked or scored answers"
    LLAMA_FACTORY = "LLaMA-Factory"
    LMFLOW = "LMFlow"
    SWIFT = "ms-swift"
    VERTEX = "Vertex"
    NOVA = "Nova"
    REJECTED_TURNS = "rejected answers in a conversation"
    DOCUMENT = "text with no prompt"

    @property
    def is_trls(self) -> bool:
        """Whether it is one of TRL's formats, in which plain text is joined with nothing between prompt and answer."""
        return self in (
            DatasetFormat.TEXT,
            DatasetFormat.IMPLICIT_TEXT,
            DatasetFormat.CHAT,
            DatasetFormat.IMPLICIT_CHAT,
        )


@dataclass(frozen=True)
class TextExample:
    """A prompt and its answers, all as text or all as lists of messages.

    A single answer is in `chosen`, whatever its label. Online training has no answers.
    """

    format: DatasetFormat
    prompt: Any
    chosen: Any = None
    rejected: Any = None
    template_arguments: Json = field(default_factory=dict)
    prompt_columns: tuple[str, ...] = ()
    answer_columns: tuple[str, ...] = field(default=(), compare=False)
    """The columns that the chosen and the rejected answer came from."""
    is_desirable: bool = True

    @property
    def answers(self) -> tuple[Any, ...]:
        return tuple(answer for answer in (self.chosen, self.rejected) if answer is not None)

    def with_answers(self, *answers: Any) -> "TextExample":
        chosen, rejected, *_ = *answers, None, None
        return replace(self, chosen=chosen, rejected=rejected)


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many leading items they have in common."""
    if second[: len(first)] == first:
        return len(first)
    return next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
