"""`make bench-plan` compares the peaks with real ranks. Here are the parts that can be counted by hand."""

import math

import pytest
import torch

from dpojob_trainer.data.example import Example
from dpojob_trainer.distributed.device import Device
from dpojob_trainer.model.source import Sources
from dpojob_trainer.plan.activations import Activations
from dpojob_trainer.plan.estimate import Estimator, ParallelConfig
from dpojob_trainer.plan.memory import PassSettings
from dpojob_trainer.plan.skeleton import Configs
from dpojob_trainer.plan.tracing import Tracer
from dpojob_trainer.runtime.ranks import Alone
from tests.support.ranks import job_config

PAIR = Example(range(10), (range(6), range(6)))
# Of the tiny Llama, whose head is tied.
LAYER = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32
EMBEDDING = 300 * 32
WHOLE = 2 * LAYER + EMBEDDING + 32


@pytest.fixture
def estimator(configure, tmp_path):
    def estimator(**spec):
        job = job_config(tmp_path, tmp_path / "out", workers={"gpusPerReplica": 2}, **spec)
        made = Estimator(job, Configs(Sources(job, Alone(), {})), Device(torch.device("cuda"), "bf16"), [PAIR] * 2)
        return made, ParallelConfig(job.spec.zero, 2, 21, None)

    return estimator


NARROW_SUMS = {"data_types": {"grad_accum_dtype": "bf16"}}
WIDE_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}


@pytest.mark.parametrize(
    ("zero", "device", "host"),
    [
        ({"stage": 0, "overrides": NARROW_SUMS}, (2, 2, 12), 0),
        ({"stage": 1, "overrides": NARROW_SUMS}, (2, 2, 6), 0),
        ({"stage": 2, "overrides": NARROW_SUMS}, (2, 1, 6), 0),
        ({"stage": 0}, (2, 4, 12), 0),
        ({"stage": 1}, (2, 4, 6), 0),
        ({"stage": 2}, (2, 2, 6), 0),
        ({"stage": 2, "offloadOptimizer": True}, (2, 0, 0), 3 + 6 + 1),
        ({"stage": 2, "offloadOptimizer": True, "overrides": WIDE_SUMS}, (2, 2, 0), 2 + 6 + 1),
        ({"stage": 3}, (1, 2, 6), 0),
        ({"stage": 3, "offloadOptimizer": True, "offloadParameters": True}, (0, 0, 0), 1 + 4 + 6),
    ],
)
def test_bytes_for_each_weight_on_two_ranks_are_zeros_own(estimator, zero, device, host):
    """As in the ZeRO paper: 2 for a weight, 2 for its gradient and 12 for Adam. By default gradients add up in 4."""
    made, parallel = estimator(zero=zero)
    estimate = made.bound(parallel)
    held = estimate.moments["pass"]
    assert (held.weights, held.gradients, held.optimizer) == tuple(size * WHOLE for size in device)
    assert estimate.host.total - estimate.host.buffers == host * WHOLE


def test_host_memory_counts_the_rounding_of_small_pinned_shards(estimator):
    made, parallel = estimator(zero={"offloadParameters": True}, lora={"rank": 2, "targetModules": ["k_proj"]})
    # Two ranks hold a byte for each weight. The adapter's first blocks stay in torch's cache.
    rounded = sum(2 ** math.ceil(math.log2(count)) for count in made.counts.sizes)
    assert made.bound(parallel).host.total == rounded + 2 * 2 * (32 + 16) > 1.1 * WHOLE


def test_what_trains_follows_from_lora_and_lisa(estimator):
    lora = {"rank": 2, "targetModules": ["k_proj"], "modulesToSave": ["lm_head"]}
    assert sum(estimator(lora=lora)[0].counts.trained) == 2 * 2 * (32 + 16) + EMBEDDING
    made, parallel = estimator(lisa={"activeLayers": 1}, reference={"sync": {}}, training={"optimizer": "rmsprop"})
    assert sum(made.counts.trained) == WHOLE - LAYER
    host = made.bound(parallel).host
    assert (host.optimizer, host.reference) == (4 * LAYER / 2, 4 * WHOLE / 2)
    assert made.checkpoint_bytes() == 4 * (2 * WHOLE + WHOLE - LAYER)


def test_bucket_size_counts_twice_where_reductions_overlap(estimator):
    made, parallel = estimator(zero={"stage": 2, "overrides": {"zero_optimization": {"reduce_bucket_size": 1000}}})
    assert made.bound(parallel).moments["pass"].buffers == 2 * 1000 * 2


def test_other_models_stay_in_memory_only_online(estimator, configure):
    configure(name="other", num_hidden_layers=1, num_labels=1)
    other, spec = {"source": "pvc://work/other"}, {"zero": {"stage": 2}}
    made, parallel = estimator(reference=other, **spec)
    moments = made.bound(parallel).moments
    assert (moments["pass"].reference, moments["scoring"].weights) == (0, 0)
    assert moments["scoring"].reference == 2 * (WHOLE - LAYER)
    # The reference is then a copy of what trains, and the reward model has a head of one row.
    made, parallel = estimator(online={"maxNewTokens": 6, "judge": {"rewardModel": other}}, **spec)
    moments = made.at(parallel).moments
    assert {moment.reference for moment in moments.values()} == {2 * WHOLE + 2 * (WHOLE - LAYER + 32)}
    # Keys and values of 2 layers for two answers of 16 tokens, and four fp32 copies of their logits.
    assert moments["generation"].activations >= 2 * 2 * 2 * 16 * 16 * 2 + 4 * 4 * 2 * 300 and not made.is_rough


def test_evaluations_reward_model_stays_in_memory_offline_too_and_beside_the_online_one(estimator, configure):
    configure(name="other", num_hidden_layers=1, num_labels=1)
    judge, size = {"judge": {"rewardModel": {"source": "pvc://work/other"}}}, 2 * (WHOLE - LAYER + 32)
    for spec, held in (({}, size), ({"online": judge | {"maxNewTokens": 6}}, 2 * WHOLE + 2 * size)):
        made, parallel = estimator(evaluation=judge, zero={"stage": 2}, **spec)
        moments = made.bound(parallel).moments
        assert {moment.reference for moment in moments.values()} == {held} and moments["scoring"].activations


@pytest.mark.parametrize(("architecture", "spec"), [("mixtral", {}), ("llama", {"lora": {}})])
def test_layers_that_are_not_traced_count_as_if_they_were(configure, tmp_path, architecture, spec):
    configure(architecture, num_hidden_layers=4)
    job = job_config(tmp_path, tmp_path / "out", **spec)
    configs = Configs(Sources(job, Alone(), {}))
    cpu = Device(torch.device("cpu"), "fp32")
    short, whole = (Activations(job, configs.policy(torch.float32).model, cpu) for _ in range(2))
    whole._left_out = []
    assert (
        short.of_examples([PAIR], PassSettings(), backward=True).peak
        == whole.of_examples([PAIR], PassSettings(), backward=True).peak
    )
    assert short._left_out and not short.is_rough and type(short.computer).__name__ == "PackedPairs"


@pytest.mark.parametrize(
    ("architecture", "spec", "precision"),
    [("qwen3", {"lora": {}}, "bf16"), ("llama", {}, "fp32"), ("mixtral", {}, "fp16"), ("gemma2", {"lora": {}}, "bf16")],
)
@pytest.mark.heavy
def test_gpu_branches_are_traced_without_a_gpu_and_recomputation_keeps_less(
    configure, tmp_path, architecture, spec, precision
):
    configure(architecture, num_hidden_layers=2)
    job = job_config(tmp_path, tmp_path / "out", workers={"gpusPerReplica": 1}, **spec)
    configs, gpu = Configs(Sources(job, Alone(), {})), Device(torch.device("cuda"), precision)
    traces = [
        Activations(job, configs.policy(gpu.dtype).model, gpu, recomputes=recomputes) for recomputes in (False, True)
    ]
    assert all(type(trace.computer).__name__ == "PackedPairs" for trace in traces)
    keeping, recomputing = (trace.of_examples([PAIR], PassSettings(), backward=True).kept for trace in traces)
    assert 0 < recomputing < keeping / 4 and not any(trace.is_rough for trace in traces)


def test_tally_counts_storage_once_and_until_it_is_freed():
    with torch.device("meta"):
        layer = torch.nn.Linear(1000, 10, bias=False)
    with Tracer(layer, torch.float32).counting() as tally:
        view = layer(torch.zeros(5, 1000)).T
        assert (tally.now, view.shape) == (4 * 5 * 1000 + 4 * 5 * 10, (10, 5))
        del view
        assert (tally.now, tally.peak) == (0, 20_200)
