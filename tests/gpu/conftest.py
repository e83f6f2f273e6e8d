"""One suite for a real GPU and for the simulated one. With neither, it is skipped."""

import os
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import ON_GPUS
from tests.support import ranks, simulated_gpu

if torch.cuda.is_available():
    os.environ |= ON_GPUS
    # DeepSpeed's CPU Adam takes a minute to compile, so it is kept between runs.
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(simulated_gpu.build.ROOT / ".tools" / "torch-extensions"))
    ranks.PATIENCE_SECONDS = 600
    # It takes the ninja that pip installed. The supervisor does this for ranks that are not forked.
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)


@pytest.fixture(scope="session", autouse=True)
def _needs_a_device():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or the simulated one: make test-simulated-gpu")
