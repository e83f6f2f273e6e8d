"""Makes sharded parameters whole for a while, behind DeepSpeed's back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.zero.patches import lend
from dpojob_trainer.zero.slices import join, whole_shape

Slices = Mapping[torch.Tensor, torch.Tensor]

# Below this, a collective's fixed cost is more than that of copying the slice in with others.
_SMALL = 2**16
_BUCKET = 2**23


def _buckets(slices: Slices) -> Iterator[list[torch.Tensor]]:
    small: dict[torch.dtype, list[torch.Tensor]] = {}
    sizes: dict[torch.dtype, int] = {}
    for parameter, part in slices.items():
        if len(part) >= _SMALL:
            yield [parameter]
            continue
        small.setdefault(part.dtype, []).append(parameter)
        sizes[part.dtype] = sizes.get(part.dtype, 0) + len(part) * dist.get_world_size()
        if sizes[part.dtype] >= _BUCKET:
            sizes[part.dtype] = 0
            yield small.pop(part.dtype)
    yield from small.values()


def wholes(slices: Slices) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Gathers each parameter's whole value from the slices. Collective. On one rank they share the slices' memory."""
    if dist.get_world_size() == 1:
        device = get_accelerator().current_device_name()
        yield from ((param, part.to(device).view(whole_shape(param))) for param, part in slices.items())
        return
    for bucket in _buckets(slices):
        heartbeat.tick("a gather of the weights")
        parts = [slices[param] for param in bucket]
        mine = torch.cat(parts) if len(parts) > 1 else parts[0]
        by_rank = join(mine, torch.Size((dist.get_world_size(), len(mine))))
        for parameter, columns in zip(bucket, by_rank.split([len(part) for part in parts], dim=1), strict=True):
            shape = whole_shape(parameter)
            yield parameter, columns.reshape(-1)[: shape.numel()].view(shape)


@contextmanager
def gathered(slices: Slices) -> Iterator[None]:
    """Each parameter takes the value of which this rank gives a slice. Entering is collective, and leaving is not."""
    with lend(wholes(slices)):
        yield
