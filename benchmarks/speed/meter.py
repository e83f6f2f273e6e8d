"""What both trainers' ranks measure, in the same way."""

import json
import os
import re
import time
from pathlib import Path

import torch
import torch.distributed as dist

from dpojob_trainer.kernels.onednn import linear


class Meter:
    """The clock and the count run between `start` and `stop`. Each step takes what has gathered since the last."""

    def __init__(self, folder, gpus):
        self._folder, self._gpus, self._since, self._seconds, self._tokens = Path(folder), gpus, None, 0.0, 0
        self.result = {"steps": []}

    def _now(self):
        if self._gpus:
            torch.cuda.synchronize()
        dist.barrier()
        return time.monotonic()

    def watch(self, model):
        def count(_module, inputs):
            self._tokens += inputs[0].numel() * (self._since is not None)

        model.get_input_embeddings().register_forward_pre_hook(count)

    def start(self):
        self._since = self._now()

    def stop(self):
        self._seconds, self._since = self._seconds + self._now() - self._since, None

    def stepped(self, loss, norm):
        self.stop()
        self.result["steps"].append({"seconds": self._seconds, "tokens": self._tokens, "loss": loss, "norm": norm})
        self._seconds, self._tokens = 0.0, 0
        self.start()

    def finish(self):
        """Ends the process: neither trainer's save is measured."""
        resident = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        self.result["peak"] = torch.cuda.max_memory_allocated() if self._gpus else resident
        (self._folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(self.result))
        dist.barrier()
        os._exit(0)


def results(folder, ranks):
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]


def multiply_rate(device, dtype, width):
    """The best of forty matmuls of large matrices, in operations a second, while the other ranks do the same."""
    size = min(4 * width, 8192 if device.type == "cuda" else 1536)
    matrix, times = torch.randn(size, size, device=device, dtype=dtype), []
    dist.barrier()
    for matmul in (torch.nn.functional.linear, linear) * 20:
        start = time.monotonic()
        float(matmul(matrix, matrix)[0, 0])
        times.append(time.monotonic() - start)
    return 2 * size**3 / min(times)
