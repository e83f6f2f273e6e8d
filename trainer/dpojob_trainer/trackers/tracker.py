"""What every tracker does."""

from abc import ABC, abstractmethod
from typing import Literal

from dpojob_api.schema import Json

Outcome = Literal["succeeded", "failed", "interrupted"]


class ServerMistake(Exception):
    """The tracker's server is set up wrongly. The message has the remedy."""


class Tracker(ABC):
    """A run in an experiment tracker. The constructor opens or resumes it, and raises if it cannot."""

    place: str
    """Where a user finds the run."""
    interval: float = 1
    """Seconds between sends."""

    @staticmethod
    def explain(error: Exception) -> Exception:
        """The library's error, in a form that users and the rule of what is temporary understand."""
        return error

    @abstractmethod
    def send(self, lines: list[Json]) -> None:
        """Gets every line of `metrics.jsonl` from the first, in order, and skips those that the run has."""

    @abstractmethod
    def close(self, outcome: Outcome) -> None: ...


def scalars(line: Json) -> dict[str, float]:
    """A line's numbers, by their names in a tracker. Text, such as the evidence of a collapse, is left out."""
    parts = {line["split"]: line} | {f"{line['split']}/mix{each['mix']}": each for each in line.get("sources") or ()}
    return {
        f"{prefix}/{key}": value
        for prefix, part in parts.items()
        for key, value in part.items()
        if key not in ("step", "mix") and isinstance(value, int | float)
    }
