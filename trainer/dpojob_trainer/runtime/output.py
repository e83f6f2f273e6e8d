"""Keeps secrets and control sequences out of logs and messages, whichever code writes them."""

import sys
from collections.abc import Iterable
from typing import Any, TextIO, cast

from dpojob_api.text import as_message, escape_controls
from dpojob_trainer.runtime.redaction import redact


def sanitize(text: str) -> str:
    """The text with its secrets hidden and its control characters escaped."""
    return escape_controls(redact(text))


class _GuardedStream:
    """A stream that sanitizes. It takes each write as one message, as `print`, `logging` and `warnings` do."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(encodable(as_message(redact(text)), self._stream))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def isatty(self) -> bool:
        """Always false, so that libraries use no colours and redraw no lines."""
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def encodable(text: str, stream: TextIO) -> str:
    """The text, with escapes for the characters that the stream's encoding lacks."""
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def guarded(stream: TextIO) -> TextIO:
    return stream if isinstance(stream, _GuardedStream) else cast("TextIO", _GuardedStream(stream))


def guard_standard_streams() -> None:
    """Sanitizes all that is written to stdout and stderr.

    Call it before the libraries load, because their log handlers keep the stream that they find.
    """
    sys.stdout, sys.stderr = guarded(sys.stdout), guarded(sys.stderr)
