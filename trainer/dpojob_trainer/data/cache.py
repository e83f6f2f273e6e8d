"""Keeps prepared data for later attempts, and for other pods that share the folder."""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import transformers
from filelock import FileLock, Timeout

from dpojob_api.spec.spec import Spec
from dpojob_trainer.data.chat.renderer import reads_the_clock
from dpojob_trainer.data.conditions import Conditions
from dpojob_trainer.data.judge_row import reads_every_column
from dpojob_trainer.data.reader import kind_for
from dpojob_trainer.data.readers.files import reading
from dpojob_trainer.data.sources.origin import Origin
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.storage.digest import data_file_digest, file_digest

_KEEP_SECONDS = 7 * 24 * 3600
_SEAL = "sizes.json"
_PROBE = " Probe, 12\n\tÅ 語  x"
_TOKENIZER_OPTIONS = ("chat_template", "split_special_tokens", "sanitize_control_tokens", "chat_control_tokens")


def _tokenizer_facts(tokenizer: Any) -> list[Any]:
    """Everything about a tokenizer that can change the ids that it gives."""
    # A call resets the backend's padding and truncation, so the probe must come first.
    facts = [type(tokenizer).__qualname__, tokenizer(_PROBE)["input_ids"], tokenizer.special_tokens_map]
    facts += [getattr(tokenizer, option, None) for option in _TOKENIZER_OPTIONS]
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return [*facts, backend.to_str()]
    files = sorted(path for path in Path(tokenizer.name_or_path).glob("*") if path.suffix in (".model", ".txt", ".py"))
    return [*facts, sorted(map(repr, tokenizer.get_vocab().items())), [file_digest(path) for path in files]]


@functools.cache
def _code() -> list[str]:
    return [transformers.__version__, *map(file_digest, sorted(Path(__file__).parent.rglob("*.py")))]


def cache_key(spec: Spec, tokenizer: Any, conditions: Conditions, origins: list[Origin]) -> str:
    """A hash of all that the prepared data depends on, including the code that prepares it."""
    contents = []
    for origin in origins:
        for name, path in origin.files.items():
            with reading(path, name):
                contents.append((name, str(path) if origin.is_download else data_file_digest(path)))
        contents.append((origin.source, repr(origin.passed_over)))
    judges = [(role.field, judge.similarity, reads_every_column(judge)) for role, judge in spec.judges().items()]
    labels = spec.loss.desirable_weight, spec.loss.undesirable_weight
    settings = [spec.data.to_json(), kind_for(spec), labels, spec.online and spec.online.max_new_tokens, judges]
    # Jobs of any date share the tokens of a template that does not ask for it.
    now = (conditions.now or date.today()) if reads_the_clock(tokenizer) else None
    facts = [contents, settings, replace(conditions, now=None), now, _code(), _tokenizer_facts(tokenizer)]
    return hashlib.sha256(json.dumps(facts, default=repr).encode()).hexdigest()[:32]


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != _SEAL}


def _is_complete(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _SEAL).read_bytes()) == _sizes(folder))
    except (FileNotFoundError, ValueError):
        return False


def _seal(folder: Path) -> None:
    """Flushes the files, and then records their sizes to mark the folder as complete."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    (folder / _SEAL).write_text(json.dumps(_sizes(folder)))


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Holds the folder's lock. While another pod has it, the growth of its files counts as this pod's heartbeat."""
    lock, sizes = FileLock(f"{folder}.lock"), None
    while True:
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=0.5)
            break
        with contextlib.suppress(FileNotFoundError):
            if sizes != (sizes := _sizes(folder)):
                heartbeat.tick("the data")
    try:
        yield
    finally:
        lock.release()


def _remove_unused(root: Path) -> None:
    """Deletes folders that were not used for a week. A run that has mapped their files keeps them until it ends."""

    def is_unused(folder: Path) -> bool:
        return folder.is_dir() and folder.stat().st_mtime < time.time() - _KEEP_SECONDS

    for folder in root.iterdir():
        with contextlib.suppress(OSError):
            if is_unused(folder):
                with FileLock(f"{folder}.lock", timeout=0):
                    if is_unused(folder):
                        shutil.rmtree(folder)


def _writable(root: Path) -> Path:
    """`root` or, if that cannot be written, a temporary folder."""
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        if os.access(root, os.W_OK):
            return root
    spare = tempfile.mkdtemp(prefix="dpojob-data-")
    atexit.register(shutil.rmtree, spare, ignore_errors=True)
    return Path(spare)


def cached(root: Path, key: str, build: Callable[[Path], None]) -> Path:
    """The folder for `key`. `build` fills it, unless an earlier call has done so."""
    folder = _writable(root) / key
    with _locked(folder):
        if not _is_complete(folder):
            shutil.rmtree(folder, ignore_errors=True)
            _remove_unused(folder.parent)
            folder.mkdir(exist_ok=True)
            try:
                build(folder)
                _seal(folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        os.utime(folder)
    return folder
