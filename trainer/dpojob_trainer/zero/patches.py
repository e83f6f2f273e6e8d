"""Where the trainer reaches past DeepSpeed's public API. `test_patches.py` fails when DeepSpeed moves."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from importlib import import_module
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime import bf16_optimizer
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.fp16 import unfused_optimizer
from deepspeed.runtime.zero import parameter_offload, stage3
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import get_z3_leaf_modules, logger, set_z3_leaf_module

from dpojob_api.schema import Json
from dpojob_trainer.distributed.torch_patches import parameter_dict, with_only_forward_hooks, without_backward_hooks
from dpojob_trainer.zero.masters import Master
from dpojob_trainer.zero.slices import local_tensor, whole_shape


def apply(timeout: timedelta) -> None:
    """Replaces the parts of DeepSpeed that are slow, noisy or wrong for this trainer."""
    # An import statement would find torch itself under this name.
    backend: Any = import_module("deepspeed.comm.torch")
    # On CPUs DeepSpeed spends over a minute compiling a shared-memory operation that training does not use.
    backend.build_shm_op = lambda: None
    # DeepSpeed trains on a clone of the world group, and would give it torch's default timeout.
    backend.TorchBackend.new_group = lambda _, ranks: dist.new_group(ranks, timeout=timeout)
    # It would say that it skips a step, which the loop then runs again or fails on.
    logger.addFilter(lambda record: "OVERFLOW!" not in record.getMessage())
    # Stage 1's optimizer for bf16 would print its memory use whenever it starts.
    bf16_optimizer.see_memory_usage = lambda *_, **__: None
    # Stage 0 would take the norm of a 16-bit copy of all the gradients. No weight here is one of DeepSpeed's experts.
    unfused_optimizer.split_params_grads_into_shared_and_expert_params = lambda group: (
        [parameter.grad for parameter in group if parameter.grad is not None],
        [],
    )
    # A leaf's gradients are collected from a hook on the leaf, which is slow and comes too early for some inputs.
    stage3.z3_leaf_parameter = lambda param: (
        hasattr(param, "ds_z3_leaf_module") and not _is_unit(param.ds_z3_leaf_module)
    )


def shard_without_broadcast(zero: Any, parameter: Any) -> None:
    """Has a `zero.Init` keep this rank's slice of a parameter that is on the device. The other values may be anything.

    DeepSpeed's own way sends rank 0's whole parameter to all the others first.
    """
    zero._convert_to_deepspeed_param(parameter)
    parameter.partition()
    # hpZ's wider slice was cut from those other values. DeepSpeed makes it again after the first gather.
    parameter.ds_secondary_tensor = None


def gather_as_one(module: Any) -> None:
    """Has ZeRO-3 gather all of a module's weights at once. It still collects their gradients one by one."""
    set_z3_leaf_module(module, True)
    module._dpojob_unit = True


def _is_unit(module: Any) -> bool:
    return "_dpojob_unit" in vars(module)


def expert_blocks(model: Any) -> list[Any]:
    """The modules that ZeRO-3 treats as leaves for their gradients too."""
    return [module for module in get_z3_leaf_modules(model) if not _is_unit(module)]


def gather_small_weights_when_used(engine: Any) -> None:
    """Stops ZeRO-3 from gathering small weights after each step, one by one. They come with their layer anyway."""
    engine.optimizer.persistent_parameters = []


def leaf_gradients_unseen(model: Any) -> AbstractContextManager[None]:
    """Hides expert blocks' backward passes from DeepSpeed.

    ZeRO-3 collects an expert block's gradients from a hook on the block, which fires even when it has none.
    """
    return without_backward_hooks(expert_blocks(model))


@contextmanager
def leaving_no_trace(engine: Any) -> Iterator[None]:
    """For a pass that bypasses the engine and may fail at any point. ZeRO-3 is then as it was before its first pass.

    It would otherwise take a failed pass to be still running, and plan its next gathers by the part that did run.
    """
    modules, depth = list(engine.module.modules()), len(parameter_offload.FWD_MODULE_STACK)
    for module in modules:
        # As in the engine's own passes, a weight that is read outside its module is then gathered too.
        parameter_offload.ensure_zero_ordered_dict(module)
        parameter_dict(module)._in_forward = True
    try:
        yield
    finally:
        del parameter_offload.FWD_MODULE_STACK[depth:]
        for module in modules:
            parameter_dict(module)._in_forward = False
            if "applied_pre_backward_ref_cnt" in vars(module):
                module.applied_pre_backward_ref_cnt = 0
        coordinator = getattr(engine.optimizer, "parameter_offload", engine.optimizer).get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        coordinator.release_backward_leftovers()


def forward_unseen(model: Any, but: str | None = None) -> AbstractContextManager[None]:
    """Suspends DeepSpeed's forward hooks, except those from the Python module `but`.

    Registering them anew would renumber the modules and lose DeepSpeed's trace.
    """

    def stays(hook: Any) -> bool:
        origin = getattr(hook, "__module__", "")
        return origin == but or not origin.startswith("deepspeed.")

    return with_only_forward_hooks(model, stays)


@contextmanager
def lend(values: Iterable[tuple[Any, torch.Tensor]]) -> Iterator[None]:
    """Makes sharded parameters look gathered, with these values. DeepSpeed's own copies stay as they are."""
    held = []
    try:
        for parameter, value in values:
            held.append((parameter, parameter.data, parameter.ds_status))
            parameter.data, parameter.ds_status = value, ZeroParamStatus.AVAILABLE
        yield
    finally:
        for parameter, data, status in held:
            parameter.data, parameter.ds_status = data, status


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


def masters(engine: Any, trained: Sequence[torch.Tensor]) -> dict[torch.Tensor, Master]:
    """Where each trained parameter lies in the optimizer, in the order of `trained`."""
    wrapper, stage = engine.optimizer, engine.zero_optimization_stage()
    places: dict[torch.Tensor, tuple[torch.Tensor, int, int, int]] = {}
    if stage == 3:
        for param in trained:
            group, offset, size = wrapper.grad_position[wrapper.get_param_id(param)]
            places[param] = wrapper.fp32_partitioned_groups_flat[group], offset, size * dist.get_rank(), size
    elif stage == 0:
        groups = zip(
            getattr(wrapper, "fp16_groups", [trained]), getattr(wrapper, "fp32_groups", [trained]), strict=True
        )
        for narrow, wide in groups:
            places |= {param: (flat, 0, 0, param.numel()) for param, flat in zip(narrow, wide, strict=True)}
    else:
        # In bf16 with gradients summed in fp32, stage 1 has an optimizer of another class.
        members = wrapper.bit16_groups if hasattr(wrapper, "bit16_groups") else wrapper.bf16_groups
        for parameters, group in zip(members, wrapper.optimizer.param_groups, strict=True):
            (flat,) = group["params"]
            for param in parameters:
                places[param] = flat, 0, 0, 0
                if mapping := param._hp_mapping:
                    there, here = mapping.hp_fragment_address, mapping.lp_fragment_address
                    places[param] = flat, there.start, here.start, here.numel
    return {param: Master(stage, whole_shape(param), *places[param]) for param in trained}


def sum_in_fp32_without_zero(engine: Any, trained: Sequence[Any]) -> None:
    """On stage 0 gradients add up in each parameter's `grad`, which becomes fp32."""
    for parameter in trained:
        parameter.grad_dtype = torch.float32
    collect = engine._get_gradients_for_reduction

    def collect_with_zeros() -> Any:
        # DeepSpeed would give a parameter that no pass has used zeros of 16 bits, which torch then refuses.
        for parameter in trained:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter, dtype=torch.float32)
        return collect()

    engine._get_gradients_for_reduction = collect_with_zeros


def scale_loss(engine: Any, scale: float) -> float:
    """Sets fp16's loss scale. Returns what is left for the caller to multiply by: stage 0 only ever divides."""
    if engine.zero_optimization_stage():
        engine.optimizer.loss_scale = scale
        return 1
    engine.optimizer.loss_scale_config.cur_scale = scale
    return scale


def dismantle(engine: Any, trained: Sequence[Any]) -> None:
    """Destroys the engine, and removes what it leaves on the model."""
    engine.destroy()
    for module in engine.module.modules():
        # The next engine would reuse these, and they gather weights through the old one.
        for name in ("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt"):
            vars(module).pop(name, None)
    for parameter in trained:
        # A weight that has trained is a view of one buffer for all that did, and would keep it alive.
        held = local_tensor(parameter)
        held.data = held.data.clone()
        # On stage 0 the next engine starts with a step of its own, from gradients of the weights' type.
        parameter.grad, parameter.grad_dtype = None, parameter.dtype


def init(collective_seconds: int) -> None:
    """Starts DeepSpeed on the process group that the rank has joined."""
    timeout = timedelta(seconds=collective_seconds)
    apply(timeout)
    deepspeed.init_distributed(dist.get_backend(), timeout=timeout)
