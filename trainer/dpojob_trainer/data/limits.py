"""Bounds on a row and on a file. They are far above real use, and keep a wrong file from filling the memory."""

from typing import Any

from dpojob_trainer.data.errors import RowError, bad_data

MAX_ROW_CHARACTERS = 16_000_000
MAX_ROW_DEPTH = 64
# A tokenizer takes over 100 bytes of memory for each byte of text, however few of the tokens are kept.
_TEXT_BYTES, _TEXT_BYTES_PER_TOKEN = 2**20, 16
# A file of any size may unpack to this much.
_UNPACKED_BYTES, _ROWS = 256 * 2**20, 1_000_000
# Real text shrinks to a tenth or so with gzip. Arrow's dictionaries also store a document once for all its questions.
GZIP_RATIO, ARROW_RATIO = 100, 1000

TOO_LARGE = f"the row has more than {MAX_ROW_CHARACTERS:,} characters. Shorten it, or look for a missing quote."
TOO_DEEP = f"the row is nested more than {MAX_ROW_DEPTH} levels deep. Flatten it."


def measure(value: Any, depth: int = 1) -> int:
    """About how many characters a JSON value has. Raises RowError if it is too large or too deep."""
    if not isinstance(value, dict | list):
        return (len(value) or 1) if isinstance(value, str) else 1
    if depth > MAX_ROW_DEPTH:
        raise RowError(TOO_DEEP)
    size = sum(measure(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)) or 1
    if isinstance(value, dict):
        size += sum(len(key) for key in value if isinstance(key, str))
    if size > MAX_ROW_CHARACTERS:
        raise RowError(TOO_LARGE)
    return size


def max_text_bytes(max_length: int) -> int:
    """The most bytes of text that the tokenizer is given for a prompt and one answer."""
    return max(_TEXT_BYTES, _TEXT_BYTES_PER_TOKEN * max_length)


def check_unpacked(name: str, unpacked_bytes: int, stored_bytes: int, ratio: int) -> None:
    """Refuses a file that unpacks to far more than its size."""
    if unpacked_bytes > max(_UNPACKED_BYTES, ratio * stored_bytes):
        problem = f"the file unpacks to more than {_UNPACKED_BYTES // 2**20} MiB, and over {ratio:,} times its size."
        raise bad_data(name, f"{problem} Remove what is blank or repeated, or save it as plain JSON Lines.")


def check_row_count(name: str, rows: int, stored_bytes: int) -> None:
    """Refuses a file with far more rows than its size can explain."""
    if rows > max(_ROWS, stored_bytes):
        problem = f"the file has more than {_ROWS:,} rows, and more rows than bytes."
        raise bad_data(name, f"{problem} Remove the repeated rows, or save it as plain JSON Lines.")
