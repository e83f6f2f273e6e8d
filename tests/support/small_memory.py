"""A job on ranks that are told that they have little memory."""

import os

SPEC = {"training": {"globalBatchSize": 22, "maxSteps": 1}, "zero": {"stage": 0}}


def with_memory(mebibytes, rank):
    """What is left for tensors on the last rank. The others have plenty."""
    from dpojob_trainer.distributed.device import Device
    from dpojob_trainer.logprobs.packed import PackedPairs

    score = PackedPairs.get_logprobs

    def noting(computer, engine, pairs, **options):
        if engine._deepspeed:
            print(f"a pass of {computer.cost(pairs)} tokens", flush=True)
        return score(computer, engine, pairs, **options)

    PackedPairs.get_logprobs = noting
    if rank == int(os.environ["WORLD_SIZE"]) - 1:
        Device.total_bytes = lambda *_: int((mebibytes + 512) * 2**20 / 0.9)
