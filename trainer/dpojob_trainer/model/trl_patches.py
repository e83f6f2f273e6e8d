"""Where the trainer uses TRL's private names. `test_head.py` fails when one moves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from trl.trainer import utils


@contextmanager
def replacing_head_kernel(apply: Callable[..., Any]) -> Iterator[None]:
    """Within the block, TRL's fused output head calls `apply` in place of its own autograd function."""
    theirs, utils._ChunkedLogProbFunction = utils._ChunkedLogProbFunction, SimpleNamespace(apply=apply)
    try:
        yield
    finally:
        utils._ChunkedLogProbFunction = theirs
