import inspect
from importlib import import_module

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
