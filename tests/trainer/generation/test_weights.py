import mmap
from pathlib import Path
from types import SimpleNamespace

from dpojob_trainer.generation.weights import GenerationWeights
from tests.support.ranks import job_config


def test_copies_leave_free_what_an_earlier_pass_took_and_gave_back():
    taken = 2**26
    with mmap.mmap(-1, taken) as memory:
        memory[:: mmap.PAGESIZE] = b"x" * (taken // mmap.PAGESIZE)

    def room(free):
        engine = SimpleNamespace(device=SimpleNamespace(free_bytes=lambda _ranks: free))
        return GenerationWeights(job_config(Path(), Path("out")), engine, {}).room_for_copies()

    assert room(taken // 2) <= 0 < room(2**40)
