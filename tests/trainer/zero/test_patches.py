import inspect
from importlib import import_module

import pytest

from dpojob_trainer.zero.patches import unread_keys


def test_deepspeed_still_has_what_is_patched():
    backend = import_module("deepspeed.comm.torch")
    assert "build_shm_op()" in inspect.getsource(backend.TorchBackend.__init__)
    assert list(inspect.signature(backend.TorchBackend.new_group).parameters) == ["self", "ranks"]
    stage3 = import_module("deepspeed.runtime.zero.stage3").DeepSpeedZeroOptimizer_Stage3
    assert "z3_leaf_parameter(param)" in inspect.getsource(stage3.create_reduce_and_remove_grad_hooks)
    assert "all_gather(self.persistent_parameters)" in inspect.getsource(stage3)
    engine = import_module("deepspeed.runtime.engine").DeepSpeedEngine
    assert "self._get_gradients_for_reduction()" in inspect.getsource(engine.buffered_allreduce_fallback)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("runtime.bf16_optimizer", ["see_memory_usage(", "self.bf16_groups"]),
        ("runtime.fp16.unfused_optimizer", ["split_params_grads_into_shared_and_expert_params("]),
        ("runtime.fp16.loss_scaler", ["OVERFLOW!"]),
        ("runtime.fp16.unfused_optimizer", ["self.fp16_groups", "self.fp32_groups", "loss_scale_config.cur_scale"]),
        ("runtime.zero.parameter_offload", ["FWD_MODULE_STACK", "class ZeROOrderedDict", "._in_forward"]),
        ("runtime.zero.parameter_offload", [".pre_bwd_fn", ".post_bwd_fn", ".applied_pre_backward_ref_cnt"]),
        ("runtime.zero.parameter_offload", ["def ensure_zero_ordered_dict", "def get_param_coordinator"]),
        ("runtime.zero.partitioned_param_coordinator", ["def _invalidate_trace", "def release_backward_leftovers"]),
        ("runtime.zero.partition_parameters", [".ds_tensor", ".ds_shape", ".ds_status", ".ds_secondary_tensor"]),
        ("runtime.zero.partition_parameters", ["def _convert_to_deepspeed_param", "param.partition = "]),
        ("runtime.zero.stage3", ["self.grad_position", "def get_param_id", "self.fp32_partitioned_groups_flat"]),
        ("runtime.zero.stage_1_and_2", ["self.bit16_groups", "._hp_mapping"]),
        ("utils.tensor_fragment", ["hp_fragment_address", "lp_fragment_address"]),
        ("utils.z3_leaf_module", ["ds_z3_leaf_module"]),
    ],
)
def test_deepspeed_still_uses_the_names_that_are_read_or_replaced(module, names):
    source = inspect.getsource(import_module(f"deepspeed.{module}"))
    assert [name for name in names if name not in source] == []


def test_only_keys_that_deepspeed_does_not_know_are_unread():
    known = {
        "train_micro_batch_size_per_gpu": 1,
        "steps_per_print": 5,
        "communication_data_type": "fp32",
        "wall_clock_breakdown": False,
        "zero_optimization": {"stage": 1},
        "comms_logger": {"enabled": False},
        "flops_profiler": {"enabled": False},
        "aio": {"block_size": 1024},
    }
    assert unread_keys(known | {"steps_per_prynt": 5}) == {"steps_per_prynt"}
