"""All that the command line prints. It holds no secret, and text that others wrote cannot steer the terminal."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from dpojob_trainer.runtime.output import encodable, guarded, sanitize
from dpojob_trainer.runtime.redaction import redact_values


def say(message: str) -> None:
    print(message, file=guarded(sys.stdout), flush=True)


def note(message: str) -> None:
    print(message, file=guarded(sys.stderr), flush=True)


def printable(page: str) -> str:
    """A report of many lines, redacted and escaped. Its author must pass others' text through `as_message`."""
    return encodable(sanitize(page), sys.stdout)


def show(page: str) -> None:
    print(printable(page), flush=True)


def show_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(redact_values(dict(report)), indent=2), flush=True)
