"""The report of `dpojob validate --json`."""

from typing import NotRequired, TypedDict

Band = TypedDict("Band", {"from": int, "to": int, "rows": int})
"""A bar of the histogram: the rows whose length is between `from` and `to`, both included."""


class Lengths(TypedDict):
    """The tokens in a row before truncation: a prompt and its longer answer, or for an online job the prompt."""

    median: int
    p95: int
    longest: int
    histogram: list[Band]


class Cut(TypedDict):
    """What truncation at `limit` tokens does: the prompts and the answers that it shortens, and the tokens lost."""

    limit: int
    prompts: int
    answers: int
    tokens: int


class SourceCounts(TypedDict):
    """What becomes of the rows of one source in `data.mix`."""

    rows: int
    train: int
    perEpoch: int
    eval: int
    dropped: dict[str, int]


class Counts(TypedDict):
    """What becomes of the rows. The optional counts need the tokenizer."""

    rows: int
    train: NotRequired[int]
    eval: NotRequired[int]
    truncated: NotRequired[int]
    dropped: dict[str, int]
    """Rows left out, by reason."""
    sources: NotRequired[list[SourceCounts]]


class Span(TypedDict):
    """A stretch of tokens that are all scored, or all not."""

    text: str
    scored: bool


class SamplePart(TypedDict):
    """A prompt or an answer, as the model sees it."""

    text: str
    ids: list[int]
    scored: bool
    """Whether any of its tokens count in the loss."""
    scoredText: NotRequired[str]
    """Of an answer: the tokens that count in the loss, decoded."""
    spans: NotRequired[list[Span]]
    """Of an answer: its text, split where scoring starts or stops."""


class Error(TypedDict):
    """Why the job is not valid."""

    reason: str
    message: str


class ValidateReport(TypedDict):
    """The whole report. `steps`, `lengths`, `cut` and `sample` need the tokenizer and every data file."""

    valid: bool
    checked: list[str]
    """Any of: spec, tokenizer, reward model, checkpoint, data, reference, rows."""
    notChecked: list[str]
    """Why each of the other checks could not run on this machine."""
    warnings: list[str]
    files: NotRequired[list[str]]
    layouts: NotRequired[dict[str, int]]
    """Rows, by the name of their format."""
    unusedColumns: NotRequired[list[str]]
    """The columns that nothing reads."""
    notes: NotRequired[list[str]]
    """What is changed in the rows or in the model, so that the two fit. Nothing here needs mending."""
    data: NotRequired[Counts]
    steps: NotRequired[int]
    lengths: NotRequired[Lengths]
    cut: NotRequired[Cut]
    sample: NotRequired[dict[str, SamplePart]]
    """The first row's `prompt`, and for an offline job its `chosen` and `rejected`, or its one `completion`."""
    error: NotRequired[Error]
