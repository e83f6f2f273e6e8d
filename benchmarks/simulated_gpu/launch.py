"""Counts cases in a process with a simulated GPU, and holds the figures against the targets."""

import json
import os
import subprocess
import sys

from benchmarks.simulated_gpu.cases import CASES
from tests.support.simulated_gpu import environment

MOST_FLOPS = 1.05
MOST_OVERESTIMATE = 1.15


def count(names):
    """Yields each name with its figures, as they come."""
    ours = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "PYTHONWARNINGS": "ignore::FutureWarning"}
    command = [sys.executable, "-m", "benchmarks.simulated_gpu.rank", *names]
    env = os.environ | environment(count_only=True) | ours
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        for name, line in zip(names, (line for line in process.stdout if line.startswith("{")), strict=False):
            counts = json.loads(line)
            counts["overLeast"] = counts["flops"] / CASES[name].least_flops()
            counts["overPeak"] = counts["plan"]["peak"] / counts["peak"]
            yield name, counts
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def missed_targets(name, counts):
    plan, is_frugal = counts["plan"], CASES[name].lora and not counts["recomputes"]
    # With all weights, DeepSpeed waits for the reduction of full buckets.
    never_waits = CASES[name].lora and counts["staysGathered"]
    targets = {
        "plan and the trainer choose alike": (plan["microBatchTokens"], plan["gradientCheckpointing"])
        == (counts["microBatchTokens"], counts["recomputes"]),
        "no fewer FLOPs than the least possible": counts["overLeast"] >= 1,
        f"at most {MOST_FLOPS} times the least FLOPs": counts["overLeast"] <= MOST_FLOPS or not is_frugal,
        "no host wait between gathered layers": not (never_waits and counts["waitsBetweenLayers"]),
        "plan is at most 0.1% below the peak": counts["overPeak"] >= 0.999,
        f"plan is at most {MOST_OVERESTIMATE} times the peak": counts["overPeak"] <= MOST_OVERESTIMATE,
    }
    return [target for target, is_met in targets.items() if not is_met]
