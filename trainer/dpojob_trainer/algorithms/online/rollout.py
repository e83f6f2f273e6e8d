"""Two answers to a prompt, and what a judge makes of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from dpojob_trainer.data.example import Prompt


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    text: str
    """All that the model wrote, but for the token that ended it."""
    ended: bool
    log_probability: float = 0
    separator: str = ""
    """The space, if any, that the policy's chat template puts before a message, and so teaches the model to write."""


@dataclass(frozen=True)
class Rollout:
    prompt: Prompt
    completions: tuple[Completion, Completion]

    @property
    def is_open(self) -> bool:
        return self.completions[0].text != self.completions[1].text

    def formatted(self, side: int) -> Any:
        """In the prompt's own form: text, or a list of one message."""
        text = self.completions[side].text
        return text if isinstance(self.prompt.given, str) else [{"role": "assistant", "content": text}]


@dataclass(frozen=True)
class Verdict:
    winner: int | None = None
    """0 or 1. None for a tie, and for a failure."""
    scores: tuple[float, float] | None = None
    failure: str | None = None
    """Why there is no judgement."""
    declined: bool = False
    """The failure is the judge's own choice."""
    retryable: bool = False
    """The failure is of a kind that time may mend."""

    @classmethod
    def of(cls, first: float, second: float) -> Self:
        if first != first or second != second:
            return cls(failure="it gave None or NaN for a score", declined=True)
        return cls(None if first == second else int(second > first), (first, second))


@dataclass(frozen=True)
class Moment:
    done: int
    steps: int


class Judge(Protocol):
    field: str
    """Its place in the spec."""

    def __call__(self, rollouts: Sequence[Rollout], moment: Moment) -> list[Verdict]:
        """Every rank calls it, with its own share, which can be empty."""
