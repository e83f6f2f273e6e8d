"""What can be wrong with data, and why a row can be left out."""

import json
from enum import StrEnum
from typing import Any

from dpojob_api.status.failures import JobError, Reason


class Drop(StrEnum):
    """The keys of `status.training.data.dropped`."""

    FILTERED = "filtered"
    NO_FILTER_VALUE = "noFilterValue"
    TIE = "tie"
    EMPTY_ANSWER = "emptyAnswer"
    EMPTY_PROMPT = "emptyPrompt"
    DIFFERENT_PROMPTS = "differentPrompts"
    IDENTICAL = "identical"
    IDENTICAL_ONCE_TRUNCATED = "identicalOnceTruncated"
    OVER_MAX_SAMPLES = "overMaxSamples"


class RowError(Exception):
    """What is wrong with one row, and how to mend it."""


class DroppedRow(Exception):
    """The row is well formed, and has nothing to teach."""

    def __init__(self, reason: Drop) -> None:
        self.reason = reason


def bad_data(where: str, problem: str) -> JobError:
    return JobError(Reason.BAD_DATA, f"{where}: {problem}")


def quoted(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 40 else f"{text[:37]}..."
