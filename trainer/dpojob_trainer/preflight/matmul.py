"""Each rank's matmul rate, measured so that a busy machine does not make a healthy rank look slow.

All ranks run each round together, as they would in training, and a rank's best round counts. A rank that still looks
slow gets more rounds while the others rest.
"""

import time

import torch

from dpojob_trainer.preflight.peers import Peers, synchronize
from dpojob_trainer.preflight.report import Matmul, slow_below

_SMALLEST, _LARGEST = 256, 8192
_MATMUL_SECONDS = 0.002
# Several of the 100 ms periods in which the kernel enforces a CPU limit.
_ROUND_SECONDS = 0.3
_ROUNDS, _RETRIES = 5, 10


class _Workload:
    def __init__(self, size: int, device: torch.device, dtype: torch.dtype) -> None:
        # Zeros would draw less power, and so run at a higher clock, than real weights do.
        self._left, self._right, self._out = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(3))
        self._run()

    def _run(self) -> None:
        torch.mm(self._left, self._right, out=self._out)
        synchronize(self._out.device)

    def seconds(self, at_least: float = 0) -> float:
        """The mean time of one matmul."""
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() - start < at_least:
            self._run()
            count += 1
        return (time.perf_counter() - start) / count

    def tflops(self) -> float:
        return 2 * len(self._out) ** 3 / self.seconds(_ROUND_SECONDS) / 1e12


def _size_to_keep_busy(device: torch.device, dtype: torch.dtype) -> int:
    size = _SMALLEST
    while size < _LARGEST:
        workload = _Workload(size, device, dtype)
        if min(workload.seconds() for _ in range(3)) >= _MATMUL_SECONDS:
            break
        size *= 2
    return size


def time_matmul(peers: Peers, device: torch.device, dtype: torch.dtype) -> Matmul:
    size = int(max(peers.share(_size_to_keep_busy(device, dtype))))
    workload, best = _Workload(size, device, dtype), 0.0
    for _ in range(_ROUNDS):
        peers.share()
        best = max(best, workload.tflops())
    limit, retried = slow_below(max(peers.share(best)), on_gpus=device.type == "cuda"), 0.0
    for _ in range(_RETRIES):
        is_suspect = max(best, retried) < limit
        if not any(peers.share(is_suspect)):
            break
        if is_suspect:
            retried = max(retried, workload.tflops())
    return Matmul(size=size, tflops=best, tflops_on_retry=retried or None)
