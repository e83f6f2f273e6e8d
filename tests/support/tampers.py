"""Tampers for `ranks.attempt`: each runs in a rank before it starts."""

from dpojob_trainer.checkpoints import parts
from dpojob_trainer.engine.loss_scale import LossScale
from dpojob_trainer.training import rank as rank_module
from tests.support.faults.sitecustomize import before, while_saving


def fault(owner, method, step, on_rank, what, rank):
    parts.PART_BYTES = 20_000
    if rank == on_rank:
        before(owner, method, step, what)


def fault_while_saving(owner, method, step, on_rank, what, rank, ahead=1):
    """It comes once training has gone on to finish `ahead` more steps."""
    parts.PART_BYTES = 20_000
    if rank == on_rank:
        while_saving(step, owner, method, what, ahead)


def stop_at(owner, method, step, rank):
    """What the supervisor does on SIGTERM, in the pod of the last rank only."""
    main = rank_module.main

    def stoppable(config, workdir):
        if rank == 1:
            before(owner, method, step, workdir.ask_to_stop)
        main(config, workdir)

    rank_module.main = stoppable


def allow_fp16(_rank):
    """DeepSpeed refuses a CPU with no fp16 instructions, on which torch computes it all the same."""
    from deepspeed.accelerator import get_accelerator

    type(get_accelerator()).is_fp16_supported = lambda _: True


def start_at_a_scale_that_overflows(rank):
    allow_fp16(rank)
    LossScale.__init__.__defaults__ = (2.0**24, 0)
