"""The memory that one long pair takes to train, on tiny models with each kind of attention.

It is a rank's peak resident memory, less that of the same job with a pair of 22 tokens. The last columns are for two
ranks that share the row, and give the one that needs more.
"""

import argparse
import math
import operator
import os
import random
import sys
import tempfile
from pathlib import Path

from tests.support import tiny
from tests.support.manifests import PLAIN_TEXT

LENGTHS = (22, 2_200, 22_000)
# Ten times the tokens may take this much more than ten times the memory.
SLACK = 1.2
# Each of two ranks that share a row may take this much of one rank's memory.
MOST_OF_ONE_RANK = 0.6
SHAPE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "max_position_embeddings": max(LENGTHS)}
MODELS = {
    "llama": SHAPE,
    "mistral": SHAPE | {"sliding_window": 1024},
    "gemma2": SHAPE | {"sliding_window": 1024, "attn_logit_softcapping": 50.0},
}


def peaks(folder, model, length, ranks=1):
    from benchmarks.speed import ours

    chance = random.Random(0)
    # With the start token and both ends: half of the tokens are the prompt, and a quarter each answer.
    sizes = {"prompt": length - 2 * (length // 4) - 1, "chosen": length // 4 - 1, "rejected": length // 4 - 1}
    row = {name: "".join(f" {word}" for word in chance.choices(tiny.WORDS, k=size)) for name, size in sizes.items()}
    file = tiny.write_rows(folder / "pair.jsonl", [row])
    spec = {
        "model": {"source": str(model)},
        "data": PLAIN_TEXT | {"train": {"source": str(file)}, "maxLength": length},
        "training": {"globalBatchSize": 1, "sequenceParallel": ranks},
        "workers": {"processesPerReplica": ranks},
        "evaluation": {"prompts": 0},
    }
    results = ours.run(folder / f"{model.name}-{length}-{ranks}", ranks, spec)
    for result in results:
        # The reference reads the pair, and then the policy.
        assert result["steps"][0]["tokens"] == 2 * math.ceil((length - 1) / ranks) and result["steps"][0]["norm"] > 0
    return [result["peak"] / 2**20 for result in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", choices=MODELS, default=list(MODELS))
    options, has_missed = parser.parse_args(), False
    # With a low threshold, freed tensors go straight back to the kernel, and resident memory is live memory.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "65536", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONWARNINGS": "ignore:resource_tracker"}
    print(f"| Model | MiB at {LENGTHS[1]:,} tokens | At {LENGTHS[2]:,} | Ratio | On two ranks | Over one rank's |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory(prefix="dpojob-") as name:
        for architecture in options.architectures:
            model = tiny.save_model(Path(name, architecture), architecture, **MODELS[architecture])
            least, *others = (peaks(Path(name), model, length)[0] for length in LENGTHS)
            short, long = (other - least for other in others)
            shared = max(map(operator.sub, *(peaks(Path(name), model, length, 2) for length in LENGTHS[::-2])))
            cells = f"{short:,.0f} | {long:,.0f} | {long / short:.1f} | {shared:,.0f} | {shared / long:.2f}"
            print(f"| {architecture} | {cells} |", flush=True)
            has_missed |= long / short > SLACK * LENGTHS[2] / LENGTHS[1] or shared / long > MOST_OF_ONE_RANK
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
