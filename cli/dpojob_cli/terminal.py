"""All that the command line prints. It holds no secret, and text that others wrote cannot steer the terminal."""

import json
import sys
from typing import Any

from dpojob_trainer.runtime.output import encodable, guarded, sanitize
from dpojob_trainer.runtime.redaction import redact_values


def say(message: str) -> None:
    print(message, file=guarded(sys.stdout), flush=True)


def note(message: str) -> None:
    print(message, file=guarded(sys.stderr), flush=True)


def show(page: str) -> None:
    """For a report of many lines. Its author passes each line that holds others' text through `as_message`."""
    print(encodable(sanitize(page), sys.stdout), flush=True)


def show_json(report: dict[str, Any]) -> None:
    print(json.dumps(redact_values(report), indent=2), flush=True)
