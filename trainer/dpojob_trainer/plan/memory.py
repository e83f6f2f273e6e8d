"""What a rank holds at each moment that may be its peak."""

from dataclasses import astuple, dataclass
from typing import Self


@dataclass(frozen=True)
class PassSettings:
    """What decides the memory of a pass, besides its examples and whether it recomputes."""

    sp_size: int = 1
    offloads: bool = False
    tiles: bool = False


@dataclass(frozen=True)
class Pass:
    """The bytes that a pass through the model adds."""

    peak: int
    kept: int
    """What the layers keep, for the backward pass or in a cache."""
    most_kept: int = 0
    """The most that one layer keeps."""
    offloaded: int = 0
    """What the layers keep in host memory."""


@dataclass(frozen=True)
class Memory:
    """Bytes, by what they hold."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    """The optimizer's moments, the fp32 masters, and what its step makes."""
    reference: float = 0
    """The reference model, and any reward model."""
    activations: float = 0
    buffers: float = 0
    """ZeRO's buckets, and the weights that it has gathered."""

    def __add__(self, other: Self) -> "Memory":
        return Memory(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def total(self) -> int:
        return round(sum(astuple(self)))
