"""Pairs per second of dpojob and of TRL's DPOTrainer, on the same model, tokens, steps, precision, stage and ranks.

Both train for two epochs. Start-up and warm-up are left out, and the reference's passes count wherever they run. TRL
gets a search for its best settings. The command fails if a loss or a gradient's norm differs, or a target is missed.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import ON_GPUS
from dpojob_trainer.launcher.openmp import SHORT_SPIN
from dpojob_trainer.launcher.torchrun import ON_CPUS


def layout(text):
    count, _, stage = text.partition(":")
    if int(count) < 1 or int(stage) not in range(4):
        raise ValueError
    return int(count), int(stage)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="*", default=[Path("examples/data/train.jsonl")], help="any layout")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layouts", type=layout, nargs="+", default=[(1, 0), (2, 3)], metavar="RANKS:STAGE")
    parser.add_argument("--batch", type=int, default=16, help="pairs in a step, over all ranks")
    parser.add_argument("--steps", type=int, default=1, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=1, help="of dpojob and TRL's best in turn; the median counts")
    parser.add_argument("--all-weights", action="store_true", help="in place of LoRA")
    parser.add_argument(
        "--trees", action="store_true", help="give each prompt four ranked answers, which make six pairs"
    )
    parser.add_argument("--sharded", action="store_true", help="under ZeRO-3, let neither keep the weights gathered")
    parser.add_argument("--every-setting", action="store_true", help="try more of TRL's than its batch size")
    parser.add_argument("--gpus", action="store_true", help="one for each rank, in bf16")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args()
    if min(options.batch, options.steps, options.rounds) < 1:
        parser.error("--batch, --steps and --rounds must be 1 or more")
    if any(options.batch % count for count, _ in options.layouts):
        parser.error("--batch must be a multiple of the ranks")
    if options.trees and options.batch % 6:
        parser.error("with --trees, --batch must be a multiple of 6")
    if missing := [file for file in options.data if not file.exists()]:
        parser.error(f"{missing[0]} does not exist")

    # Both trainers' ranks get dpojob's settings for the allocator. They must be there before any process starts.
    os.environ |= ON_GPUS if options.gpus else ON_CPUS | SHORT_SPIN | {"DS_ACCELERATOR": "cpu"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    # A rank ends as soon as it has been measured, and leaves its progress bars' locks behind.
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"
    from benchmarks.speed.contest import Contest

    reports = []
    for data in options.data:
        for count, stage in options.layouts:
            with tempfile.TemporaryDirectory(prefix="dpojob-") as folder:
                reports.append(Contest(Path(folder), options, data, count, stage).run())
            if options.json:
                options.json.write_text(json.dumps(reports, indent=2))
    return (
        "\n".join(
            f"{report['title']}: {text}" for report in reports for text in report["disagreements"] + report["missed"]
        )
        or 0
    )


if __name__ == "__main__":
    sys.exit(main())
