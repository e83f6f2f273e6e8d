"""Each warning names a remedy, and goes when the remedy is followed."""

import re
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from benchmarks.shapes import SHAPES
from dpojob_api.spec.manifest import load
from dpojob_api.spec.quantities import bytes_of
from dpojob_cli.plan_text import describe
from dpojob_trainer.data.example import Example
from dpojob_trainer.distributed.device import Device
from dpojob_trainer.model.source import Sources
from dpojob_trainer.plan import budget
from dpojob_trainer.plan.advice import Advisor
from dpojob_trainer.plan.estimate import Estimator
from dpojob_trainer.plan.skeleton import Configs
from dpojob_trainer.plan.waste import warnings
from dpojob_trainer.runtime.ranks import Alone
from tests.support.manifests import overlay
from tests.support.ranks import job_config
from tests.support.templates import each_template

# 1.1 billion weights, in few layers so that the model is quick to build.
WIDE = {"hidden_size": 8192, "intermediate_size": 8192, "num_hidden_layers": 3, "head_dim": 2048}
SHORT = {"data": {"maxLength": 16}, "training": {"globalBatchSize": 2}}
GIB = 2**30


def followed(spec, warning):
    """The spec, with each setting that the warning gives."""
    for path, value in re.findall(r"(?:Set|Lower|and) (\w+(?:\.\w+)+) to (\w+)", warning):
        change = int(value) if value.isdigit() else {"true": True, "false": False}.get(value, value)
        for name in reversed(path.split(".")):
            change = {name: change}
        spec = overlay(spec, change)
    return spec


def limited(memory, **workers):
    return {"workers": {"resources": {"limits": {"memory": memory}}, **workers}}


def test_plan_warns_of_each_waste_until_its_remedy_is_followed(plan, configure):
    configure(**WIDE)
    spec = SHORT | limited("6Gi", replicas=2, gpusPerReplica=4) | {"timeouts": {"shutdownSeconds": 30}}
    code, report = plan("--json", **spec)
    checkpoint, batch, memory = report["warnings"]
    # Three fp32 numbers for each weight, from two pods.
    assert f"takes {-(-12 * report['model']['weights'] // (2 * 200 * 10**6))} s" in checkpoint
    assert "leaves 6 of the 8 ranks" in batch and "limit of 6.0 GiB" in memory
    assert code == 0 and all(f"Warning: {warning}" in describe(report) for warning in report["warnings"])

    spec = followed(spec, " ".join(report["warnings"]))
    assert plan("--json", **spec)[1]["warnings"] == []


@pytest.mark.parametrize(
    "spec",
    [limited("8Gi", gpusPerReplica=2) | {"zero": {"offloadOptimizer": True}}, limited("8Gi", processesPerReplica=2)],
    ids=["offloaded", "on-cpus"],
)
@pytest.mark.heavy
def test_memory_limit_that_the_plan_advises_makes_the_job_fit(plan, configure, spec):
    configure(**WIDE)
    code, report = plan("--json", **SHORT | spec)
    (warning,) = report["warnings"]
    assert code == 3
    code, report = plan("--json", **followed(SHORT | spec, warning))
    assert (code, report["warnings"]) == (0, [])


def estimated(folder, spec, memory, pair):
    job = job_config(folder, folder / "out", **spec)
    device = Device(torch.device("cuda"), "bf16") if job.on_gpus else Device(torch.device("cpu"), "fp32")
    estimator = Estimator(job, Configs(Sources(job, Alone(), {})), device, [pair] * job.spec.training.global_batch_size)
    ranks = job.spec.workers.replicas * job.resolved.processes_per_replica
    return job, estimator, budget.first_parallel_config(job, estimator, ranks, memory)


def trainers_warnings(folder, spec, memory):
    job, estimator, parallel = estimated(folder, spec, memory, Example(range(8), (range(2040), range(2040))))
    found = []
    budget._choose(job, estimator, parallel, estimator.device, SimpleNamespace(say=print, warn=found.append))
    return found


ONE_GPU = {"workers": {"gpusPerReplica": 1}, "training": {"globalBatchSize": 16}}
ADAPTER = overlay(ONE_GPU, {"lora": {}})


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("spec", "gibibytes", "words"),
    [
        (overlay(ADAPTER, {"training": {"microBatchTokens": 65536}}), 10, "Lower training.microBatchTokens to"),
        (overlay(ADAPTER, {"training": {"gradientCheckpointing": False}}), 7, "gradientCheckpointing to true"),
        (ONE_GPU | {"zero": {"stage": 1}}, 16, "Set zero.stage to 2 and zero.offloadOptimizer to true."),
        (overlay(ONE_GPU, limited("4Gi")) | {"zero": {"offloadOptimizer": True}}, 80, "limits.memory to"),
    ],
)
def test_trainers_warning_goes_with_the_settings_that_it_gives(configure, tmp_path, spec, gibibytes, words):
    configure(**WIDE)
    (warning,) = trainers_warnings(tmp_path, spec, gibibytes * GIB)
    assert "unlikely to fit" in warning and words in warning
    assert trainers_warnings(tmp_path, followed(spec, warning), gibibytes * GIB) == []


@pytest.mark.matrix
def test_trainers_warning_goes_on_the_hardware_that_it_names(configure, tmp_path):
    configure(**WIDE)
    # The limit rules out offloading.
    spec = overlay(ONE_GPU, limited("1Gi"))
    (warning,) = trainers_warnings(tmp_path, spec, 16 * GIB)
    count, size = re.search(r"Use (\d+) of these GPUs, or GPUs of (\w+)", warning).groups()
    assert trainers_warnings(tmp_path, overlay(spec, {"workers": {"replicas": int(count)}}), 16 * GIB) == []
    assert trainers_warnings(tmp_path, spec, bytes_of(size)) == []

    spec = {"workers": {"processesPerReplica": 2}, "lora": {}}
    (warning,) = trainers_warnings(tmp_path, spec, GIB)
    assert trainers_warnings(tmp_path, spec, bytes_of(re.search(r"Give each pod (\w+)", warning)[1]) // 2) == []


def _sizes(layers, width, intermediate, heads, key_value_heads, vocabulary):
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip(names, (layers, width, intermediate, heads, key_value_heads), strict=True))
    return sizes | {"model_type": "llama", "vocab_size": vocabulary, "tie_word_embeddings": True}


MODELS = SHAPES | {"135m": _sizes(30, 576, 1536, 9, 3, 49_152), "1.5b": _sizes(28, 1536, 8960, 12, 2, 151_936)}
# Qwen3-30B-A3B
MODELS["30b"] = _sizes(48, 2048, 6144, 32, 4, 151_936) | {"model_type": "qwen3_moe", "head_dim": 128}
MODELS["30b"] |= {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "tie_word_embeddings": False,
}


@pytest.mark.matrix
@each_template
def test_template_gets_no_warning(path, tmp_path):
    spec = load(path).spec.model_dump(mode="json", by_alias=True, exclude_unset=True)
    (size,) = (name for name in MODELS if name in spec["model"]["source"].lower().split("-"))
    AutoConfig.for_model(**MODELS[size]).save_pretrained(tmp_path / "model")
    spec["model"] = {"source": "pvc://work/model", "quantization": spec["model"].get("quantization")}
    spec["data"].setdefault("train", None)
    if requested := spec["workers"].get("resources", {}).get("requests", {}).get("memory"):
        # Some clusters make the request the limit.
        spec = overlay(spec, limited(requested))
    job, estimator, parallel = estimated(tmp_path, spec, None, Example([0], ([0], [0])))
    assert warnings(job, estimator, Advisor(job, estimator), estimator.bound(parallel)) == []
