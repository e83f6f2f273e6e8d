"""Each rank's extra peak memory during load, merge, sync and save under ZeRO-3, beside the gather-everything way.

Extra memory is the peak of a rank's anonymous resident memory during an operation, less the larger of what it holds
before and after. So it leaves out mapped files, and the shards that a load is meant to leave behind.
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from tests.support import tiny

OPERATIONS = ("load", "merge", "sync", "save")
MIB = 2**20
# A file of the export, and as much again for the libraries' own needs.
FIXED_BUFFER = 128 * MIB
SHAPES = {
    "llama": {"intermediate_size": 6144},
    "mixtral": {"intermediate_size": 1536, "num_local_experts": 4},
}
WIDTH = {"hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 128}


def anonymous_memory(pid):
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def watch(pids, pipes):
    """Ranks announce the start and the end of each operation, and wait until their memory has been read."""
    extras = {}
    while operation := pipes[0].recv():
        for pipe in pipes[1:]:
            pipe.recv()
        peaks = before = [anonymous_memory(pid) for pid in pids]
        for pipe in pipes:
            pipe.send(None)
        while not all(pipe.poll() for pipe in pipes):
            peaks = [max(peak, anonymous_memory(pid)) for peak, pid in zip(peaks, pids, strict=True)]
            time.sleep(0.0005)
        after = [anonymous_memory(pid) for pid in pids]
        extras[operation] = [max(0, peak - max(held)) for peak, *held in zip(peaks, before, after, strict=True)]
        for pipe in pipes:
            pipe.recv()
            pipe.send(None)
    return extras


def measure(folder, ranks, way):
    import torch.distributed as dist

    from benchmarks.memory_ranks import rank

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context = multiprocessing.get_context("spawn")
    ours, theirs = zip(*(context.Pipe() for _ in range(ranks)), strict=True)
    processes = [
        context.Process(target=rank, args=(folder, number, ranks, store.port, way, pipe), daemon=True)
        for number, pipe in enumerate(theirs)
    ]
    for process, pipe in zip(processes, theirs, strict=True):
        process.start()
        pipe.close()
    extras = watch([process.pid for process in processes], ours)
    for process in processes:
        process.join()
    return extras


def layer_bytes(folder):
    from safetensors.torch import load_file

    return sum(
        2 * tensor.numel() for name, tensor in load_file(folder / "model.safetensors").items() if ".layers.0." in name
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", choices=SHAPES, default="llama")
    parser.add_argument("--layers", type=int, default=3, help="of the smaller model; the larger has 4 times as many")
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    # With a low threshold, freed tensors go straight back to the kernel, and resident memory is live memory.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "65536", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    depths, results = (options.layers, 4 * options.layers), {}
    for layers in depths:
        with tempfile.TemporaryDirectory(prefix="dpojob-") as name:
            shape = WIDTH | SHAPES[options.architecture] | {"num_hidden_layers": layers}
            layer = layer_bytes(tiny.save_model(Path(name, "model"), options.architecture, **shape))
            for way in ("dpojob", "gather everything"):
                results[way, layers] = measure(Path(name), options.ranks, way)

    limit = 2 * layer + FIXED_BUFFER
    print(f"Extra MiB on each rank, in bf16. A layer is {layer / MIB:.0f} MiB, and the limit {limit / MIB:.0f}.\n")
    columns = sorted(results)
    print("| |", " | ".join(f"{way}, {layers} layers" for way, layers in columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    for operation in OPERATIONS:
        cells = (" / ".join(f"{extra / MIB:.0f}" for extra in results[column][operation]) for column in columns)
        print(f"| {operation} |", " | ".join(cells), "|")
    small, large = (
        {operation: max(results["dpojob", layers][operation]) for operation in OPERATIONS} for layers in depths
    )
    if missed := [
        operation
        for operation in OPERATIONS
        if max(small[operation], large[operation]) > limit or large[operation] > small[operation] + layer
    ]:
        sys.exit(f"Over the limit, or more than a layer higher for the deeper model: {', '.join(missed)}")


if __name__ == "__main__":
    main()
