"""Where the trainer uses torch's private names. `test_torch_patches.py` fails when one moves."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

# Operators with no public function. Flash attention's also return the log-sum-exp, which lets parts be merged.
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
softmax_backward_into = torch.ops.aten._softmax_backward_data.out
grouped_mm = torch.ops.aten._grouped_mm.default
VARLEN_ATTENTION_BACKWARD = "torch_attn::_varlen_attn_backward"


def onednn_linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear` through oneDNN, with no copy into its own format. Only a build of torch with oneDNN has it."""
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return output


def onednn_blocked(weight: torch.Tensor) -> torch.Tensor:
    """A copy of a weight in oneDNN's own format, which only `onednn_linear` can read."""
    blocked: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight.default(weight, 8)
    return blocked


def collectives_entered() -> int:
    """How many collectives this rank has entered, over all its process groups.

    Both names are looked up even while there is no group, so that a first call shows whether they still exist.
    """
    process_group: Any = dist.ProcessGroup
    sequence_number, count = process_group._get_sequence_number_for_group, 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(RuntimeError):  # The group is still being made.
            count += sequence_number(group)
    return count


def set_allocator_settings(settings: str) -> None:
    """Applies settings in the form of PYTORCH_ALLOC_CONF, even after torch has read that variable."""
    torch._C._accelerator_setAllocatorSettings(settings)


def is_being_checkpointed() -> bool:
    """Whether the running code is inside `torch.utils.checkpoint`, which then decides what backward is left."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def parameter_dict(module: torch.nn.Module) -> Any:
    """The dictionary in which a module holds its own parameters. ZeRO-3 replaces it with a class of its own."""
    return module._parameters


def buffer_dict(module: torch.nn.Module) -> Any:
    """The dictionary in which a module holds its own buffers."""
    return module._buffers


@contextlib.contextmanager
def without_backward_hooks(modules: Iterable[Any]) -> Iterator[None]:
    """Takes all the backward hooks off these modules, and puts them back afterwards."""
    held = {module: module._backward_hooks for module in modules}
    for module in held:
        module._backward_hooks = OrderedDict()
    try:
        yield
    finally:
        for module, hooks in held.items():
            module._backward_hooks = hooks


@contextlib.contextmanager
def with_only_forward_hooks(model: torch.nn.Module, stays: Callable[[Any], bool]) -> Iterator[None]:
    """Takes off the forward hooks and pre-hooks that `stays` refuses, and puts them back in their old order."""
    kinds = ("_forward_pre_hooks", "_forward_hooks")
    held = [(hooks, hooks.copy()) for module in model.modules() for name in kinds if (hooks := vars(module)[name])]
    for hooks, before in held:
        for key in [key for key, hook in before.items() if not stays(hook)]:
            del hooks[key]
    try:
        yield
    finally:
        for hooks, before in held:
            # What was added meanwhile stays: transformers hooks a router only once, in the first pass that needs it.
            merged = {key: hook for key, hook in before.items() if key in hooks or not stays(hook)} | hooks
            hooks.clear()
            hooks.update(merged)
