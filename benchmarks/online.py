"""Prompts per second of online DPO under ZeRO-3, beside TRL's OnlineDPOTrainer with its cache on.

Both get the same model, prompts, judge, global batch, precision and ranks. The learning rate is too small to change the
answers, so that both generate about as many tokens throughout. The first steps warm up, and are left out.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.shapes import SHAPES
from dpojob_trainer.launcher.openmp import SHORT_SPIN
from dpojob_trainer.launcher.torchrun import ON_CPUS
from tests.support.manifests import PLAIN_TEXT, manifest

TARGET = 2.5
WARM_UP = 2
MAX_LENGTH = 1024
LORA = {"rank": 8, "alpha": 16}
TRL = {"defaults": "TRL, DeepSpeed's defaults", "tuned": "TRL, dpojob's ZeRO settings"}


def timed(command, options, env=None):
    """Prompts per second, and tokens in an answer, from the line that each step prints."""
    times, lengths, lines = [], [], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env) as process:
        for line in process.stdout:
            lines.append(line)
            if found := re.match(r"step .* length ([\d.]+)", line):
                times.append(time.monotonic())
                lengths.append(float(found[1]))
    if process.returncode or len(times) != WARM_UP + options.steps:
        sys.exit("".join(lines[-40:]))
    return options.steps * options.batch / (times[-1] - times[WARM_UP - 1]), fmean(lengths[WARM_UP:])


def ours(folder, options, lora):
    file = folder / "prompts.jsonl"
    # TRL gives only conversations to the chat template.
    is_text = isinstance(json.loads(file.read_text().partition("\n")[0])["prompt"], str)
    spec = {
        "model": {"source": options.model},
        "data": {"train": {"source": str(file)}, "maxLength": MAX_LENGTH} | (PLAIN_TEXT if is_text else {}),
        "online": {"maxNewTokens": options.new_tokens, "judge": {"similarity": {"column": "groundtruth"}}},
        "lora": LORA if lora else None,
        "training": {"globalBatchSize": options.batch, "maxSteps": WARM_UP + options.steps, "learningRate": 1e-9},
        "workers": {"gpusPerReplica": options.ranks * options.gpus, "processesPerReplica": options.ranks},
        "output": {"destination": f"ours-{lora}"},
    }
    spec["training"]["gradientCheckpointing"] = False
    (folder / "job.yaml").write_text(json.dumps(manifest(**spec)))
    return timed([sys.executable, "-m", "dpojob_cli", "run", folder / "job.yaml"], options)


def theirs(folder, options, lora, tuned):
    settings = vars(options) | {"data": str(folder / "prompts.jsonl"), "out": str(folder / "trl"), "tuned": tuned}
    settings |= {"steps": WARM_UP + options.steps, "lora": LORA if lora else None, "max_length": MAX_LENGTH}
    threads = max(1, len(os.sched_getaffinity(0)) // options.ranks)
    env = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo", "TOKENIZERS_PARALLELISM": "false"}
    env |= {} if options.gpus else ON_CPUS | SHORT_SPIN | {"DS_ACCELERATOR": "cpu"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={options.ranks}"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return timed([*torchrun, *local, "-m", "benchmarks.online_trl", json.dumps(settings)], options, env | os.environ)


def synthetic_rows(folder, shape):
    """Writes a model with random weights, and returns rows with the lengths of the prompts of `hh`."""
    # In a process of its own, so that this one takes none of the GPU's memory.
    subprocess.run([sys.executable, "-m", "benchmarks.speed.synthetic", folder, "--shape", shape], check=True)
    pairs = map(json.loads, (folder / "hh.jsonl").read_text().splitlines())
    short = (pair for pair in pairs if len(pair["prompt"].split()) <= MAX_LENGTH // 2)
    return [json.dumps({"prompt": pair["prompt"], "groundtruth": pair["chosen"]}) for pair in short]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", choices=[*SHAPES, "tiny"], help="random weights and prompts, with no download")
    parser.add_argument("--data", type=Path, default=Path("examples/data/questions.jsonl"), help="prompt, groundtruth")
    parser.add_argument("--train", nargs="+", choices=["lora", "all-weights"], default=["lora"])
    parser.add_argument("--trl", nargs="+", choices=TRL, default=list(TRL), help="the ZeRO settings that TRL gets")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--gpus", action="store_true", help="one for each rank, in bf16")
    parser.add_argument("--batch", type=int, default=8, help="prompts in a step, over all ranks")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--steps", type=int, default=4, help="after the warm-up")
    options, ratios = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.shape:
            options.model, rows = str(folder / "model"), synthetic_rows(folder, options.shape)
        else:
            rows = [line for line in options.data.read_text().splitlines() if line.strip()]
        if len(rows) < options.batch or options.batch % options.ranks:
            parser.error("--batch must be a multiple of --ranks, and at most the number of prompts")
        print("| Trains | Trainer | Prompts per second | Tokens in an answer |\n|---|---|---|---|")
        # Whole batches only.
        (folder / "prompts.jsonl").write_text("\n".join(rows[: len(rows) - len(rows) % options.batch]) + "\n")
        for what in options.train:
            lora, rates = what == "lora", []
            runs = {"dpojob": ours} | {TRL[zero]: partial(theirs, tuned=zero == "tuned") for zero in options.trl}
            for trainer, run in runs.items():
                rate, length = run(folder, options, lora)
                rates.append(rate)
                print(f"| {what} | {trainer} | {rate:.3f} | {length:.1f} |", flush=True)
            ratios.append(rates[0] / max(rates[1:]))
            print(f"| {what} | dpojob over TRL's best | {ratios[-1]:.2f} times | |", flush=True)
    return int(min(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
