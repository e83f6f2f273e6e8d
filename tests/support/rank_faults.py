"""What goes wrong in a rank. `at` and the functions that take a rank are tampers for `tests.support.ranks`."""

import errno
import os
import shutil
from functools import partial
from pathlib import Path

from dpojob_trainer.checkpoints.store import Store
from dpojob_trainer.distributed.coordinator import Coordinator
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.logprobs.packed import PackedPairs
from dpojob_trainer.model import stochastic_rounding
from dpojob_trainer.runtime import heartbeat
from tests.support.faults.sitecustomize import before, run_out_of_memory


def _at(step, fault, on_rank, rank):
    if rank == on_rank:
        before(Engine, "backward", step, fault)


def at(step, fault, rank=0):
    return partial(_at, step, fault, rank)


def divide_by_zero():
    return 1 / 0


def touch_illegal_memory():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def lose_the_volume():
    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))


def fill_the_disk():
    Path("/dev/full").write_text("a")


def vanish():
    """As a rank whose node has gone, which reports nothing."""
    os._exit(0)


def be_told_to_stop():
    Coordinator.is_told_to_stop = lambda _: True


def passes_of_at_most(tokens, step, _rank):
    """From that step on, a larger micro-batch does not fit."""
    get_logprobs = PackedPairs.get_logprobs

    def limited(computer, engine, pairs, **options):
        if heartbeat.current().step >= step - 1 and len(pairs) > 1 and heartbeat.current().activity == "Training":
            print(f"A pass of {computer.cost(pairs)} tokens", flush=True)
            if computer.cost(pairs) > tokens:
                run_out_of_memory()
        return get_logprobs(computer, engine, pairs, **options)

    PackedPairs.get_logprobs = limited


def bytes_in(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def volume_of(size, folder, _rank, *, tells=True):
    """Under a quota, a volume does not tell how little is left."""
    usage, save = shutil.disk_usage(folder), Store.save

    def limited(store, state, slices, *others):
        slices = [(name, tensor.clone()) for name, tensor in slices]
        if bytes_in(folder) + sum(tensor.nbytes for _, tensor in slices) > size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return save(store, state, slices, *others)

    Store.save = limited
    if tells:
        shutil.disk_usage = lambda _: usage._replace(free=size - bytes_in(folder))


def round_to_nearest(_rank):
    """As PEFT's merge does, which loses a small update."""
    stochastic_rounding.round_into = lambda result, values, *_, **__: result.copy_(values)
