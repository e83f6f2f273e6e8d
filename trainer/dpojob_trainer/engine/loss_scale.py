"""Keeps fp16's gradients within its range."""

from dataclasses import dataclass

_CALM_STEPS = 1000


@dataclass
class LossScale:
    """The factor on an fp16 loss. It halves after an overflow, and doubles after many steps without one."""

    value: float = 2.0**16
    calm: int = 0
    """Steps since the value last changed."""

    def lower(self) -> bool:
        """Halves the scale after an overflow. Returns whether the step is worth another try."""
        if self.value <= 1:
            return False
        self.value, self.calm = self.value / 2, 0
        return True

    def held(self) -> None:
        """Counts a step that did not overflow."""
        self.calm += 1
        if self.calm == _CALM_STEPS:
            self.value, self.calm = self.value * 2, 0
