"""The allocators' settings, the reduce bucket and the gradients' sum, as ranks on GPUs have them."""

import json
import os
import re

import torch

from dpojob_trainer.distributed.allocator import pinned_bytes
from tests.gpu import launch
from tests.support import gradient_sums, simulated_gpu

# Far from a power of two.
PINNED = 2**25 + 2**20


def describe_allocators():
    found = {name: os.environ.get(name) for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")}
    if not simulated_gpu.is_active():
        before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
        held = torch.empty(PINNED, dtype=torch.uint8, pin_memory=True), torch.empty(1, device="cuda")
        found["pinned"] = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) - before
        found["expandable"] = [segment["is_expandable"] for segment in torch.cuda.memory_snapshot()]
        del held
    print("Allocators:", json.dumps(found))


def measure_with_a_setting_of_the_users(rank):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "garbage_collection_threshold:0.9"
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    gradient_sums.measure_in_place_of_training(rank, afterwards=describe_allocators)


def test_gradients_add_up_exactly_and_neither_the_bucket_nor_the_allocators_waste_memory(work, tmp_path):
    run = launch.attempt(work, tmp_path, {}, measure_with_a_setting_of_the_users)

    found = gradient_sums.measured(run)
    gradient_sums.assert_exact(found)
    trained = 2 * gradient_sums.WEIGHTS
    assert all(trained < layout["bucket"] < 1.25 * trained for layout in found.values())

    allocators = json.loads(re.search(r"Allocators: (.*)", run.log())[1])
    has_pinned_limit = torch.__version__ >= "2.13"
    settings = allocators["PYTORCH_CUDA_ALLOC_CONF"]
    assert settings.startswith("garbage_collection_threshold:0.9,expandable_segments:True")
    assert allocators["PYTORCH_ALLOC_CONF"] is None and ("pinned_max_cached" in settings or not has_pinned_limit)
    if not simulated_gpu.is_active():
        assert allocators["expandable"] and all(allocators["expandable"])
        assert allocators["pinned"] == pinned_bytes(PINNED) == PINNED or not has_pinned_limit
