"""The time and memory that a rank spends on its data before step 1, for 60,000 pairs and for ten times as many.

Each size runs in a fresh process, forked once the libraries have loaded. Memory is that process's anonymous resident
memory, read every 10 ms from outside. It leaves out mapped files, which a pod's ranks share and the kernel can drop.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.memory import MIB, anonymous_memory
from tests.support import tiny

# Ten times the pairs may take this much longer for each pair, and this much more memory.
SLOWDOWN, GROWTH = 1.3, 1.25
RANKS = 8


def write_pairs(path, count, chat):
    chance = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            row = {
                name: " " + " ".join(chance.choices(tiny.WORDS, k=chance.randint(4, 20)))
                for name in ("prompt", "chosen", "rejected")
            }
            file.write(json.dumps(tiny.as_chat(row) if chat else row) + "\n")


def rank(folder, pipe):
    from dpojob_trainer.data.dataset import load_dataset
    from dpojob_trainer.data.microbatches import largest_micro_batch
    from dpojob_trainer.data.schedule import Schedule
    from dpojob_trainer.logprobs.packed import PackedPairs
    from tests.support.ranks import job_config

    job, tokenizer = job_config(folder, folder / "out", data={"evalFraction": 0.05}), tiny.make_tokenizer()

    def timed(phase, work):
        wall, processor = time.monotonic(), time.process_time()
        result = work()
        pipe.send((phase, time.monotonic() - wall, time.process_time() - processor))
        pipe.recv()
        return result

    timed("start", lambda: None)
    timed("prepare", lambda: load_dataset(job, tokenizer))
    data = timed("reuse", lambda: load_dataset(job, tokenizer))
    schedule = Schedule(len(data.train), job.spec.training, 1)
    timed("rehearse", lambda: largest_micro_batch(data.train, schedule.batch_size, RANKS, 4096, PackedPairs().cost))
    timed("order", lambda: schedule.once(range(1, schedule.steps + 1)))
    pipe.send(None)


def measure(count, chat):
    """For each phase: seconds on the clock, seconds of processor time, and the peak of memory."""
    with tempfile.TemporaryDirectory(prefix="dpojob-bench-") as name:
        folder, phases, peak = Path(name), {}, 0
        os.environ["XDG_CACHE_HOME"] = name
        write_pairs(folder / "train.jsonl", count, chat)
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=rank, args=(folder, theirs))
        process.start()
        theirs.close()
        while True:
            peak = max(peak, anonymous_memory(process.pid))
            if ours.poll(0.01):
                if (report := ours.recv()) is None:
                    break
                phases[report[0]], peak = (*report[1:], max(peak, anonymous_memory(process.pid))), 0
                ours.send(None)
        process.join()
        stored = sum(file.stat().st_size for file in (folder / "dpojob").rglob("*") if file.is_file())
        source = (folder / "train.jsonl").stat().st_size
    print(f"\n{count:,} pairs: {source / MIB:.0f} MiB of JSON Lines, {stored / MIB:.0f} MiB prepared")
    print(f"{'phase':10}{'wall s':>9}{'CPU s':>9}{'peak MiB':>10}")
    for phase, (wall, processor, memory) in phases.items():
        print(f"{phase:10}{wall:9.1f}{processor:9.1f}{memory / MIB:10.0f}", flush=True)
    return sum(phase[1] for phase in phases.values()) / count, max(phase[2] for phase in phases.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=60_000, help="the smaller size")
    parser.add_argument("--chat", action="store_true", help="conversations, which go through a template")
    options = parser.parse_args()
    os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    import dpojob_trainer.training.run  # noqa: F401

    small, large = (measure(options.pairs * factor, options.chat) for factor in (1, 10))
    slowdown, growth = (b / a for a, b in zip(small, large, strict=True))
    print(f"\nWith ten times the pairs: {slowdown:.2f} times the CPU time for each, {growth:.2f} times the memory")
    return int(slowdown > SLOWDOWN or growth > GROWTH)


if __name__ == "__main__":
    sys.exit(main())
