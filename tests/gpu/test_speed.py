"""A 7B model with LoRA, beside TRL at its best. The figures go to the results file, and none of them fails the test."""

import json
import shutil
import subprocess
import sys

import pytest

from dpojob_trainer.kernels import Kernel
from tests.support import simulated_gpu

SIMULATED = simulated_gpu.is_active()


@pytest.fixture
def inputs(tmp_path):
    shape = "tiny" if SIMULATED else "7b"
    subprocess.run([sys.executable, "-m", "benchmarks.speed.synthetic", tmp_path, "--shape", shape], check=True)
    yield tmp_path
    shutil.rmtree(tmp_path / "model")


@pytest.mark.parametrize(
    ("lengths", "steps"), [("orca", 2), pytest.param("hh", 4, marks=[pytest.mark.matrix] * SIMULATED)]
)
def test_default_job_uses_every_fast_kernel_and_learns_what_trl_learns(inputs, record_property, lengths, steps):
    batch, steps = (2, 1) if SIMULATED else (32, steps)
    options = ["--model", inputs / "model", "--json", inputs / "figures.json", "--gpus"]
    options += f"--layouts 1:3 --batch {batch} --steps {steps}".split()

    # It also exits with 1 where it misses a target for speed.
    subprocess.run([sys.executable, "-m", "benchmarks.speed", inputs / f"{lengths}.jsonl", *options], check=False)

    (report,) = json.loads((inputs / "figures.json").read_text())
    record_property("figures", json.dumps(report))
    assert (report["choices"]["computer"], report["choices"]["kernels"]) == ("PackedPairs", sorted(Kernel))
    assert report["disagreements"] == []
