"""Defaults for torch's allocators of GPU memory and of pinned host memory."""

import os
import re
from collections.abc import Mapping

from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.distributed.torch_patches import set_allocator_settings

# torch reads only the first of these that is set.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_PINNED_LIMIT = "pinned_max_cached_size_mb"
# torch rounds a pinned block up to a power of two, to use it again. Above this size it does neither.
_PINNED_LIMIT_MIB = 2


def pinned_bytes(size: int) -> int:
    """What a pinned tensor of `size` bytes takes under these defaults."""
    return 1 << (size - 1).bit_length() if 0 < size <= _PINNED_LIMIT_MIB * 2**20 else size


def is_cached_when_freed(size: int) -> bool:
    """Whether torch keeps a pinned tensor's memory after the tensor has gone."""
    return size <= _PINNED_LIMIT_MIB * 2**20


def _variable(environment: Mapping[str, str]) -> str:
    return next((name for name in _VARIABLES if name in environment), _VARIABLES[-1])


def _with_default(settings: str, option: str, value: object) -> str:
    if re.search(rf"\b{option}\s*:", settings):
        return settings
    return ",".join(filter(None, [settings.strip(" ,"), f"{option}:{value}"]))


def _with_pinned_limit(settings: str) -> str:
    # Between the rounding threshold and a higher limit, torch 2.13 hands out cached blocks that are too small.
    threshold = re.search(r"\bpinned_max_round_threshold_mb\s*:\s*(\d+)", settings)
    limit = min(_PINNED_LIMIT_MIB, int(threshold[1])) if threshold else _PINNED_LIMIT_MIB
    return _with_default(settings, _PINNED_LIMIT, limit)


def configure_allocators() -> None:
    """Adds the defaults to the user's own settings, which win. Call it before the first allocation on a GPU.

    The variable alone would not do: torch reads it once, and may have done so while the libraries loaded.
    """
    variable = _variable(os.environ)
    given = os.environ.get(variable, "")
    # Every pass has new shapes, so segments of fixed sizes would fragment.
    expandable = _with_default(given, "expandable_segments", True)
    # Older releases of torch refuse the pinned limit.
    for settings in (_with_pinned_limit(expandable), expandable):
        try:
            set_allocator_settings(settings)
        except (ValueError, RuntimeError, IndexError) as error:
            refusal = str(error).partition("\n")[0].rstrip(". ")
        else:
            os.environ[variable] = settings
            return
    raise JobError(Reason.BAD_SPEC, f"torch refuses {variable}={given!r}: {refusal}. Correct it, or unset it.")
