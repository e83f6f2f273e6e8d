"""Reads the rows of a JSON or JSON Lines file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from dpojob_api.failures import JobError, Reason
from dpojob_trainer.diagnosis import is_about_the_file

_BOM = b"\xef\xbb\xbf"


def bad_data(where: str, problem: str) -> JobError:
    return JobError(Reason.BAD_DATA, f"{where}: {problem}")


def _parse(text: bytes, name: str, first_line: int) -> Any:
    try:
        return json.loads(text.decode())
    except UnicodeDecodeError as error:
        line = first_line + text.count(b"\n", 0, error.start)
        raise bad_data(f"{name}, line {line}", "not UTF-8 text. Save the file as JSON in UTF-8.") from None
    except json.JSONDecodeError as error:
        raise bad_data(
            f"{name}, line {first_line + error.lineno - 1}",
            f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
            "The file must hold one object on each line, or one array of objects.",
        ) from None


def _rows(file: BinaryIO, name: str) -> Iterator[tuple[str, Any]]:
    started = False
    for number, raw in enumerate(file, 1):
        line = raw.removeprefix(_BOM)
        if not started and line.lstrip().startswith(b"["):
            rows = _parse(line + file.read(), name, number)
            yield from ((f"{name}, row {index}", row) for index, row in enumerate(rows, 1))
            return
        if line.strip():
            started = True
            yield f"{name}, line {number}", _parse(line.rstrip(), name, number)


def read_rows(path: Path, name: str) -> Iterator[tuple[str, Any]]:
    """Each row, with its place for error messages. `name` is the file as the spec gives it."""
    try:
        with path.open("rb") as file:
            yield from _rows(file, name)
    except OSError as error:
        if not is_about_the_file(error):
            raise
        raise bad_data(name, f"{error.strerror} ({path}). The source must be a JSON or JSON Lines file.") from None
