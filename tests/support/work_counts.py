"""Counts what real ranks compute and gather in each step."""

import json

import torch.distributed as dist

from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.zero import gathered, resident


def count(folder, rank, room=True):
    """Writes a line for each step: the tokens and the gathers since the last, apart from those of checks."""
    from deepspeed.comm.torch import TorchBackend

    from dpojob_trainer.training.evaluations import Evaluations
    from dpojob_trainer.training.loop import Loop

    tally = {}

    def counted(owner, name, what, amount):
        work = getattr(owner, name)

        def counting(*arguments, **named):
            key = what(*arguments)
            tally[key] = tally.get(key, 0) + amount(**named)
            return work(*arguments, **named)

        setattr(owner, name, counting)

    counted(
        Engine,
        "__call__",
        lambda engine: "trained" if engine.model.training else "evaluated",
        lambda **inputs: inputs["input_ids"].numel(),
    )
    counted(Engine, "backward", lambda *_: "passes", lambda: 1)
    counted(TorchBackend, "all_gather_into_tensor", lambda *_: "gathers", lambda **_: 1)
    counted(gathered, "join", lambda *_: "gathers", lambda: 1)
    run, after, answer = Loop.run, Loop._after_step, Evaluations._answer

    def uncounted(evaluations, step):
        earlier, metrics = dict(tally), answer(evaluations, step)
        tally.clear()
        tally.update(earlier)
        return metrics

    Evaluations._answer = uncounted

    def note(loop):
        after(loop)
        with (folder / f"work-{dist.get_rank()}").open("a") as file:
            print(json.dumps(tally), file=file)
        tally.clear()

    Loop.run, Loop._after_step = lambda loop: tally.clear() or run(loop), note
    if rank and not room:
        resident.SHARE_OF_FREE_MEMORY = 0


def counts(folder):
    return [json.loads(line) for line in (folder / "work-0").read_text().splitlines()]
