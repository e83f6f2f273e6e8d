"""Drops the rows that fail `data.filters`."""

import math
from collections.abc import Sequence
from typing import Any

from dpojob_api.spec.data import Filter
from dpojob_trainer.data.errors import Drop, DroppedRow, RowError, quoted
from dpojob_trainer.data.row import Row, as_text, is_blank


def _number(column: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        problem = f'data.filters needs a number in "{column}", and it is {quoted(value)}.'
        raise RowError(f"{problem} Write it as 1234.5, or leave it empty.") from None


def is_one_of(value: Any, wanted: Sequence[str]) -> bool:
    """Whether a cell has one of those values, however it is spelled: true or TRUE, 1.0 or 1."""
    text = str(value) if isinstance(value, bool) else as_text(value)
    if text is None:
        return False
    if (word := text.strip().lower()) in ("true", "false"):
        return word in map(str.lower, wanted)
    return text.strip() in wanted or text.strip().removesuffix(".0") in wanted


def _verdict(row: Row, test: Filter) -> Drop | None:
    if is_blank(value := row.get(test.column)):
        return Drop.NO_FILTER_VALUE
    if test.min is not None or test.max is not None:
        if math.isnan(number := _number(test.column, value)):
            return Drop.NO_FILTER_VALUE
        if (test.min is not None and number < test.min) or (test.max is not None and number > test.max):
            return Drop.FILTERED
    return Drop.FILTERED if test.values and not is_one_of(value, test.values) else None


def apply_filters(row: Row, filters: Sequence[Filter]) -> None:
    for test in filters:
        if reason := _verdict(row, test):
            raise DroppedRow(reason)
