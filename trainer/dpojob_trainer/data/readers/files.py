"""Reads the rows of one file. Its content decides its type, and its name counts only where that is ambiguous."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dpojob_trainer.data.budget import step_done
from dpojob_trainer.data.errors import bad_data
from dpojob_trainer.data.limits import GZIP_RATIO, check_row_count, check_unpacked
from dpojob_trainer.data.readers.json_rows import json_rows
from dpojob_trainer.data.readers.table_rows import IsKnown, table_rows
from dpojob_trainer.data.readers.text import open_text
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.runtime.diagnosis import is_about_the_file

_START_BYTES = 4096
_ARROW = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_UNREAD = {
    b"PK\x03\x04": "is a zip archive or a workbook. Unpack it, or save the sheet as CSV in UTF-8.",
    b"\xd0\xcf\x11\xe0": "is a workbook. Save the sheet as CSV in UTF-8.",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it, or use gzip.",
    b"\xfd7zXZ": "is compressed with xz. Unpack it, or use gzip.",
    b"BZh9": "is compressed with bzip2. Unpack it, or use gzip.",
    b"version https://git-lfs": "is a Git LFS pointer. Fetch its content with git lfs pull.",
}


@contextmanager
def _unpacked(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


def _check_gzip(path: Path, name: str) -> None:
    """Refuses a gzip file that unpacks to too much. Unpacking is far quicker than reading rows, so it goes first."""
    with _unpacked(path) as file:
        is_gzip = isinstance(file, gzip.GzipFile)
        while is_gzip and file.read(2**20):
            check_unpacked(name, file.tell(), file.fileobj.tell(), GZIP_RATIO)
            step_done()
            heartbeat.tick("the data")


def _is_json(start: str, suffix: str) -> bool:
    if suffix in (".csv", ".tsv"):
        return bool(re.match(r'\s*(\{\s*"|\[\s*\{)', start))
    return suffix in (".json", ".jsonl", ".ndjson") or start.lstrip()[:1] in "{["


def _rows(path: Path, name: str, is_known: IsKnown) -> Iterator[tuple[str, Any]]:
    with _unpacked(path) as file:
        start = file.peek(_START_BYTES)[:_START_BYTES]
        if start.startswith(_ARROW):
            from dpojob_trainer.data.readers.arrow_rows import arrow_rows

            yield from arrow_rows(file, name, start, path.stat().st_size)
            return
        for sign, problem in _UNREAD.items():
            if start.startswith(sign):
                raise bad_data(name, f"the file {problem}")
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        with open_text(file, name, start) as text:
            if _is_json(start.decode(text.encoding, "ignore"), suffix):
                yield from json_rows(text, name)
            else:
                yield from table_rows(text, name, is_known, "\t" if suffix == ".tsv" else ",")


@contextmanager
def reading(path: Path, name: str) -> Iterator[None]:
    """Turns errors that are the file's fault into bad data. Errors of its storage go through."""
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise bad_data(name, f"the gzip file is damaged or cut short ({error}). Copy it again.") from None
    except OSError as error:
        if not is_about_the_file(error):
            raise
        raise bad_data(name, f"{error.strerror or error} ({path}). Check the file and its permissions.") from None


def read_rows(path: Path, name: str, is_known: IsKnown = lambda _: False) -> Iterator[tuple[str, Any]]:
    """Yields each row with its place, for error messages. `is_known` recognises column names, to find a header."""
    with reading(path, name):
        _check_gzip(path, name)
        stored_bytes = path.stat().st_size
        for count, row in enumerate(_rows(path, name, is_known), 1):
            check_row_count(name, count, stored_bytes)
            step_done()
            yield row
