"""The lines of `answers.jsonl` and `evaluation.jsonl`."""

from typing import Any

from dpojob_api.schema import Record

ANSWERS_FILE = "answers.jsonl"
EVALUATION_FILE = "evaluation.jsonl"
ANSWERS = "answers"
"""The split of the lines of `answers.jsonl`, and of those of `metrics.jsonl` that hold `AnswerMetrics`."""


class Answer(Record):
    """What a model generated for a prompt."""

    text: str
    tokens: int
    ended: bool
    repetition: float
    """The share of its runs of four tokens that it has used before."""


class AnswerLine(Record):
    """A line of `answers.jsonl`, which also has its step and split."""

    row: int
    """The row's number in its source, from 1."""
    mix: int | None = None
    """The source's place in `data.mix`, from 0."""
    held_out: bool
    prompt: Any
    """Text, or a list of messages."""
    start: Answer
    answer: Answer
    win: float | None = None
    """With evaluation.judge: 1 if the answer beats the starting model's, 0.5 for a tie, and 0 for a loss."""


class ExampleLine(Record):
    """A line of `evaluation.jsonl`: one held-out example, under the weights that the run exports.

    A single answer has the fields of the chosen one or, if it is labelled bad, of the rejected one.
    """

    step: int
    row: int
    """The row's number in its source, from 1."""
    mix: int | None = None
    """The source's place in `data.mix`, from 0."""
    reward_chosen: float | None = None
    reward_rejected: float | None = None
    logp_chosen: float | None = None
    logp_rejected: float | None = None
    length_chosen: int | None = None
    length_rejected: int | None = None
    """In scored tokens."""
    prompt: Any = None
    chosen: str | None = None
    rejected: str | None = None
    """Only the pairs with the lowest margins have these three texts."""
