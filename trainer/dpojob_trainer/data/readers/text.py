"""Decodes a data file: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

Decoding removes the mark at the start. Files that were joined end to end have more of them, and only a parser can tell
those from a character inside a cell, so the parsers use `FILLER` and `without_mark` between rows.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TextIO

from dpojob_trainer.data.budget import step_done
from dpojob_trainer.data.errors import bad_data

_MARK = "\ufeff"
FILLER = re.compile(f"[\\s{_MARK}\x1a]*+")
"""What may stand between rows: white space, marks, and the Ctrl-Z with which DOS tools end a file."""


def without_mark(text: str) -> str:
    return text.lstrip(_MARK)


def _first_undecodable_line(file: BinaryIO, encoding: str) -> int:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    file.seek(0)
    try:
        while chunk := file.read(2**16):
            line += decoder.decode(chunk).count("\n")
            step_done()
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
    return line


@contextmanager
def open_text(file: BinaryIO, name: str, start: bytes) -> Iterator[TextIO]:
    """Yields the file as text, in the encoding that its first bytes show. Bytes that do not decode are bad data."""
    encoding = json.detect_encoding(start)
    with io.TextIOWrapper(file, encoding) as text:
        try:
            yield text
        except UnicodeDecodeError:
            where = f"{name}, line {_first_undecodable_line(file, encoding)}"
            problem = f"not {encoding.upper().removesuffix('-SIG')} text. Save the file as UTF-8."
            raise bad_data(where, problem) from None
