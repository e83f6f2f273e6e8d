"""`spec.data`."""

from typing import Annotated

from pydantic import Field

from dpojob_api.schema import Count, Rule, Section
from dpojob_api.spec.locations import Location, location_rule
from dpojob_api.spec.workers import Name

Two = Annotated[list[Name], Field(min_length=2, max_length=2)]


class DataFile(Section):
    source: Location
    """A JSON, JSON Lines, Parquet, CSV or TSV file, a folder or a glob of them, or a save_to_disk folder, as
    pvc://CLAIM/PATH, s3://BUCKET/KEY or a path. Or a Hub dataset, as hf://OWNER/NAME."""
    split: Name | None = None
    """The split of a Hub dataset or a folder. Default: its only one; else train, or for eval, validation or test."""
    subset: Name | None = None
    """The configuration or subfolder of a Hub dataset or a folder. Default: the dataset's own default."""
    revision: Name | None = None
    """A branch, tag or commit of a Hub dataset. Default: main."""

    rules = (
        location_rule("source", hub=True),
        Rule(
            "revision",
            "applies only to a dataset on the Hub, given as hf://OWNER/NAME",
            "!has(self.revision) || self.source.startsWith('hf://')",
            lambda file: file.revision is None or file.source.startswith("hf://"),
        ),
    )


class Columns(Section):
    prompt: Name | None = None
    """The column with the prompt, as text or messages. In each of these names, a dot reaches into an object."""
    input: Name | None = None
    """A column with text to add to the prompt, after a blank line."""
    system: Name | None = None
    """The column with the system message."""
    chosen: Name | None = None
    """The column with the better answer."""
    rejected: Name | None = None
    """The column with the worse answer."""
    answers: Two | None = None
    """Two columns with answers, in place of chosen and rejected. The label says which is better."""
    label: Name | None = None
    """The column that says which of two answers is better."""
    label_values: Two | None = None
    """The label that means the first answer, and the one that means the second. Default: the ends of their columns'
    names, such as a and b."""

    rules = (
        Rule(
            "answers",
            "neither it, label nor labelValues can be set together with chosen or rejected",
            "!(has(self.chosen) || has(self.rejected))"
            " || !(has(self.answers) || has(self.label) || has(self.labelValues))",
            lambda columns: (
                not (
                    (columns.chosen or columns.rejected) and (columns.answers or columns.label or columns.label_values)
                )
            ),
        ),
        Rule(
            "rejected",
            "must differ from chosen",
            "!has(self.chosen) || !has(self.rejected) || self.chosen != self.rejected",
            lambda columns: columns.chosen is None or columns.chosen != columns.rejected,
        ),
        Rule(
            "labelValues",
            "must be two different values",
            "!has(self.labelValues) || size(self.labelValues) != 2 || self.labelValues[0] != self.labelValues[1]",
            lambda columns: columns.label_values is None or columns.label_values[0] != columns.label_values[1],
        ),
    )


class Filter(Section):
    column: Name
    """The column to test. A row with no value there is left out."""
    min: float | None = None
    """The lowest number to keep."""
    max: float | None = None
    """The highest number to keep."""
    values: Annotated[list[Name], Field(min_length=1, max_length=256)] | None = None
    """The values to keep, as text."""

    rules = (
        Rule(
            "max",
            "must be at least min",
            "!has(self.min) || !has(self.max) || self.min <= self.max",
            lambda test: test.min is None or test.max is None or test.min <= test.max,
        ),
    )


class Data(Section):
    train: DataFile
    """The pairs to train on."""
    eval: DataFile | None = None
    """Held-out pairs."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of train's prompts to hold out, in place of eval. No prompt lands on both sides."""
    columns: Columns | None = None
    """The columns to read, where their names are not those of a known layout."""
    filters: Annotated[list[Filter], Field(max_length=64)] | None = None
    """Tests that a row of train or eval must all pass."""
    max_samples: Count | None = None
    """Take only this many of train's usable rows, from its start, before evalFraction splits them."""
    apply_chat_template: bool | None = None
    """Whether rows of text become a user's message and the assistant's answers. Default: false for TRL's text layouts
    and for a model with no chat template, and otherwise true."""
    max_length: int = Field(default=1024, ge=2, le=2**24)
    """The most tokens in a prompt and its longer answer together."""
    max_prompt_length: Count | None = None
    """The most tokens in a prompt. A longer one loses its start."""

    rules = (
        Rule(
            "evalFraction",
            "cannot be set together with eval",
            "!(has(self.eval) && has(self.evalFraction))",
            lambda data: data.eval is None or data.eval_fraction is None,
        ),
        Rule(
            "maxPromptLength",
            "must be less than maxLength",
            "!has(self.maxPromptLength) || self.maxPromptLength < self.maxLength",
            lambda data: (data.max_prompt_length or 0) < data.max_length,
        ),
    )
