"""A row as the tokenizer gets it, whichever layout it had."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from dpojob_api.schema import Json


class DatasetFormat(StrEnum):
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

    @property
    def is_trls(self) -> bool:
        """These are taken as TRL takes them: the prompt is complete, and an answer may be empty."""
        return self in (
            DatasetFormat.TEXT,
            DatasetFormat.IMPLICIT_TEXT,
            DatasetFormat.CHAT,
            DatasetFormat.IMPLICIT_CHAT,
        )


@dataclass(frozen=True)
class TextExample:
    """The three parts are all text, or all lists of messages. For online training there are no answers."""

    layout: DatasetFormat
    prompt: Any
    chosen: Any = None
    rejected: Any = None
    template_arguments: Json = field(default_factory=dict)
    prompt_columns: tuple[str, ...] = ()


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many leading items they have in common."""
    if second[: len(first)] == first:
        return len(first)
    return next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
