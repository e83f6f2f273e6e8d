"""Writes that a crash cannot leave half done."""

import os
import shutil
from pathlib import Path


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_bytes(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Writes a file atomically: a reader sees the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        draft.write_bytes(content)
        if durable:
            flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_text(path: Path, text: str, *, durable: bool = False) -> None:
    replace_bytes(path, text.encode(), durable=durable)


def discard(folder: Path) -> None:
    """Removes a folder. It is renamed first, so that what a crash leaves of it never looks complete."""
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.{os.urandom(4).hex()}.partial")), ignore_errors=True)


def publish(draft: Path, folder: Path) -> None:
    """Renames a draft to `folder`, in place of whatever is there."""
    flush_to_disk(draft)
    if folder.exists():
        discard(folder)
    draft.rename(folder)
    flush_to_disk(folder.parent)
