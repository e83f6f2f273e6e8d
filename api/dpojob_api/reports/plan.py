"""The report of `dpojob plan --json`. Sizes are in bytes, and for one rank unless they say otherwise."""

from typing import TypedDict

MemoryParts = dict[str, int]
"""Bytes for `weights`, `gradients`, `optimizer`, `reference`, `activations` and `buffers`, and their `total`."""

DeviceMemory = TypedDict(
    "DeviceMemory", {"isGpu": bool, "memory": int | None, "usable": int | None, "from": str | None}
)
"""A rank's memory, the part of it that tensors may take, and where the figure is from. None where it is unknown."""


class WeightCounts(TypedDict):
    """The number of the model's parameters, and of those that train."""

    weights: int
    trained: int


class ZeroSettings(TypedDict):
    """`spec.zero`, without its overrides."""

    stage: int
    offloadOptimizer: bool
    offloadParameters: bool


class Choice(TypedDict):
    """The estimate for one choice of ZeRO settings."""

    name: str
    zero: ZeroSettings
    microBatchTokens: int
    gradientCheckpointing: bool
    keptLayers: int
    """With gradient checkpointing, how many layers keep their activations all the same."""
    peak: int
    """The most memory in use on the device."""
    host: int
    leastMemory: int
    """The smallest device on which it would fit."""
    fits: bool | None
    """None where the device's memory is unknown."""
    fitsOnHost: bool
    fewestRanks: int | None
    """The fewest such GPUs on which it would fit."""


class JobEstimate(Choice):
    """The estimate for the job's own settings."""

    tokens: int
    """A rank's, in the largest micro-batch."""
    smallerBudget: int | None
    """For a job that does not fit: the largest `microBatchTokens` with which it would."""
    moments: dict[str, MemoryParts]
    """What the device holds at each moment that may be its peak."""
    onHost: MemoryParts


class LongestFitting(TypedDict):
    """The longest pair that fits with the job's own settings, if it runs alone. All is 0 if none does."""

    tokens: int
    """In its prompt and both answers together, rounded down."""
    maxLength: int
    """The `data.maxLength` that allows no longer pair."""
    isContext: bool
    """Whether the limit is the model's context, and not memory."""


class OtherSettings(TypedDict):
    """How a job that does not fit would, by holding less of a pair on each rank."""

    settings: dict[str, int | bool | str]
    """The fields to set, by their path in the spec."""
    ranks: int
    peak: int
    host: int


def as_in_yaml(setting: int | bool | str) -> str:
    return str(setting).lower() if isinstance(setting, bool) else str(setting)


class Disk(TypedDict):
    """The whole job's needs at the destination: for one checkpoint, for the export, and at most."""

    checkpoint: int
    export: int
    most: int


class PlanReport(TypedDict):
    """The whole report."""

    model: WeightCounts
    quantization: str | None
    precision: str
    gradientCheckpointing: bool | None
    """None where the trainer's choice depends on memory that is unknown."""
    layers: int
    offloadActivations: bool
    sequenceParallel: int
    ranks: int
    ranksInPod: int
    device: DeviceMemory
    hostLimit: int | None
    """A pod's memory limit."""
    longestPair: int
    """The tokens in a prompt and both its answers."""
    longestSequence: int
    """The tokens in a prompt and its longer answer, which is what `data.maxLength` limits."""
    whyNoData: str | None
    """Why the lengths are the most that the spec allows. None where they are the data's own."""
    askedPairTokens: int | None
    """`--pair-tokens`, which takes the place of both."""
    job: JobEstimate
    choices: list[Choice]
    lightest: str | None
    """The name of the first choice that fits."""
    longestFitting: LongestFitting | None
    """None on CPUs, and where the device's memory is unknown."""
    forLongPairs: OtherSettings | None
    withNf4: Choice | None
    """For a job with LoRA that does not fit: how it would with `model.quantization: nf4`."""
    disk: Disk
    isRough: bool
    """The model cannot be traced without weights, so its activations are a guess."""
    warnings: list[str]
