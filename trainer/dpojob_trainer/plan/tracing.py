"""Counts the bytes of tensors that have no storage."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dpojob_trainer.distributed.torch_patches import (
    VARLEN_ATTENTION_BACKWARD,
    FakeTensorMode,
    TorchDispatchMode,
    buffer_dict,
    grouped_mm,
    parameter_dict,
    tree_leaves,
)
from dpojob_trainer.model.nf4 import packing_of


def _everything(index: torch.Tensor | None) -> list[torch.Tensor | None]:
    """An index as it is or, for a boolean mask, the indices that would select every element."""
    if index is None or index.dtype != torch.bool:
        return [index]
    return [index.new_empty(index.numel(), dtype=torch.long)] * index.dim()


def _workspace(operator: Any, arguments: Any) -> int:
    """What an operator allocates for itself, where that grows with the tokens.

    Flash attention's backward pass sums the queries' gradient in fp32. If keys have fewer heads than queries, it first
    makes their gradient and that of the values for each query head.
    """
    if operator.name() != VARLEN_ATTENTION_BACKWARD:
        return 0
    _, query, key, *_ = arguments
    for_each_head = 2 * len(key) * query.shape[1:].numel() * key.dtype.itemsize
    return int(torch.float32.itemsize * query.numel() + for_each_head * (key.shape[1] < query.shape[1]))


class Tally(TorchDispatchMode):
    """Counts the bytes of the tensors that were made under it and are still alive."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.now = self.peak = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.index.Tensor:
            # What a mask selects depends on its values, so it counts as selecting everything.
            args = args[0], [index for given in args[1] for index in _everything(given)]
        if func is grouped_mm:
            # The experts' matmul. Its fake takes only bf16, unlike the real one.
            result = func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs or {}).to(args[0].dtype)
        else:
            result = func(*args, **kwargs or {})
        self._seen.update(arg.untyped_storage() for arg in tree_leaves(args) if isinstance(arg, torch.Tensor))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        self.peak = max(self.peak, self.now + _workspace(func, args))
        return result


@functools.cache
def _shared_mode() -> FakeTensorMode:
    """The one fake mode. Traced code may cache a tensor for its next call, and tensors of two modes cannot mix."""
    return FakeTensorMode(allow_non_fake_inputs=True)


class Tracer:
    """Makes a model on the meta device pass for one on the CPU, so that it takes the kernels that a real one would."""

    def __init__(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        self._mode = _shared_mode()
        fakes: dict[torch.Tensor, torch.Tensor] = {}
        for module in model.modules():
            tables: list[dict[str, Any]] = [parameter_dict(module), buffer_dict(module), vars(module)]
            for table in tables:
                for name, value in table.items():
                    if isinstance(value, torch.Tensor):
                        if value not in fakes:
                            fakes[value] = self._fake(value, dtype)
                        table[name] = fakes[value]

    def _fake(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        with self._mode:
            if packing := packing_of(tensor):
                return packing.parameter(torch.empty(tensor.shape, dtype=tensor.dtype))
            if isinstance(tensor, torch.nn.Parameter):
                return torch.nn.Parameter(torch.empty(tensor.shape, dtype=dtype), tensor.requires_grad)
            return torch.empty(tensor.shape, dtype=tensor.dtype)

    @contextmanager
    def counting(self) -> Iterator[Tally]:
        tally = Tally()
        with self._mode, tally:
            yield tally
