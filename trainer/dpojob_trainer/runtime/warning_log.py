"""The `Warning: ...` lines of a pod's log. One handler prints them without secrets, and feeds the status."""

import logging
import sys
from collections.abc import Callable

from dpojob_trainer.runtime.output import guarded
from dpojob_trainer.runtime.redaction import redact


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        # In one write, because other threads print too.
        print(f"Warning: {message}\n", end="", file=guarded(sys.stdout), flush=True)
        if to_status := getattr(record, "to_status", None):
            to_status(redact(message))


_logger = logging.getLogger(__name__)
_logger.addHandler(_Handler())
_logger.propagate = False


def warn(message: str, *, to_status: Callable[[str], None] | None = None) -> None:
    """Logs a warning. With `to_status`, which receives its redacted text, it also reaches the job's status."""
    fields = {"name": _logger.name, "levelno": logging.WARNING, "levelname": "WARNING", "msg": message}
    # Most ranks silence the libraries with `logging.disable`, which `Logger.warning` would obey. But a rank's own
    # trouble, such as an outage of its storage, must still show.
    _logger.handle(logging.makeLogRecord(fields | {"to_status": to_status}))
