"""`torch.cuda`, on top of the native device."""

import contextlib
import os
import sys
import traceback
from types import SimpleNamespace

import torch

from tests.support.simulated_gpu import NAME, counters
from tests.support.simulated_gpu.native import Callback, library, settings, totals

RACE_EXIT_CODE = 70


def _on_wait(operation):
    counters.waits[operation.decode(), counters.place()] += 1


def end_on_race(description):
    """Ends the process, because a fallback would catch an exception and carry on."""
    stack = "".join(traceback.format_stack()[:-1])
    os.write(2, f"{stack}Stream race on the simulated GPU: {description.decode()}.\n".encode())
    sys.stdout.flush()
    os._exit(RACE_EXIT_CODE)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        return super().__new__(cls, **identity or {"device": "cuda"})

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


def _stream(number):
    return Stream(stream_id=number, device_index=settings.index, device_type=int(torch.autograd.DeviceType.CUDA))


@contextlib.contextmanager
def _on_stream(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream or before)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def _set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    if not 0 <= index < settings.device_count:
        raise RuntimeError("CUDA error: invalid device ordinal")
    settings.index = index


def _properties(device=None):
    """The properties of an H100, except for the name and the memory."""
    return SimpleNamespace(
        name=NAME,
        total_memory=settings.capacity,
        major=9,
        minor=0,
        multi_processor_count=132,
        warp_size=32,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        uuid=f"00000000-0000-0000-0000-{settings.index:012}",
    )


def _memory_stats(device=None):
    """`torch.cuda.memory_stats`. The device caches no blocks, so what is reserved is what is allocated."""
    sizes = {"current": totals.device_bytes, "peak": totals.peak_bytes}
    kinds = ("allocated", "reserved", "active", "requested")
    return {f"{kind}_bytes.all.{when}": size for kind in kinds for when, size in sizes.items()}


def _reset_peak(device=None):
    totals.peak_bytes = totals.device_bytes


def _cudart():
    def register(address, size, flags):
        library.register_host_memory(address, size)
        return 0

    def unregister(address):
        library.unregister_host_memory(address)
        return 0

    return SimpleNamespace(
        cudaHostRegister=register, cudaHostUnregister=unregister, cudaError=SimpleNamespace(success=0)
    )


def _returning(value):
    """Returns a constant function. It is a new one each time: Dynamo refuses one object under two names."""
    return lambda *arguments, **options: value


def install():
    settings.on_wait, settings.on_race = Callback(_on_wait), Callback(end_on_race)
    # The functions that are not here, such as `get_device_name` and `memory_allocated`, call these.
    vars(torch.cuda).update(
        _initialized=True,
        _lazy_init=_returning(None),
        is_available=_returning(True),
        is_initialized=_returning(True),
        is_bf16_supported=_returning(True),
        is_current_stream_capturing=_returning(False),
        device_count=lambda: settings.device_count,
        current_device=lambda: settings.index,
        set_device=_set_device,
        _exchange_device=lambda index: settings.index,
        _maybe_exchange_device=lambda index: settings.index,
        get_device_properties=_properties,
        Stream=Stream,
        Event=Event,
        stream=_on_stream,
        set_stream=lambda stream: torch.accelerator.set_stream(stream),
        current_stream=lambda device=None: _stream(torch.accelerator.current_stream().stream_id),
        default_stream=lambda device=None: _stream(0),
        synchronize=lambda device=None: torch.accelerator.synchronize(),
        default_generators=(torch.default_generator,) * settings.device_count,
        cudart=_cudart,
    )
    memory = {
        "mem_get_info": lambda device=None: (settings.capacity - totals.device_bytes, settings.capacity),
        "memory_stats": _memory_stats,
        "reset_peak_memory_stats": _reset_peak,
        "empty_cache": _returning(None),
    }
    for module in (torch.cuda, torch.cuda.memory):
        vars(module).update(memory)
    # This module has imported its own names for these.
    vars(torch.cuda.random).update(_lazy_init=torch.cuda._lazy_init, is_initialized=torch.cuda.is_initialized)
    vars(torch.cuda.random).update(current_device=torch.cuda.current_device, device_count=torch.cuda.device_count)
    torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop = _returning(None), _returning(None)
    torch.cuda.nccl.version = _returning((2, 29, 7))
