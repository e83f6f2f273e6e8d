"""The simulated GPU keeps CUDA's rules, and counts what it says that it counts."""

import subprocess
import sys

import pytest
import torch

from tests.support import simulated_gpu

pytestmark = pytest.mark.skipif(not simulated_gpu.is_active(), reason="tests the simulated GPU")


@pytest.fixture
def races():
    """Collects the reports, which would otherwise end the process."""
    from tests.support.simulated_gpu import native, runtime

    found = []
    torch.cuda.synchronize()
    native.settings.on_race = native.Callback(lambda description: found.append(description.decode()))
    yield found
    torch.cuda.synchronize()
    native.settings.on_race = native.Callback(runtime.end_on_race)


@pytest.mark.parametrize("waits", [True, False])
def test_reading_another_streams_result_is_a_race_without_a_wait(races, waits):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        result = torch.ones(4, device="cuda")
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    result.neg()
    assert races == [f"aten::neg reads on stream 0 while aten::fill_ writes on stream {side.stream_id}"] * (not waits)


@pytest.mark.parametrize("recorded", [True, False])
def test_freeing_what_another_stream_reads_is_a_race_without_record_stream(races, recorded):
    tensor, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.neg()
    if recorded:
        tensor.record_stream(side)
    del tensor
    torch.ones(4, device="cuda")
    assert ["a freed tensor" in race for race in races] == [True] * (not recorded)


def test_non_blocking_copy_reaches_the_host_only_when_it_waits(races):
    pinned = torch.zeros(2).pin_memory()
    pinned.copy_(torch.ones(2, device="cuda"), non_blocking=True)
    assert pinned.isnan().all()
    torch.cuda.synchronize()
    assert pinned.tolist() == [1, 1] and not races


def test_changing_pinned_memory_that_is_being_copied_is_a_race(races):
    pinned = torch.zeros(2).pin_memory()
    pinned.to("cuda", non_blocking=True)
    pinned += 1
    torch.cuda.synchronize()
    assert races == ["the host wrote to pinned memory while a non-blocking copy reads on stream 0"]


def test_triton_kernel_rounds_bf16_and_is_checked_for_races(races):
    from dpojob_trainer.kernels.triton_kernels import swiglu

    gate, up = torch.randn(2, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.cuda.stream(torch.cuda.Stream()):
        result = swiglu(gate.cuda(), up.cuda())
    assert torch.equal(result.cpu(), (torch.nn.functional.silu(gate.float()) * up.float()).bfloat16())
    assert ["while _swiglu writes" in race for race in races] == [True]
    with pytest.raises(ValueError, match="cpu tensor"):
        swiglu(gate, up)


COUNTED = """
import resource, torch, torch.distributed as dist
from tests.support.simulated_gpu import counters

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=64)
part = torch.ones(2**10, 2**16, dtype=torch.bfloat16, device="cuda")
counters.reset()
whole = part.new_empty(2**16, 2**16)
dist.all_gather_single(whole, part)
(part @ whole).sum().item()
counts = counters.read()
assert counts.matmul_flops == 2 * 2**10 * 2**16 * 2**16, counts
assert counts.collective_bytes == 2**33 and counts.waits.total() == 1, counts
assert counts.peak_bytes == 2**33 + 2 * 2**27 + 512, counts
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**21
whole.clone()
"""


def test_counting_takes_real_sizes_up_to_the_devices_memory():
    device = [sys.executable, "-m", "tests.support.simulated_gpu", "--count-only", "--memory", "16"]
    result = subprocess.run([*device, sys.executable, "-c", COUNTED], capture_output=True, text=True, timeout=300)
    assert f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {2**33} bytes" in result.stderr
