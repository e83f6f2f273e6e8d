"""A curve, in characters."""

from bisect import bisect_left
from collections.abc import Iterable

_ROWS = 5
_LABEL = 8
# No loss is this large, and the span of larger values could overflow.
_LARGEST = 1e30


def plot(title: str, points: Iterable[tuple[int, float | None]], width: int, shades: str) -> list[str]:
    """The lines of a bar chart of (step, value) points.

    A column shows the first point at or after its step. `shades` are the characters for a cell, from empty to full.
    """
    known = {step: value for step, value in points if value is not None and abs(value) < _LARGEST and step > 0}
    if len(known) < 2:
        return []
    steps, low, high = sorted(known), min(known.values()), max(known.values())
    columns, parts = max(10, width - _LABEL - 2), len(shades) - 1
    values = [known[steps[bisect_left(steps, -(-steps[-1] * column // columns))]] for column in range(1, columns + 1)]
    heights = [1 + round((value - low) / ((high - low) or 1) * (_ROWS * parts - 1)) for value in values]
    labels = {_ROWS - 1: f"{high:.3g}" if high > low else "", 0: f"{low:.3g}"}
    rows = [
        f"{labels.get(row, ''):>{_LABEL}} |"
        + "".join(shades[max(0, min(parts, height - row * parts))] for height in heights)
        for row in reversed(range(_ROWS))
    ]
    return [title, *(row.rstrip() for row in rows), f"{'step':>{_LABEL}}  1{steps[-1]:>{columns - 1},}"]
