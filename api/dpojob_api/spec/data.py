"""`spec.data`: which files to read, and how their rows become examples."""

from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema

from dpojob_api.schema import Count, Json, Rule, Section
from dpojob_api.spec.locations import Location, location_rule
from dpojob_api.spec.workers import Name

EVAL_FIELD = "data.eval"
DEFAULT_MAX_LENGTH = 8192
EARLIER_MAX_LENGTH = 1024
"""The first release's default, which its CRD wrote into every DPOJob."""
SPLIT_SEED = 42
"""The seed with which a new run chooses the rows that `data.evalFraction` holds out."""
TemplateKwargs = Annotated[Json, WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})]
Two = Annotated[list[Name], Field(min_length=2, max_length=2)]


class DataFile(Section):
    """One split of the data."""

    source: Location
    """Where the rows are: pvc://CLAIM/PATH, s3://BUCKET/KEY, a path, or hf://OWNER/NAME for a dataset on the Hugging
    Face Hub. It can be a JSON, JSON Lines, Parquet, CSV or TSV file, a folder or a glob of such files, or a folder
    written by the datasets library's save_to_disk."""
    split: Name | None = None
    """The split to read from a Hub dataset or a folder. Default: the only split, if there is just one. Otherwise train
    for data.train, and validation or test for data.eval."""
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
    """The names of the columns to read."""

    prompt: Name | None = None
    """The column with the prompt, as text or as chat messages. In any of these column names, a dot selects a key of a
    nested object, as in meta.question."""
    input: Name | None = None
    """A column whose text is appended to the prompt after a blank line, like Alpaca's input."""
    system: Name | None = None
    """The column with the system message."""
    chosen: Name | None = None
    """The column with the better answer."""
    rejected: Name | None = None
    """The column with the worse answer."""
    completion: Name | None = None
    """For sft and kto: the column with the row's one answer, as text or as chat messages."""
    answers: Two | None = None
    """Two columns with answers in no order of preference, in place of chosen and rejected. The label column says which
    is better."""
    label: Name | None = None
    """The column that says which of the two answers is better, or for kto whether the answer is good."""
    label_values: Two | None = None
    """Two values of the label column: the one that means the first answer is better, and the one that means the second
    is. Two numbers are the ends of a scale, whose middle is a tie. Default: the endings of the answers' column names,
    such as a and b for response_a and response_b. For kto: the value of a good answer, and that of a bad one."""
    weight: Name | None = None
    """The column with each row's weight in the loss. A row of weight 2 counts as two such rows in the same step, and
    one of weight 0 is left out. Default: every row has weight 1."""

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
            "completion",
            "cannot be set together with chosen, rejected or answers",
            "!has(self.completion) || !(has(self.chosen) || has(self.rejected) || has(self.answers))",
            lambda columns: not (columns.completion and (columns.chosen or columns.rejected or columns.answers)),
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
    """A test that a row must pass to be kept."""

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


Filters = Annotated[list[Filter], Field(max_length=64)]


class MixedFile(DataFile):
    """One of several sources to train on."""

    weight: Annotated[float, Field(gt=0, le=1000)] | None = None
    """How many times an epoch takes each of its rows. With 0.5, each epoch takes half of them, and the next one the
    other half. Default: 1."""
    columns: Columns | None = None
    """The columns to read, in place of data.columns."""
    filters: Filters | None = None
    """Keep only the rows that pass all of these tests, and those in data.filters."""
    max_samples: Count | None = None
    """Use at most this many usable pairs, answers or prompts, from the start of this source."""


class Data(Section):
    """The training and evaluation data."""

    train: DataFile | None = None
    """The data to train on."""
    mix: Annotated[list[MixedFile], Field(min_length=1, max_length=32)] | None = None
    """Several sources to train on, in place of train. Their rows are shuffled together, and each has its own counts
    and, with evalFraction, its own evaluation."""
    eval: DataFile | None = None
    """The held-out data to evaluate on."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the training prompts to hold out for evaluation, in place of eval. All pairs with the same prompt go
    to the same side. Which ones are held out does not depend on training.seed."""
    columns: Columns | None = None
    """The columns to read. Needed only if their names are not those of a dataset format that dpojob recognizes."""
    filters: Filters | None = None
    """Keep only the rows that pass all of these tests."""
    pairing: Literal["bestWorst", "all"] | None = None
    """How a row's scored or ranked answers become pairs: the best against the worst, or each against every worse one.
    With all, the pairs of a row share a step, which computes each answer once. So do consecutive rows of one prompt or
    conversation. Default: bestWorst."""
    min_score_gap: Annotated[float, Field(ge=0)] | None = None
    """Leave out pairs whose scores or ranks differ by no more than this. Default: 0, which leaves out ties. The scores
    of rows that already say which answer is chosen count only if this or pairing is set."""
    max_samples: Count | None = None
    """Use at most this many usable pairs, answers or prompts, from the start of train, before evalFraction."""
    apply_chat_template: bool | None = None
    """Whether plain-text rows are put through the model's chat template, as a user's message and the assistant's
    answers. Default: true for rows with a prompt, if the model has a chat template. Text that is already in the
    template's form never goes through it again."""
    chat_template_kwargs: TemplateKwargs | None = None
    """Variables for the chat template, such as enable_thinking. Serve the model with the same. A row's own
    chat_template_kwargs come first."""
    max_length: Annotated[int, Field(ge=2, le=2**24)] | None = None
    """The most tokens in a prompt and its longer answer together. A longer pair loses its oldest turns. If it is still
    too long, it is cut where this is set, and otherwise left out. Default: 8192, or the model's context if that is
    less."""
    max_prompt_length: Count | None = None
    """The most tokens in a prompt. A longer prompt loses its oldest turns, and then the start of its text."""

    rules = (
        Rule(
            "train",
            "required, unless mix takes its place. Set exactly one of the two",
            "has(self.train) != has(self.mix)",
            lambda data: (data.train is None) != (data.mix is None),
        ),
        Rule(
            "maxSamples",
            "cannot be set together with mix. Give each of its sources its own",
            "!(has(self.mix) && has(self.maxSamples))",
            lambda data: data.mix is None or data.max_samples is None,
        ),
        Rule(
            "columns",
            "applies to no source, because each one in mix has its own. Move its fields there",
            "!has(self.columns) || !has(self.mix) || has(self.eval) || self.mix.exists(file, !has(file.columns))",
            lambda data: not (data.columns and data.mix and not data.eval and all(file.columns for file in data.mix)),
        ),
        Rule(
            "evalFraction",
            "cannot be set together with eval",
            "!(has(self.eval) && has(self.evalFraction))",
            lambda data: data.eval is None or data.eval_fraction is None,
        ),
        Rule(
            "maxPromptLength",
            "must be less than maxLength",
            "!has(self.maxPromptLength)"
            f" || self.maxPromptLength < (has(self.maxLength) ? self.maxLength : {DEFAULT_MAX_LENGTH})",
            lambda data: (data.max_prompt_length or 0) < (data.max_length or DEFAULT_MAX_LENGTH),
        ),
    )

    def training_files(self) -> dict[str, DataFile]:
        """The sources to train on, by field."""
        mixed: dict[str, DataFile] = {f"data.mix[{number}]": file for number, file in enumerate(self.mix or ())}
        return {"data.train": self.train} if self.train else mixed

    def files(self) -> dict[str, DataFile]:
        """The sources to train on and then the held-out one, by field."""
        return self.training_files() | ({EVAL_FIELD: self.eval} if self.eval else {})

    def columns_in_use(self) -> list[Columns]:
        """The columns of each source that has any named."""
        return [columns for field in self.files() if (columns := self.for_file(field).columns)]

    def for_file(self, field: str) -> "Data":
        """These settings, with the columns, filters and maxSamples that hold for one source."""
        if isinstance(file := self.files()[field], MixedFile):
            filters = [*(self.filters or ()), *(file.filters or ())]
            own = {"columns": file.columns or self.columns, "filters": filters, "max_samples": file.max_samples}
            return self.model_copy(update=own)
        return self.model_copy(update={"max_samples": None}) if field == EVAL_FIELD else self
