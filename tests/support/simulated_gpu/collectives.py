"""Collectives with NCCL's rules, run on gloo or, when only counting, on torch's fake process group of one rank.

Every function of `torch.distributed` ends in a method of `ProcessGroup`, so those are what is replaced.
"""

import collections
import inspect

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.simulated_gpu import counters, flight_recorder
from tests.support.simulated_gpu.kernels import access, has_values
from tests.support.simulated_gpu.native import settings

# Each writes to its first argument, but for `send`, and reads the rest.
_METHODS = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "send", "recv"),
    *("allgather", "all_gather_single", "reduce_scatter", "reduce_scatter_single", "alltoall", "all_to_all_single"),
)
_streams = collections.defaultdict(lambda: torch.cuda.Stream())


def _is_nccl(group):
    return c10d._world.pg_map.get(group, [None])[0] == "nccl"


class _Work:
    """An asynchronous collective. Waiting for it holds up the current stream, and not the host."""

    def __init__(self, stream, tensors, transfer):
        self._stream, self._tensors, self._transfer = stream, tensors, transfer
        self._event = stream.record_event()

    def wait(self, timeout=None):
        if self._transfer:
            self._transfer.wait()
        torch.cuda.current_stream().wait_event(self._event)
        self._tensors, self._transfer = (), None
        return True

    def is_completed(self):
        return self._event.query()

    def __del__(self):
        # If nobody waits, NCCL's process group keeps the tensors until its kernel has ended.
        for tensor in self._tensors:
            tensor.record_stream(self._stream)


def _check(name, tensors):
    for tensor in tensors:
        if not tensor.is_cuda:
            raise RuntimeError(f"No backend type associated with device type {tensor.device.type} ({name})")
        if not torch._prims_common.is_non_overlapping_and_dense_or_false(tensor):
            raise ValueError(f"Tensors must be contiguous ({name})")
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise TypeError(f"output tensor must have the same type as input tensor ({name})")


def _count(name, size):
    key = name, counters.place()
    counters.collectives[key] += 1
    counters.bytes_by_collective[key] += size


def _on_device(name, on_host):
    def collective(group, *arguments):
        if not _is_nccl(group):
            return on_host(group, *arguments)
        parts = [[leaf for leaf in tree_leaves(argument) if torch.is_tensor(leaf)] for argument in arguments[:2]]
        tensors = [tensor for part in parts for tensor in part]
        _check(name, tensors)
        _count(name, max(sum(tensor.nbytes for tensor in part) for part in parts))

        # A synchronous collective runs on the current stream, and an asynchronous one on the group's own.
        is_async = getattr(arguments[-1], "asyncOp", True)
        stream = _streams[group] if is_async else torch.cuda.current_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            inputs = tree_map_only(torch.Tensor, lambda tensor: access(tensor, name), arguments[1:])
            output = tree_map_only(torch.Tensor, lambda tensor: access(tensor, name, name != "send"), arguments[0])
        transfer = on_host(group, output, *inputs) if has_values(*tensors) else None
        # The peer of a send may first have one of its own to start.
        if transfer and name not in ("send", "recv"):
            transfer.wait()
        return _Work(stream, tensors, transfer) if is_async else None

    return collective


def _barrier(on_host):
    def barrier(group, opts):
        if _is_nccl(group):
            _count("barrier", 0)
            torch.cuda.current_stream().synchronize()
            opts.device, opts.device_ids = torch.device("cpu"), []
        return on_host(group, opts=opts)

    return barrier


def _new_group(make):
    def new_group(*arguments, **options):
        given = inspect.signature(make).bind(*arguments, **options).arguments
        if given["backend"] != "nccl":
            return make(**given)
        if settings.count_only:
            import torch.testing._internal.distributed.fake_pg  # noqa: F401
        stand_in = {"backend": "fake" if settings.count_only else "gloo", "device_id": None, "backend_options": None}
        group, store = make(**given | stand_in)
        if store is not None:
            c10d._world.pg_map[group] = "nccl", store
            group.bound_device_id = given.get("device_id")
            flight_recorder.listen(group.rank())
        return group, store

    return new_group


def install():
    for name in _METHODS:
        setattr(dist.ProcessGroup, name, _on_device(name, getattr(dist.ProcessGroup, name)))
    dist.ProcessGroup.barrier = _barrier(dist.ProcessGroup.barrier)
    c10d._new_process_group_helper = _new_group(c10d._new_process_group_helper)
    c10d._get_split_source = lambda group: None
    dist.is_nccl_available = lambda: True
    # NCCL sends pickled objects through the device.
    device_for_objects = c10d._get_object_coll_device
    c10d._get_object_coll_device = lambda group=None: (
        "cuda" if _is_nccl(group or dist.group.WORLD) else device_for_objects(group)
    )
