"""The memory of one pass from the shapes of the weights alone, which takes no time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dpojob_trainer.data.example import Example
from dpojob_trainer.logprobs.base import LogprobsComputer
from dpojob_trainer.logprobs.padded import PlainRows
from dpojob_trainer.model.lisa import find_layers
from dpojob_trainer.model.nf4 import dense_shape
from dpojob_trainer.model.nf4_layers import dequantized_at_once
from dpojob_trainer.plan.memory import Pass, PassSettings

_MARGIN = 16
_THREE_FP32_COPIES = 12


class PassMemory(Protocol):
    """Gives the memory of one pass through a model."""

    @property
    def computer(self) -> LogprobsComputer: ...

    def of_examples(self, examples: Sequence[Example], settings: PassSettings, *, backward: bool) -> Pass: ...

    def of_rows(self, rows: int, length: int, *, cached: bool) -> Pass:
        """A pass over padded rows with no head: prompts that fill a cache, or texts for a reward model."""


class Rough:
    """A guess at a pass's memory: a layer keeps each matrix's input and output twice, and all logits are held."""

    def __init__(self, model: Any, itemsize: int, *, recomputes: bool) -> None:
        config, self._recomputes = model.config.get_text_config(), recomputes
        widths = [
            sum(sum(shape[-2:]) for shape in map(dense_shape, layer.parameters()) if len(shape) > 1)
            for layer in find_layers(model) or [model]
        ]
        self._layers = [2 * itemsize * width for width in widths]
        self.inputs: int = itemsize * getattr(config, "hidden_size", 0) * len(widths)
        """The bytes of one token in the inputs of all layers."""
        # The weights, their sum with an adapter's update, and its gradient.
        self._dequantized = 3 * itemsize * dequantized_at_once(model)
        self.vocabulary: int = getattr(config, "vocab_size", 0)
        self.heads: int = (getattr(config, "num_attention_heads", None) or 1) * len(widths)

    def of_tokens(self, tokens: int, *, backward: bool) -> Pass:
        kept = sum(self._layers) if backward and not self._recomputes else 2 * self.inputs
        each = kept + max(self._layers) + _THREE_FP32_COPIES * self.vocabulary
        return Pass(tokens * each + self._dequantized, tokens * kept)


@dataclass(frozen=True)
class Bound:
    """An upper bound on a pass's memory, even with whole attention matrices. A job that fits it needs no trace."""

    rough: Rough

    @property
    def computer(self) -> LogprobsComputer:
        return PlainRows()

    def of_examples(self, examples: Sequence[Example], settings: PassSettings, *, backward: bool) -> Pass:
        rows = sum(len(example.completions) for example in examples)
        return self.of_rows(rows, max(example.length for example in examples), cached=False)

    def of_rows(self, rows: int, length: int, *, cached: bool) -> Pass:
        attention = _THREE_FP32_COPIES * self.rough.heads * rows * length**2
        most = _MARGIN * self.rough.of_tokens(rows * length, backward=True).peak + attention
        return Pass(most, most)
