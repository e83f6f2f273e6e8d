"""The status of a DPOJob. The trainer writes `training`; the operator writes the rest."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from dpojob_api.schema import Record
from dpojob_api.spec.resolved import Resolved
from dpojob_api.status.failures import Failure

CURVE_POINTS = 48


class Phase(StrEnum):
    """Where a job is in its life."""

    PENDING = "Pending"
    QUEUED = "Queued"
    STARTING = "Starting"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Activity(StrEnum):
    """What the trainer is doing."""

    LOADING = "Loading"
    REHEARSING = "Rehearsing"
    TRAINING = "Training"
    EVALUATING = "Evaluating"
    CHECKPOINTING = "Checkpointing"
    EXPORTING = "Exporting"
    UPLOADING = "Uploading"
    DONE = "Done"


def now() -> datetime:
    """The current time, in whole seconds as Kubernetes stores it."""
    return datetime.now(UTC).replace(microsecond=0)


class SourceMetrics(Record):
    """An evaluation of the held-out rows of one source in data.mix."""

    mix: int
    """The source's place in data.mix, from 0."""
    loss: float | None = None
    """Their mean loss."""
    perplexity: float | None = None
    """For sft: their perplexity."""
    reward_accuracy: float | None = None
    """Their reward accuracy."""
    reward_margin: float | None = None
    """Their reward margin."""


class Metrics(Record):
    """The metrics of a step or of an evaluation. For kto, the good answers count as chosen, and the bad as rejected."""

    loss: float | None = None
    """The mean loss of a pair. For kto it is that of an answer, and for sft that of a token."""
    perplexity: float | None = None
    """For sft: the exponential of the answers' negative log-likelihood per token."""
    reward_accuracy: float | None = None
    """The share of pairs whose chosen answer has the higher implicit reward, which is beta times its log-probability
    ratio to the reference. Before training every pair ties, so it is 0. For simpo and orpo, a reward is beta times the
    mean log-probability of a token. For kto, each good answer is compared with each bad one."""
    reward_margin: float | None = None
    """The mean of the chosen answer's reward minus the rejected one's."""
    reward_chosen: float | None = None
    """The mean reward of a chosen answer. Below 0, the model finds those answers less likely than the reference
    does."""
    reward_rejected: float | None = None
    """The mean reward of a rejected answer."""
    logp_chosen: float | None = None
    """The mean log-probability of a whole chosen answer."""
    logp_rejected: float | None = None
    """The mean log-probability of a whole rejected answer."""
    reward_accuracy_low: float | None = None
    """In an evaluation: the lower end of the 95% interval of rewardAccuracy."""
    reward_accuracy_high: float | None = None
    """In an evaluation: the upper end of that interval."""
    length_accuracy: float | None = None
    """In an evaluation: the accuracy of the rule that the longer answer wins. Equal lengths count half."""
    likelihood_accuracy: float | None = None
    """The share of pairs whose chosen answer has the higher mean log-probability per token."""
    score: float | None = None
    """Online: the judge's mean score of an answer. An http judge gives none."""
    win_rate: float | None = None
    """Online, in an evaluation: the share of answers that beat the starting model's. A tie counts half."""
    kl: float | None = None
    """Online: an estimate of the KL divergence from the reference. It is the mean, over the answers, of an answer's
    log-probability minus the reference's. For kto it is the same over mismatched answers, and at least 0."""
    tie_rate: float | None = None
    """Online: the share of prompts whose two answers tied."""
    failure_rate: float | None = None
    """Online: the share of prompts that the judge failed on."""
    answer_length: float | None = None
    """Online: the mean number of tokens in an answer."""
    end_rate: float | None = None
    """Online: the share of answers that end within maxNewTokens."""
    sources: list[SourceMetrics] | None = None
    """In an evaluation with data.mix and data.evalFraction: the figures of each source."""


class StepMetrics(Metrics):
    """The metrics of a training step."""

    grad_norm: float | None = None
    """The gradient's norm before clipping."""
    learning_rate: float | None = None
    """The learning rate that the step used."""
    tokens_per_second: float | None = None
    """Throughput in tokens of prompts and answers, over all ranks, with each prompt counted once."""


class AnswerMetrics(Record):
    """How the model answers a few fixed prompts, beside how the starting model does."""

    prompts: int = 0
    """How many prompts it answered."""
    max_new_tokens: int | None = None
    """The most tokens that an answer could have."""
    end_rate: float | None = None
    """The share of answers that end within maxNewTokens."""
    start_end_rate: float | None = None
    """The same for the starting model."""
    repetition: float | None = None
    """The mean share of an answer's runs of four tokens that it has used before."""
    start_repetition: float | None = None
    """The same for the starting model."""
    answer_length: float | None = None
    """The mean number of tokens in an answer."""
    start_answer_length: float | None = None
    """The same for the starting model."""
    token_logp: float | None = None
    """The mean log-probability of a token of the chosen answers, in a few fixed pairs. Online training has none."""
    start_token_logp: float | None = None
    """The same for the starting model."""
    win_rate: float | None = None
    """With evaluation.judge: the share of answers that beat the starting model's. A tie counts half."""
    collapse: str | None = None
    """The evidence that the model has collapsed. A sound model has none."""


class Point(Record):
    """One point of the training curve."""

    step: int
    """The last of the steps that this point covers. They begin after the previous point."""
    loss: float | None = None
    """The mean loss of those steps."""
    reward_accuracy: float | None = None
    """The mean reward accuracy of those steps."""


class SourceCounts(Record):
    """What became of the rows of one source in data.mix."""

    rows: int
    """Rows read."""
    train: int
    """Pairs to train on."""
    per_epoch: int
    """Pairs that an epoch takes, by the source's weight."""
    eval: int
    """Held-out pairs."""
    dropped: dict[str, int]
    """Rows left out, by reason."""


class DataCounts(Record):
    """What became of the data's rows. For sft and kto it counts answers in place of pairs, and online prompts."""

    rows: int
    """Rows read, from all sources together."""
    train: int
    """Pairs to train on."""
    eval: int
    """Held-out pairs."""
    truncated: int
    """Pairs that were kept, but shortened."""
    dropped: dict[str, int]
    """Rows left out, by reason, such as tooLong or controlTokens. `kubectl dpo status` says what each means."""
    sources: list[SourceCounts] | None = None
    """With data.mix: the counts of each source, in its order."""


class Judgements(Record):
    """What became of the prompts of an online run."""

    decided: int
    """Prompts that gave a pair to train on."""
    tied: int
    """Prompts whose two answers tied."""
    failed: int
    """Prompts that the judge failed on."""


class Upload(Record):
    """How far the upload to output.hub has come."""

    repo: str
    """The repository."""
    bytes: int | None = None
    """The size of the files that have arrived, or that travel with the commit."""
    total_bytes: int | None = None
    """The size of all the files."""
    commit: str | None = None
    """The commit that holds the export, once it is there and verified."""


class TrainingStatus(Record):
    """The part of the status that the trainer writes."""

    attempt: int | None = None
    """The attempt that wrote this. The first is 1, and each restart or resumption begins another."""
    activity: Activity | None = None
    """What the trainer is doing."""
    objective: str | None = None
    """The loss: dpo, or else its type, or the types of its terms."""
    step: int | None = None
    """Steps finished."""
    total_steps: int | None = None
    """Steps in the whole run."""
    micro_batch_tokens: int | None = None
    """The most tokens in one micro-batch, in this attempt."""
    gradient_checkpointing: bool | None = None
    """Whether this attempt uses gradient checkpointing."""
    eta_seconds: int | None = None
    """Time left until the last step."""
    heartbeat_time: datetime | None = None
    """When rank 0 last reported progress, such as a finished step. It stands still while that rank is stuck."""
    metrics: StepMetrics | None = None
    """Metrics of the last step."""
    eval_metrics: Metrics | None = None
    """Metrics of the last evaluation."""
    answer_metrics: AnswerMetrics | None = None
    """How the model answered at the last check."""
    best_step: int | None = None
    """With output.best: the step of the best evaluation so far. Once the job is done, evalMetrics and answerMetrics are
    this step's."""
    curve: Annotated[list[Point], Field(max_length=CURVE_POINTS)] | None = None
    """The loss and reward accuracy of the run so far, averaged down to a few points."""
    data: DataCounts | None = None
    """How many rows were read, used, truncated and dropped."""
    judgements: Judgements | None = None
    """Online: how many prompts so far were decided, tied or failed."""
    checkpoint: str | None = None
    """Where the newest complete checkpoint is."""
    model: str | None = None
    """Where the exported model is; with mergeAdapter off, the adapter."""
    report: str | None = None
    """Where report.html is."""
    upload: Upload | None = None
    """With output.hub: how far the upload has come."""
    warnings: list[str] | None = None
    """Problems that did not stop the job but may spoil its result, each with a remedy."""


class Condition(Record):
    """A standard Kubernetes condition."""

    type: str
    """Running, Suspended, Succeeded, Failed or Finished."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """A fixed word for why."""
    message: str
    """Why, in a sentence."""
    last_transition_time: datetime
    """When status last changed."""
    observed_generation: int | None = None
    """The generation that it describes."""


_BY_TYPE = Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]})


class Status(Record):
    """The whole status of a DPOJob."""

    phase: Phase | None = None
    """Where the job is. Succeeded and Failed are final."""
    message: str | None = None
    """What the job is doing or waiting for."""
    conditions: Annotated[list[Condition], _BY_TYPE] | None = None
    """Standard conditions, for kubectl wait."""
    restarts: int | None = None
    """Restarts used, of runPolicy.maxRestarts."""
    observed_generation: int | None = None
    """The generation that this status describes."""
    start_time: datetime | None = None
    """When the operator first saw the job. This is before any wait in a queue."""
    completion_time: datetime | None = None
    """When it succeeded or failed."""
    resolved: Resolved | None = None
    """The values chosen for the defaults that depend on other fields."""
    last_failure: Failure | None = None
    """Why the job failed, or why it last started again."""
    training: TrainingStatus | None = None
    """Progress and metrics, written by the trainer."""
