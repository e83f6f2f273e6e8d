"""Ranks that share each row get the result of one process, and a model that cannot be shared is refused in time."""

import functools

import pytest
import torch
from transformers import AutoConfig

from dpojob_api.status.failures import JobError
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.logprobs.obstacles import check_rows_can_be_shared
from dpojob_trainer.model.loader import ModelLoader
from dpojob_trainer.model.source import Sources
from dpojob_trainer.runtime.ranks import Alone
from tests.support import tiny
from tests.support.compare import METHODS, OBJECTIVES, assert_same, check, oracle
from tests.support.long_pairs import in_small_tiles
from tests.support.manifests import overlay
from tests.support.ranks import attempt, job_config, the_failure, train
from tests.support.sweeps import exhaustive
from tests.support.tampers import stop_at
from tests.support.tree_jobs import batches_of, conversation, tree_job
from tests.support.trl_oracle import trl_run


def shared_by(size, ranks):
    return {"training": {"sequenceParallel": size}, "workers": {"processesPerReplica": ranks}}


def model_of(architecture, folder):
    return {"model": {"source": str(tiny.save_model(folder / "start", architecture))}}


# Their pairs have 6 to 35 tokens, so most rows do not divide evenly. Mistral and Gemma have a window of 5 tokens.
@pytest.mark.parametrize(
    ("method", "architecture", "size", "ranks", "stage"),
    [
        ("lora", "mistral", 2, 2, 3),
        pytest.param("all-weights", "gemma2", 2, 4, 3, marks=pytest.mark.matrix),
        exhaustive("all-weights", "mistral", 2, 2, 3),
        exhaustive("lora", "mistral", 2, 4, 3),
        exhaustive("all-weights", "llama", 2, 4, 2),
        exhaustive("lora", "qwen3", 2, 2, 1),
        exhaustive("all-weights", "mixtral", 2, 2, 0),
        # Two ranks need each of its two heads of keys.
        exhaustive("tr-dpo", "llama", 4, 4, 3),
    ],
)
def test_shared_rows_match_trl_in_one_process(work, tmp_path, method, architecture, size, ranks, stage):
    spec = overlay(overlay(METHODS[method], shared_by(size, ranks)), model_of(architecture, tmp_path))
    run = check(work, tmp_path, overlay(spec, {"zero": {"stage": stage}}), ranks)
    assert f"each row shared by {size} ranks" in run.log()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["sft", "kto", "ld-dpo"])
def test_other_objectives_match_on_shared_rows(work, tmp_path, name):
    check(work, tmp_path, overlay(overlay(METHODS["lora"], OBJECTIVES[name]), shared_by(2, 2)))


@pytest.mark.exhaustive
def test_trees_match_their_pairs_on_shared_rows(work, tmp_path):
    changes = overlay(shared_by(2, 2), {"training": {"maxSteps": 2}})
    spec, pairs, held_out = tree_job(tmp_path, conversation, changes)
    job = job_config(work, tmp_path, **spec)
    expected = trl_run(job, tmp_path / "trl", pairs, batches_of(job), held_out)
    assert_same(train(work, tmp_path, **spec), expected, job.path(job.spec.model.source))


def stop_after_tiled_steps(rank):
    in_small_tiles(rank)
    stop_at(Engine, "step", 3, rank)


@pytest.mark.matrix
def test_run_with_shared_rows_and_tiles_goes_on_without_them_on_other_ranks(work, tmp_path):
    spec, lean = METHODS["all-weights"], overlay(shared_by(2, 2), {"training": {"offloadActivations": True}})
    first = attempt(work, tmp_path, 2, stop_after_tiled_steps, **overlay(spec, lean))
    assert the_failure(first).reason == "Preempted" and "their MLPs in tiles" in first.log()
    second, job = train(work, tmp_path, 1, **spec), job_config(work, tmp_path, **spec)
    assert "Resuming" in second.log()
    assert_same(second, oracle(job, tmp_path / "trl"), work / "model")


def mix_neighbouring_tokens(_rank):
    """Each token takes something from the one before it, as a convolution would."""
    from transformers.models.llama.modeling_llama import LlamaMLP

    from dpojob_trainer.logprobs.probe import Probe

    def mix(module, _inputs, output):
        return output + torch.nn.functional.pad(output, (0, 0, 1, -1)) if isinstance(module, LlamaMLP) else None

    torch.nn.modules.module.register_module_forward_hook(mix)
    # Such a model could not be packed either. That check is taken away, to reach the one that is under test.
    Probe.problem = Probe.head_problem = lambda *_, **__: None


@pytest.mark.exhaustive
def test_model_that_mixes_tokens_outside_attention_is_refused_before_step_1(work, tmp_path):
    run = attempt(work, tmp_path, 2, mix_neighbouring_tokens, **overlay(METHODS["lora"], shared_by(2, 2)))
    assert "cannot share a row between ranks, because its result would change" in the_failure(run).message


def refusal(folder, architecture, size, ranks, **changes):
    """The folder has a config and no weights."""
    settings = tiny.ARCHITECTURES.get(architecture, tiny.ARCHITECTURES["llama"]) | {"vocab_size": 300} | changes
    AutoConfig.for_model(architecture, **settings).save_pretrained(folder / "model")
    job = job_config(folder, folder / "out", **shared_by(size, ranks))
    try:
        check_rows_can_be_shared(ModelLoader(job, Sources(job, Alone(), {}), lazy=True))
    except JobError as error:
        assert error.failure.reason == "BadSpec"
        return error.failure.message
    return None


def test_heads_that_do_not_divide_are_refused_with_the_sizes_that_work(tmp_path):
    nine = functools.partial(refusal, tmp_path, "llama", hidden_size=36, num_attention_heads=9, num_key_value_heads=3)
    assert nine(2, 6).endswith(
        "has 9 attention heads, which 2 ranks cannot share evenly. On 6 ranks, set training.sequenceParallel to 1 or "
        "3. On a multiple of that many ranks, 9 would work too."
    )
    assert [nine(1, 6), nine(3, 6), nine(9, 9)] == [None] * 3


@pytest.mark.parametrize(
    ("architecture", "why"),
    [("bloom", "attention cannot be replaced"), ("lfm2", "layers of type conv"), ("gpt_oss", "takes s_aux")],
)
def test_model_that_cannot_be_packed_is_refused_from_its_config(tmp_path, architecture, why):
    message = refusal(tmp_path, architecture, 2, 2)
    assert why in message and "Remove training.sequenceParallel" in message
    assert refusal(tmp_path, architecture, 1, 2) is None
