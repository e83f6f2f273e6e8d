"""What can be wrong with data, and why a row can be left out."""

import json
from enum import StrEnum
from typing import Any

from dpojob_api.status.failures import JobError, Reason


class Drop(StrEnum):
    """Why a row is left out. These are the keys of `status.training.data.dropped`."""

    FILTERED = "filtered"
    NO_FILTER_VALUE = "noFilterValue"
    TIE = "tie"
    EMPTY_ANSWER = "emptyAnswer"
    EMPTY_PROMPT = "emptyPrompt"
    DIFFERENT_PROMPTS = "differentPrompts"
    IDENTICAL = "identical"
    IDENTICAL_ONCE_TRUNCATED = "identicalOnceTruncated"
    SCORE_GAP = "scoreGap"
    NO_SCORE = "noScore"
    NO_LABEL = "noLabel"
    ZERO_WEIGHT = "zeroWeight"
    CONTROL_TOKENS = "controlTokens"
    TOO_LONG = "tooLong"
    ALSO_TRAINED = "alsoTrained"
    OVER_MAX_SAMPLES = "overMaxSamples"


class RowError(Exception):
    """A malformed row. The message says what is wrong, and how to mend it."""


class DroppedRow(Exception):
    """A row that is well formed, but is left out of training."""

    def __init__(self, reason: Drop) -> None:
        self.reason = reason


def bad_data(where: str, problem: str) -> JobError:
    return JobError(Reason.BAD_DATA, f"{where}: {problem}")


def quoted(value: Any) -> str:
    """The value as JSON, shortened for an error message."""
    text = json.dumps(value, default=str)
    return text if len(text) <= 40 else f"{text[:37]}..."
