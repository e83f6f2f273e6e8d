"""Prints for the command line, with secrets redacted and control characters escaped."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from dpojob_trainer.runtime.output import encodable, guarded, sanitize
from dpojob_trainer.runtime.redaction import redact_values


def say(message: str) -> None:
    """Prints a message to standard output."""
    print(message, file=guarded(sys.stdout), flush=True)


def note(message: str) -> None:
    """Prints a message to standard error."""
    print(message, file=guarded(sys.stderr), flush=True)


def printable(page: str) -> str:
    """A report of many lines, redacted and escaped. Its author must pass others' text through `as_message`."""
    return encodable(sanitize(page), sys.stdout)


def show(page: str) -> None:
    print(printable(page), flush=True)


def show_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(redact_values(dict(report)), indent=2), flush=True)
