"""What one step of a model of real size takes, as counted on the simulated GPU. `make bench-simulated-gpu` adds 70B."""

import pytest

from benchmarks.simulated_gpu.launch import count, missed_targets
from tests.support import simulated_gpu

pytestmark = pytest.mark.skipif(not simulated_gpu.is_active(), reason="only the simulated GPU counts work")


def test_real_sizes_take_nearly_the_least_work_and_the_memory_that_was_planned():
    counted = dict(count(["7b-lora-8", "7b-lora-22gib", "14b-all"]))
    roomy, tight, sharded = counted.values()
    assert {name: missed_targets(name, counts) for name, counts in counted.items()} == {name: [] for name in counted}

    assert not roomy["recomputes"] and "Chose gradientCheckpointing false" in roomy["log"]
    assert tight["recomputes"] and "Chose gradientCheckpointing true, because there is too little" in tight["log"]
    assert roomy["staysGathered"] and roomy["waitsBetweenLayers"] == 0 and roomy["overLeast"] <= 1.05

    # The counts can see what they are to rule out: a second forward pass, and DeepSpeed's waits for its gathers.
    assert 1.4 < tight["overLeast"] < 1.45 and f"Recomputing {28 - tight['keptLayers']} of 28 layers" in tight["log"]
    assert not sharded["staysGathered"] and sharded["waitsBetweenLayers"] > 0


@pytest.mark.parametrize(
    ("name", "gibibytes"),
    [
        ("8b-lora-128k-offloaded", 35),
        pytest.param("8b-lora-128k", 65, marks=pytest.mark.matrix),
        pytest.param("8b-all-256k", 70, marks=pytest.mark.matrix),
    ],
)
def test_very_long_pair_trains_in_the_memory_that_was_planned(name, gibibytes):
    ((_, counts),) = count([name])
    assert missed_targets(name, counts) == [] and "unlikely to fit" not in counts["log"]
    # Tiles cost no more than the one further forward pass of recomputation.
    assert counts["peak"] < gibibytes * 2**30 and counts["overLeast"] < 1.5
