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
    PENDING = "Pending"
    QUEUED = "Queued"
    STARTING = "Starting"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Activity(StrEnum):
    LOADING = "Loading"
    REHEARSING = "Rehearsing"
    TRAINING = "Training"
    EVALUATING = "Evaluating"
    CHECKPOINTING = "Checkpointing"
    EXPORTING = "Exporting"
    DONE = "Done"


def now() -> datetime:
    """Kubernetes keeps whole seconds."""
    return datetime.now(UTC).replace(microsecond=0)


class Metrics(Record):
    loss: float | None = None
    """The mean loss of a pair."""
    reward_accuracy: float | None = None
    """The share of pairs whose chosen answer has the higher reward. Before training every pair ties, so it is 0."""
    reward_margin: float | None = None
    """The mean of the chosen answer's reward less the rejected one's."""
    likelihood_accuracy: float | None = None
    """The share of pairs whose chosen answer has the higher mean log-probability per token."""
    score: float | None = None
    """Online: the judge's mean score of an answer. An http judge gives none."""
    win_rate: float | None = None
    """Online, in an evaluation: the share of answers that beat the starting model's. A tie counts half."""
    kl: float | None = None
    """Online: an answer's log-probability less the reference's, as a mean over the answers."""
    tie_rate: float | None = None
    """Online: the share of prompts whose two answers tied."""
    failure_rate: float | None = None
    """Online: the share of prompts that the judge failed on."""
    answer_length: float | None = None
    """Online: the mean number of tokens in an answer."""
    end_rate: float | None = None
    """Online: the share of answers that end within maxNewTokens."""


class StepMetrics(Metrics):
    grad_norm: float | None = None
    """The gradient's norm before clipping."""
    learning_rate: float | None = None
    """The rate that the step used."""
    tokens_per_second: float | None = None
    """Tokens of prompts and answers, over all ranks, with each prompt counted once."""


class Point(Record):
    step: int
    """The last of the steps since the point before."""
    loss: float | None = None
    """Their mean loss."""
    reward_accuracy: float | None = None
    """Their mean reward accuracy."""


class DataCounts(Record):
    rows: int
    """Rows read, from both files."""
    train: int
    """Pairs to train on."""
    eval: int
    """Held-out pairs."""
    truncated: int
    """Pairs that were kept, but shortened."""
    dropped: dict[str, int]
    """Rows left out, by reason."""


class Judgements(Record):
    decided: int
    """Prompts that gave a pair to train on."""
    tied: int
    """Prompts whose two answers tied."""
    failed: int
    """Prompts that the judge failed on."""


class TrainingStatus(Record):
    attempt: int | None = None
    """The attempt that wrote this, from 1."""
    activity: Activity | None = None
    """What the trainer is doing."""
    step: int | None = None
    """Steps finished."""
    total_steps: int | None = None
    """Steps in the whole run."""
    micro_batch_tokens: int | None = None
    """The token budget of one forward pass that this attempt uses."""
    gradient_checkpointing: bool | None = None
    """Whether this attempt recomputes activations."""
    eta_seconds: int | None = None
    """Time left until the last step."""
    heartbeat_time: datetime | None = None
    """When rank 0 last made progress."""
    metrics: StepMetrics | None = None
    """Metrics of the last step."""
    eval_metrics: Metrics | None = None
    """Metrics of the last evaluation."""
    curve: Annotated[list[Point], Field(max_length=CURVE_POINTS)] | None = None
    """All steps so far, thinned to a few points."""
    data: DataCounts | None = None
    """What became of the rows."""
    judgements: Judgements | None = None
    """Online: what became of the prompts of all steps so far."""
    checkpoint: str | None = None
    """Where the newest complete checkpoint is."""
    model: str | None = None
    """Where the exported model is; with mergeAdapter off, the adapter."""
    warnings: list[str] | None = None
    """What did not stop the job and may spoil its result, each with a remedy."""


class Condition(Record):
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
    """When the job was admitted."""
    completion_time: datetime | None = None
    """When it succeeded or failed."""
    resolved: Resolved | None = None
    """The values chosen for the defaults that depend on other fields."""
    last_failure: Failure | None = None
    """Why the job failed, or why it last started again."""
    training: TrainingStatus | None = None
    """Progress and metrics, written by the trainer."""
