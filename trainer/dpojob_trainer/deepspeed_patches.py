"""Where the trainer reaches past DeepSpeed's public API. `test_deepspeed_patches.py` fails when DeepSpeed moves."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch.distributed as dist
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.utils import get_z3_leaf_modules

from dpojob_api.schema import Json


def apply(timeout: timedelta) -> None:
    # An import statement would find torch itself under this name.
    backend: Any = import_module("deepspeed.comm.torch")
    # On CPUs DeepSpeed spends over a minute compiling a shared-memory operation that training does not use.
    backend.build_shm_op = lambda: None
    # DeepSpeed trains on a clone of the world group, and would give it torch's default timeout.
    backend.TorchBackend.new_group = lambda _, ranks: dist.new_group(ranks, timeout=timeout)


@contextmanager
def leaf_gradients_unseen(model: Any) -> Iterator[None]:
    """ZeRO-3 collects an expert block's gradients from a hook on the block, which fires even when it has none."""
    hooks = {block: block._backward_hooks for block in get_z3_leaf_modules(model)}
    for block in hooks:
        block._backward_hooks = OrderedDict()
    try:
        yield
    finally:
        for block, its_hooks in hooks.items():
            block._backward_hooks = its_hooks


def unread_keys(config: Json) -> set[str]:
    """The top-level keys that DeepSpeed would ignore without a word. Raises whatever else it has against the config."""
    unread = set(config)

    class Watched(dict[str, Any]):
        def __getitem__(self, key: str) -> Any:
            unread.discard(key)
            return super().__getitem__(key)

        def get(self, key: str, default: Any = None) -> Any:
            unread.discard(key)
            return super().get(key, default)

    DeepSpeedConfig(Watched(copy.deepcopy(config)))
    return unread
