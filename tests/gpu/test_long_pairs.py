"""One long pair through an 8B model with LoRA, on a real GPU of 80 GB. The times go to the results file."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from benchmarks.plan import write_pairs
from benchmarks.speed import ours
from tests.support import simulated_gpu
from tests.support.manifests import PLAIN_TEXT

pytestmark = pytest.mark.skipif(simulated_gpu.is_active(), reason="test_plan.py counts these on the simulated GPU")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    subprocess.run([sys.executable, "-m", "benchmarks.speed.synthetic", folder, "--shape", "8b"], check=True)
    yield folder / "model"
    shutil.rmtree(folder)


# With two steps, the second is without the reference's pass.
@pytest.mark.parametrize(
    ("tokens", "steps", "training"),
    [(128_000, 1, {}), (32_000, 2, {"gradientCheckpointing": True}), (32_000, 2, {"offloadActivations": True})],
    ids=["128k", "32k-recomputed", "32k-offloaded"],
)
def test_long_pair_trains_in_the_memory_that_was_planned(model, tmp_path, record_property, tokens, steps, training):
    write_pairs(tmp_path / "pair.jsonl", 1, tokens // 2, tokens // 4, tokens // 4)
    spec = {
        "model": {"source": str(model)},
        "data": PLAIN_TEXT | {"train": {"source": str(tmp_path / "pair.jsonl")}, "maxLength": tokens},
        "lora": {},
        "training": {"globalBatchSize": 1, "maxSteps": steps} | training,
        "evaluation": {"prompts": 0},
        "workers": {"gpusPerReplica": 1},
    }
    (result,) = ours.run(tmp_path / "run", 1, spec)
    log = next(tmp_path.glob("run/attempt-0/0/log")).read_text()
    planned = float(re.search(r"The job needs about ([\d.]+) GiB", log)[1])
    figures = {"steps": result["steps"], "peakGiB": result["peak"] / 2**30, "plannedGiB": planned}
    record_property("figures", json.dumps(figures))
    print(log, figures)
    assert result["steps"][0]["norm"] > 0 and "their MLPs in tiles" in log
    assert figures["peakGiB"] == pytest.approx(planned, rel=0.1)
