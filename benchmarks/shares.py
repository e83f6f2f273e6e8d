"""What each CPU rank of a whole job reads of the model's files and writes of the export, as a multiple of its share."""

import argparse
import contextlib
import io
import os
import sys
import tempfile
from pathlib import Path

from tests.support import ranks, tiny
from tests.support.manifests import overlay

# As in Qwen2.5-0.5B, the embedding is over a quarter of the dense model, and so over two shares of eight.
WIDTH = {"vocab_size": 32_000, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64}
SHAPES = {
    "llama": WIDTH | {"num_hidden_layers": 10, "intermediate_size": 2048},
    "mixtral": WIDTH | {"num_hidden_layers": 4, "intermediate_size": 1024, "num_local_experts": 6},
}
ONE_STEP = {"training": {"maxSteps": 1, "globalBatchSize": 2}, "evaluation": {"prompts": 0}}
CASES = {
    "All weights, stage 3": ("llama", {}),
    "Experts with LoRA and a separate reference, stage 3": (
        "mixtral",
        {"lora": {}, "reference": {"source": "pvc://work/reference"}},
    ),
    "QLoRA, stage 3": ("llama", {"lora": {}, "model": {"quantization": "nf4"}}),
    "LoRA, stage 2, in two pods": ("llama", {"lora": {}, "zero": {"stage": 2}, "workers": {"replicas": 2}}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--only", default="", help="run the cases whose names have this")
    options, worst = parser.parse_args(), 0
    ranks.PATIENCE_SECONDS = 3600
    os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    from tests.support.io_counts import LIMIT, shares_of_a_job

    print(f"The least and the most on any of {options.ranks} ranks, in shares.\n")
    print("| Job | Read from the sources | Written | Read back |\n|---|---|---|---|")
    for name, (architecture, spec) in CASES.items():
        if options.only not in name:
            continue
        with tempfile.TemporaryDirectory(prefix="dpojob-") as scratch, contextlib.redirect_stdout(io.StringIO()):
            work, os.environ["DPOJOB_CACHE"] = Path(scratch), f"{scratch}/cache"
            names = ["model", *["reference"] * ("reference" in spec)]
            shape = SHAPES[architecture] | {"initializer_range": 0.02}
            sources = [tiny.save_model(work / part, architecture, seed, **shape) for seed, part in enumerate(names)]
            tiny.write_rows(work / "train.jsonl", tiny.text_rows(2))
            _, shares = shares_of_a_job(work, work, options.ranks, sources, **overlay(ONE_STEP, spec))
        print(f"| {name} |", " | ".join(f"{min(each):.2f} to {max(each):.2f}" for each in shares.values()), "|")
        worst = max(worst, *map(max, shares.values()))
    return None if worst <= LIMIT else f"A rank read or wrote {worst:.2f} shares, and the limit is {LIMIT}."


if __name__ == "__main__":
    sys.exit(main())
