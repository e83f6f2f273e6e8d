"""How long training stops for a checkpoint, beside the checkpoint's whole time, on a volume that is slowed on purpose.

It fails if that share is over TARGET. The same job also runs with no room for a copy, where each write blocks.
"""

import argparse
import contextlib
import functools
import io
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers.utils.logging import disable_progress_bar

from dpojob_trainer.checkpoints import room
from dpojob_trainer.checkpoints.host_copy import copy_to_host
from dpojob_trainer.checkpoints.manager import CheckpointManager
from dpojob_trainer.destination import manifest
from dpojob_trainer.reporting.progress import Progress
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.training.loop import Loop
from dpojob_trainer.zero.slices import on_host
from tests.support import ranks, tiny

TARGET = 0.2


def _slow_down(bytes_per_second):
    """Each file takes as long to reach the disk as it would at that rate."""
    fsync = os.fsync

    def slow(descriptor):
        time.sleep(os.fstat(descriptor).st_size / bytes_per_second)
        fsync(descriptor)

    os.fsync = slow


def _clocked(file, bytes_per_second, has_room, rank):
    """Notes, from outside, when each step runs, when training stops for a checkpoint, and when that is reported."""
    _slow_down(bytes_per_second)
    if not has_room:
        room.free_memory = lambda: {"pod": 0}

    def clock(owner, name, step_of):
        work = getattr(owner, name)

        def timed(*arguments, **options):
            began, result = time.monotonic(), work(*arguments, **options)
            with file.open("a") as stream:
                stream.write(json.dumps([name, step_of(*arguments), began, time.monotonic()]) + "\n")
            return result

        setattr(owner, name, timed)

    if rank == 0:
        clock(Loop, "_step", lambda _, step, *__: step)
        clock(CheckpointManager, "after_step", lambda _: heartbeat.current().step)
        clock(Progress, "checkpointed", lambda _, name, *__: manifest.step_of(name))


def measure(work, options, *, has_room):
    """For each checkpoint but the last step's: its bytes, the stop, its whole time, and how much it slows a step."""
    (folder := work / f"room-{has_room}").mkdir()
    every = options.every if has_room else 2
    spec = {
        "data": {"eval": None},
        "training": {"globalBatchSize": 8, "maxSteps": every * (options.checkpoints + 1)},
        "checkpoint": {"everySteps": every},
        "evaluation": {"prompts": 0},
        "zero": {"stage": options.stage},
    }
    tamper = functools.partial(_clocked, folder / "clock", options.rate * 1e6 / options.ranks, has_room)
    with contextlib.redirect_stdout(io.StringIO()):
        run = ranks.train(work, folder, options.ranks, tamper=tamper, **spec)
    events = [json.loads(line) for line in (folder / "clock").read_text().splitlines()]
    steps, saves, reports = (
        {step: times for name, step, *times in events if name == kind}
        for kind in ("_step", "after_step", "checkpointed")
    )
    stops, wholes, beside = [], [], set()
    for step in range(every, max(steps), every):
        (began, resumed), (_, reported) = saves[step], reports[step]
        stops.append(resumed - began)
        wholes.append(max(reported, resumed) - began)
        beside |= {number for number, (start, _) in steps.items() if began < start < reported}

    def seconds_of(numbers):
        return statistics.median(steps[number][1] - steps[number][0] for number in numbers)

    size = sum(file.stat().st_size for file in max((run.out / "checkpoints").glob("step-*")).iterdir())
    return size, stops, wholes, seconds_of(beside) / seconds_of(steps.keys() - beside) if beside else None


def copy_rates(gigabytes):
    """The GB/s of the copy from a GPU, through the pinned buffers and by `Tensor.to`."""
    slices = [(str(number), torch.rand(2**24, device="cuda")) for number in range(round(gigabytes * 1e9 / 2**26))]
    ways = {"pinned buffers": copy_to_host, "Tensor.to": lambda named: [(name, on_host(part)) for name, part in named]}
    for way, copy in [*ways.items()] * 2:
        torch.cuda.synchronize()
        began, copies = time.monotonic(), copy(slices)
        print(f"{way}: {len(slices) * 2**26 / 1e9 / (time.monotonic() - began):.1f} GB/s", flush=True)
        assert all(ours.equal(part.cpu()) for (_, ours), (_, part) in zip(copies, slices, strict=True))
        del copies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=40, help="the volume's MB/s, for all the ranks together")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--every", type=int, default=20, help="the steps between two checkpoints")
    parser.add_argument("--checkpoints", type=int, default=2)
    parser.add_argument("--gpu-copy", type=float, metavar="GB", help="only time the copy of that much from a GPU")
    options = parser.parse_args()
    if options.gpu_copy:
        return copy_rates(options.gpu_copy)
    os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    ranks.PATIENCE_SECONDS, shares = 3600, {}
    disable_progress_bar()
    print("| Write | Checkpoint | Whole time | Training stops for | Share, at worst | Step beside it / alone |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory(prefix="dpojob-") as name:
        work = Path(name)
        tiny.save_model(work / "model", hidden_size=512, intermediate_size=2048, num_hidden_layers=6)
        tiny.write_rows(work / "train.jsonl", tiny.text_rows(64))
        for way, has_room in (("Blocking", False), ("In the background", True)):
            size, stops, wholes, slowdown = measure(work, options, has_room=has_room)
            shares[has_room] = max(stop / whole for stop, whole in zip(stops, wholes, strict=True))
            times = f"{statistics.median(wholes):.2f} s | {statistics.median(stops):.2f} s"
            step = f"{slowdown:.2f}" if slowdown else "-"
            print(f"| {way} | {size / 1e6:.0f} MB | {times} | {shares[has_room]:.2f} | {step} |", flush=True)
    return "The target is missed." if shares[True] > TARGET else None


if __name__ == "__main__":
    sys.exit(main())
