"""A job on ranks that are told that they have little memory."""

import os

SPEC = {"training": {"globalBatchSize": 22, "maxSteps": 1}, "zero": {"stage": 0}}


def with_memory(mebibytes, rank):
    """A tamper that leaves the last rank `mebibytes` for tensors, and prints the size of each micro-batch.

    The other ranks have plenty.
    """
    from dpojob_trainer.distributed.device import Device
    from dpojob_trainer.logprobs.packed import PackedPairs

    get_logprobs = PackedPairs.get_logprobs

    def noting(computer, engine, pairs, **options):
        if engine._deepspeed:
            print(f"a pass of {computer.cost(pairs)} tokens", flush=True)
        return get_logprobs(computer, engine, pairs, **options)

    PackedPairs.get_logprobs = noting
    if rank == int(os.environ["WORLD_SIZE"]) - 1:
        Device.total_bytes = lambda *_: int((mebibytes + 512) * 2**20 / 0.9)
