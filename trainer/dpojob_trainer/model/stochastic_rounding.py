"""Stochastic rounding to 16 bits.

Rounding to nearest sends any update under half a step of bf16 back to the weight that it was added to. Here a value
goes to each of its two neighbours with the chance that keeps its mean, so small updates survive over many weights.
"""

import hashlib

import numpy as np
import torch

CHUNK = 2**20


def _draws(name: str, start: int, count: int) -> torch.Tensor:
    """16 random bits for each of these places in a tensor. They follow from its name, whatever the device or ranks."""
    generator = np.random.PCG64(int.from_bytes(hashlib.sha256(name.encode()).digest()))
    first, skipped = divmod(start, 4)
    generator.advance(first)
    return torch.from_numpy(generator.random_raw(-(-(skipped + count) // 4)).view(np.int16)[skipped:][:count])


def round_into(result: torch.Tensor, values: torch.Tensor, name: str, start: int = 0) -> None:
    """Rounds `values` into `result`. Those that its type can hold stay as they are.

    They lie from `start` on in the flattened tensor `name`.
    """
    if result.dtype in (values.dtype, torch.float32):
        result.copy_(values)
        return
    for number, (into, chunk) in enumerate(
        zip(result.view(-1).split(CHUNK), values.reshape(-1).split(CHUNK), strict=True)
    ):
        exact = chunk.float()
        nearest = exact.to(result.dtype)
        error = exact - nearest
        other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error.sign().to(result.dtype)))
        chance = (_draws(name, start + number * CHUNK, len(chunk)).to(exact.device) + 32768.5) / 65536
        into.copy_(other.where(chance * (other.float() - nearest).abs() < error.abs(), nearest))


def rounded(values: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    if values.dtype == dtype:
        return values
    round_into(result := torch.empty_like(values, dtype=dtype), values, name)
    return result
