"""What the checks find in sound and wrecked runs of a real model, and what they add to a run's time.

It fails if a verdict is wrong, or if the checks add more than TARGET to the run of 1,000 pairs.
"""

import argparse
import contextlib
import functools
import io
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from dpojob_trainer.checkpoints.manager import CheckpointManager
from dpojob_trainer.training import run, steps
from dpojob_trainer.training.evaluations import Evaluations
from tests.support import ranks

TARGET = 0.05
LORA = {"rank": 8, "alpha": 16}
# The data, the pairs to train on and to hold out, the adapter, the rate, the steps, and whether it is sound.
RUNS = {
    "wrecked": ("short", 16, 12, LORA, 5e-3, 10, False),
    "advised": ("short", 16, 12, LORA, 2.5e-4, 10, True),
    "short-lora": ("short", 96, 16, LORA, 5e-4, None, True),
    "short-all": ("short", 96, 16, None, 1e-5, None, True),
    "long-lora": ("long", 48, 16, LORA, 2e-4, None, True),
    "thousand": ("short", 1000, 32, LORA, 1e-4, None, True),
}


def _clocked(file, rank):
    """Times the whole attempt, and all that the checks add to it: answers, likelihoods and early checkpoints."""
    seconds = {"attempt": 0, "checks": 0}

    def clock(owner, name, what, counts=lambda *_: True):
        work = getattr(owner, name)

        def timed(*arguments, **options):
            is_counted, began = counts(*arguments), time.monotonic()
            try:
                return work(*arguments, **options)
            finally:
                seconds[what] += is_counted * (time.monotonic() - began)
                if rank == 0:
                    file.write_text(json.dumps(seconds))

        setattr(owner, name, timed)

    clock(run, "_train", "attempt")
    clock(steps, "answer_first", "checks")
    clock(Evaluations, "_answer", "checks")
    clock(CheckpointManager, "save", "checks", lambda manager: manager._state.step in _checked(manager))


def _checked(manager):
    return {check.step for check in manager._state.checks}


def measure(name, options, folder):
    data, train, held_out, lora, rate, most_steps, _ = RUNS[name]
    spec = {
        "model": {"source": options.model},
        "data": {
            "train": {"source": str(getattr(options, data).resolve())},
            "maxSamples": train + held_out,
            "evalFraction": held_out / (train + held_out),
        },
        "lora": lora,
        "training": {"globalBatchSize": 8, "learningRate": rate, "maxSteps": most_steps},
        "checkpoint": {"everySeconds": 10**6},
    }
    with contextlib.redirect_stdout(io.StringIO()):
        result = ranks.attempt(folder, folder, options.ranks, functools.partial(_clocked, folder / "seconds"), **spec)
    failure = result.failures[0]
    if failure and failure.reason != "Degenerated":
        sys.exit(f"{name}: {failure.reason}: {failure.message}")
    seconds = json.loads((folder / "seconds").read_text())
    return result.metrics("answers"), not failure, seconds["checks"] / (seconds["attempt"] - seconds["checks"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("short", type=Path, help="at least 1,032 pairs with answers of a sentence or two")
    parser.add_argument("long", type=Path, help="at least 64 pairs with longer answers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--keep", type=Path, help="a folder for the runs' destinations")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // options.ranks))
    ranks.PATIENCE_SECONDS, failed = 24 * 3600, False
    print("| Run | Checks at steps | Ends | Repetition | Length | Log-probability a token | Verdict | Time added |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.runs:
            (folder := (options.keep or Path(temporary)).resolve() / name).mkdir(parents=True)
            checks, is_sound, share = measure(name, options, folder)
            styles = {"endRate": ".2f", "repetition": ".2f", "answerLength": ".0f", "tokenLogp": ".2f"}
            figures = [f"{checks[0][key]:{style}} → {checks[-1][key]:{style}}" for key, style in styles.items()]
            at, verdict = ", ".join(str(check["step"]) for check in checks), "sound" if is_sound else "Degenerated"
            print(f"| {name} | {at} | {' | '.join(figures)} | {verdict} | {share:.1%} |", flush=True)
            failed |= is_sound != RUNS[name][-1] or (name == "thousand" and share > TARGET)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
