"""A slice is one rank's equal part of a flattened tensor, padded with zeros. It is what ZeRO-3 holds of a weight."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.accelerator import get_accelerator


def is_sharded(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_tensor")


def whole_shape(parameter: Any) -> torch.Size:
    """A parameter's shape when it is not sharded. Under ZeRO-3 its own shape is (0,)."""
    return torch.Size(parameter.ds_shape if is_sharded(parameter) else parameter.shape)


def local_tensor(parameter: Any) -> torch.Tensor:
    """The tensor that holds this rank's values: ZeRO-3's slice, or else the parameter itself."""
    local: torch.Tensor = parameter.ds_tensor if is_sharded(parameter) else parameter
    return local


def whole_bytes(parameters: Iterable[torch.Tensor]) -> int:
    return sum(whole_shape(param).numel() * param.dtype.itemsize for param in parameters)


def rank_and_size() -> tuple[int, int]:
    """This rank and the number of ranks. A process with no group, as in `dpojob export`, holds everything."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def slice_size(shape: torch.Size) -> int:
    return math.ceil(shape.numel() / rank_and_size()[1])


def slice_span(shape: torch.Size) -> range:
    """The places in the flattened tensor that this rank's slice holds. It may be short of `slice_size`, or empty."""
    start = rank_and_size()[0] * slice_size(shape)
    return range(shape.numel())[start : start + slice_size(shape)]


def slice_of(whole: torch.Tensor) -> torch.Tensor:
    size = slice_size(whole.shape)
    part = whole.detach().reshape(-1)[rank_and_size()[0] * size :][:size]
    return part if len(part) == size else F.pad(part, (0, size - len(part)))


def join(part: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """The whole tensor, in new memory on this rank's device."""
    device = get_accelerator().current_device_name()
    whole = torch.empty(len(part) * dist.get_world_size(), dtype=part.dtype, device=device)
    dist.all_gather_into_tensor(whole, part.to(device))
    return whole[: shape.numel()].view(shape)


def on_host(part: torch.Tensor) -> torch.Tensor:
    """A copy in fp32, in host memory."""
    return part.to("cpu", torch.float32, copy=True)
