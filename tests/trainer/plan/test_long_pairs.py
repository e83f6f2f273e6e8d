"""What `dpojob plan` says of long pairs. Each piece of advice is followed, to see that it works."""

import functools
from types import SimpleNamespace

import pytest

from dpojob_api.spec.zero import Zero
from dpojob_cli.plan_text import describe
from dpojob_trainer.plan.estimate import ParallelConfig
from dpojob_trainer.plan.long_pairs import longest_pair
from tests.support.manifests import overlay

# A layer's input takes 2 KiB for each token, so all of them take 1 GiB for 21,845 tokens.
DEEP = {
    **{"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 24, "max_position_embeddings": 2**17},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128},
}
JOB = {"lora": {}, "workers": {"gpusPerReplica": 1}, "training": {"globalBatchSize": 1}}


@pytest.fixture
def planned(plan, configure, monkeypatch):
    from dpojob_trainer.plan.advice import Advisor

    def planned(tokens, spec, **options):
        return plan("--json", "--gpu-memory=4Gi", f"--pair-tokens={tokens}", **options, **spec)[1]

    # The other ZeRO settings are not under test, and take time.
    monkeypatch.setattr(Advisor, "choices", lambda *_: [])
    configure(**DEEP)
    return planned


def with_settings(spec, other):
    for field, value in other["settings"].items():
        spec = overlay(spec, functools.reduce(lambda inner, name: {name: inner}, reversed(field.split(".")), value))
    return overlay(spec, {"workers": {"gpusPerReplica": other["ranks"]}})


@pytest.mark.matrix
def test_longest_pair_fits_and_a_longer_one_does_with_the_settings_that_are_named(planned):
    short = planned(2500, JOB, finds_the_longest_pair=True)
    longest = short["longestFitting"]
    assert 0 < short["job"]["keptLayers"] < 24 and f"Only {24 - short['job']['keptLayers']} of 24" in describe(short)
    assert 10_000 < longest["tokens"] == 2 * longest["maxLength"] < 21_845 and not longest["isContext"]
    assert planned(longest["tokens"], JOB)["job"]["fits"]

    tokens, job = longest["tokens"] * 11 // 10, overlay(JOB, {"workers": {"resources": {"limits": {"memory": "1Gi"}}}})
    longer = planned(tokens, job)
    assert not longer["job"]["fits"] and "It would fit with training.offloadActivations true" in describe(longer)
    offloaded = planned(tokens, with_settings(job, longer["forLongPairs"]))
    assert offloaded["job"]["fits"] and offloaded["warnings"] == []
    assert offloaded["job"]["host"] == pytest.approx(tokens * 24 * 2048, rel=0.001)


@pytest.mark.parametrize("floor", [-1e9, -2_000, -1])
@pytest.mark.parametrize(
    ("limit", "most", "found"),
    [
        (123_456, 262_143, 120_000),
        (990, 4095, 990),
        (99, 4095, 0),
        (5000, 4095, 4095),
        (4050, 4095, 4000),
        (70, 63, 63),
    ],
)
def test_search_finds_the_limit_even_if_other_memory_hides_the_slope(limit, most, found, floor):
    tries = []

    def for_one_pair(tokens):
        tries.append(tokens)
        return SimpleNamespace(surely_fits=lambda _: False, least=id, shortfall=lambda _: max(floor, tokens - limit))

    parallel = ParallelConfig(Zero(), 1, 1, None)
    assert longest_pair(SimpleNamespace(for_one_pair=for_one_pair), parallel, most) == found
    assert len(tries) <= (6 if floor == -1e9 else 20)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("tokens", "ranks", "needed"), [(25_000, 4, 4), (100_000, 1, 4)], ids=["its own ranks", "more ranks"]
)
def test_pair_that_needs_several_gpus_fits_on_those_that_are_named(planned, tokens, ranks, needed):
    spec = overlay(JOB, {"workers": {"gpusPerReplica": ranks}})
    other = planned(tokens, spec)["forLongPairs"]
    assert other["ranks"] == needed and other["settings"]["training.sequenceParallel"] > 1
    assert planned(tokens, with_settings(spec, other))["job"]["fits"]


def test_heads_that_cannot_be_shared_make_no_plan(plan, configure):
    configure()
    code, text = plan(training={"sequenceParallel": 3}, workers={"replicas": 6})
    assert code == 2 and "set training.sequenceParallel to 1 or 2" in text
