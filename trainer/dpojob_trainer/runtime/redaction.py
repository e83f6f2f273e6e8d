"""Keeps the pod's secrets out of what it prints and reports, whichever library or user's code repeats one."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from dpojob_api.lifecycle.secrets import SECRET_PATHS_VARIABLE, SECRET_PREFIX

_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credential|authorization|(api|access|secret|private)key"
    r"|[-_.](key|pass|pwd|pat|auth))(?![a-z])(?!.*_(file|path|dir|sock|ur[il])$)",
    re.IGNORECASE,
)
# Up to the last @ before the path, because people leave one in a password unescaped. A name alone may be a token.
# A password with a slash in it is told from a port and a path by its start.
_URL_USER = re.compile(r"(?<=://)(?:[^\s/:\[]*:(?P<password>[^\s/]+|(?!\d+/)[^\s@]{1,256})|[^\s/:]+)@")
_URL_PARAMETER = re.compile(r"([?&][-\w]{0,40}(?:token|secret|password|key|sig|signature)=)[^\s&\"')]+", re.IGNORECASE)
_COMMON_WORDS = {"true", "false", "none", "null", "auto"}
# Hiding a shorter value, such as 1 or yes, would garble the log and give the value away.
_SHORTEST_FROM_A_SECRET, _SHORTEST_BY_NAME = 4, 6
# A shorter value is hidden only as a whole word.
_SHORTEST_INSIDE_A_WORD = 10
_LARGEST_FILE = 2**16


def _mounted_secrets(paths: list[str]) -> Iterator[tuple[str, str]]:
    for path in map(Path, paths):
        for file in (path, *path.rglob("*")):
            with contextlib.suppress(OSError, UnicodeDecodeError):
                if file.is_file() and file.stat().st_size <= _LARGEST_FILE:
                    yield file.name, file.read_text(encoding="utf-8")


def _parts(value: str) -> Iterator[str]:
    """The secret, and its lines and fields: a key file or a file of credentials is repeated a piece at a time."""
    yield value.strip()
    fields = re.findall(r"^[^=:\n]+[=:][ \t]*'?([^'\n]+)", value, re.MULTILINE)
    for piece in (*re.split(r'["\n]', value), *fields):
        if len(piece := piece.strip()) >= _SHORTEST_INSIDE_A_WORD:
            yield piece


def _secrets(environment: dict[str, str]) -> Iterator[tuple[str, str, int]]:
    """Yields each secret's name, its value, and the least length at which it is hidden."""
    for name, value in _mounted_secrets(json.loads(environment.get(SECRET_PATHS_VARIABLE, "[]"))):
        yield name, value, _SHORTEST_FROM_A_SECRET
    for name, value in environment.items():
        if name.startswith(SECRET_PREFIX):
            yield name.removeprefix(SECRET_PREFIX).partition("_")[2], value, _SHORTEST_FROM_A_SECRET
        elif _SECRET_NAME.search(name):
            yield name, value, _SHORTEST_BY_NAME
        for password in filter(None, _URL_USER.findall(value)):
            yield from (("password", spelling, _SHORTEST_BY_NAME) for spelling in (password, unquote(password)))


def _spellings(secret: str) -> set[str]:
    """The ways in which errors quote a secret: in Python, in JSON and in a URL."""
    raw = os.fsencode(secret)
    return {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(raw, safe=""), quote(raw), quote_plus(raw)}


@functools.lru_cache(maxsize=1)
def _finder(environment: tuple[tuple[str, str], ...]) -> tuple[re.Pattern[str], dict[str, str]]:
    names = {
        spelling: name
        for name, value, shortest in _secrets(dict(environment))
        for part in _parts(value)
        if len(part) >= shortest and part.lower() not in _COMMON_WORDS
        for spelling in _spellings(part)
    }
    patterns = [
        re.escape(secret) if len(secret) >= _SHORTEST_INSIDE_A_WORD else rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"
        for secret in sorted(names, key=len, reverse=True)
    ]
    return re.compile("|".join(patterns) or "(?!)"), names


def redact(text: str) -> str:
    """The text, with each secret replaced by its name."""
    pattern, names = _finder(tuple(os.environ.items()))
    text = pattern.sub(lambda found: f"<{names[found[0]]}>", text)
    return _URL_PARAMETER.sub(r"\1<credentials>", _URL_USER.sub("<credentials>@", text))


def redact_values(value: Any) -> Any:
    """Redacts the strings inside a JSON value. Redacting its text could break the syntax."""
    if isinstance(value, dict):
        return {key: redact_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(item) for item in value]
    return redact(value) if isinstance(value, str) else value
