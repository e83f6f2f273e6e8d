"""Online runs on real ranks give the answers, metrics and weights of a plain loop in one process."""

import copy
import itertools
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from dpojob_trainer.distributed.device import Device
from dpojob_trainer.generation import sampling
from tests.support import tiny
from tests.support.compare import LISA, SYNC, assert_weights
from tests.support.online_jobs import LORA, by_ids, completions, online, save_policy
from tests.support.online_oracle import assert_matches, plain_online_run
from tests.support.ranks import attempt, job_config, train
from tests.support.rope_models import MODELS as SCALED

SHARDED = {"online": {"gatherWeights": False}}
RECOMPUTED = {"training": {"gradientCheckpointing": True}}
SMALL_BATCHES = {"training": {"microBatchTokens": 6}}


def check(work, tmp_path, spec, ranks=2, tamper=None, score=by_ids):
    run = train(work, tmp_path, ranks, tamper=tamper, **spec)
    assert_matches(run, plain_online_run(job_config(work, tmp_path, **spec), score))
    assert "with no cache" not in run.log() and "in padded batches, because the model's result" not in run.log()
    return run


def log_the_lengths(_rank):
    sample = sampling.Sampler.sample

    def logged(sampler, *arguments):
        draws = sample(sampler, *arguments)
        print("Longest:", max((len(draw.ids) for draw in draws), default=0), flush=True)
        return draws

    sampling.Sampler.sample = logged


def with_no_memory_to_spare(rank):
    log_the_lengths(rank)
    if rank == 1:
        Device.free_bytes = lambda *_: 1000


@pytest.mark.parametrize(
    ("tamper", "how"), [(log_the_lengths, "gathered weights"), (with_no_memory_to_spare, "sharded weights, because")]
)
def test_ranks_that_end_unevenly_under_zero3_give_zero0s_answers_and_losses(work, tmp_path, tamper, how):
    assert "attention_mask" not in AutoTokenizer.from_pretrained(work / "model")("the cat")
    run = check(work, tmp_path, online(RECOMPUTED), tamper=tamper)
    assert f"Generating with {how}" in run.log() and "; in a continuous batch" in run.log()
    assert ("with fused layers" in run.log()) == (how == "gathered weights")
    lengths = [re.findall(r"Longest: (\d+)", run.log(rank)) for rank in (0, 1)]
    assert sum(ours != theirs for ours, theirs in zip(*lengths, strict=False)) >= 3

    plain = train(work, tmp_path / "plain", 1, **online({"zero": {"stage": 0}}))
    assert completions(run) == completions(plain)
    assert [line["loss"] for line in run.metrics("train")] == pytest.approx(
        [line["loss"] for line in plain.metrics("train")], abs=1e-5
    )
    assert_weights(run.weights(), plain.weights())
    counts = run.progress().judgements
    assert (
        counts.decided > 5 and counts.tied > 0 and counts.decided + counts.tied == 17 and run.progress().data.truncated
    )


CASES = {
    "lora-persistent": (2, LORA, RECOMPUTED, {"zero": {"overrides": None}}),
    "sharded-3-ranks": (3, SHARDED, SMALL_BATCHES, {"training": {"maxSteps": 1}, "online": {"maxNewTokens": 5}}),
    "lora-stage-1-plain-rows": (2, LORA, {"zero": {"stage": 1}, "training": {"packing": False}}),
    "tr-dpo-stage-2": (2, SYNC, SMALL_BATCHES, {"zero": {"stage": 2}}),
    "tr-dpo-lora-offloaded": (2, LORA, SYNC, {"zero": {"offloadOptimizer": True, "offloadParameters": True}}),
    "tr-dpo-from-another-model": (2, SYNC, {"reference": {"source": "pvc://work/other"}}),
    "lisa": (2, LISA),
    "separate-reference": (2, LORA, {"reference": {"source": "pvc://work/deep"}}),
    "aot-with-sft": (2, {"loss": {"type": "aot", "sftWeight": 0.5}}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.matrix
def test_each_way_to_train_matches_the_plain_loop(work, tmp_path, case):
    ranks, *changes = CASES[case]
    check(work, tmp_path, online(*changes), ranks)


@pytest.mark.parametrize(
    ("architecture", "gather"), [("gemma2", True), ("mixtral", False), ("gpt2", True), ("bloom", False), ("lfm2", True)]
)
@pytest.mark.matrix
def test_padded_rows_and_the_cache_are_right_for_other_architectures(work, tmp_path, architecture, gather):
    flags = {"output_router_logits": True} if architecture == "mixtral" else {}
    model = {"source": str(save_policy(tmp_path / "start", architecture, **flags))}
    short = {"online": {"gatherWeights": gather, "maxNewTokens": 7}, "training": {"maxSteps": 1, "learningRate": 5e-4}}
    check(work, tmp_path, online(LORA, {"model": model}, short))


@pytest.mark.slow
def test_answers_that_pass_longropes_limit_on_different_ranks_match_the_plain_loop(work, tmp_path):
    architecture, settings = SCALED["longrope"]
    model = {"source": str(save_policy(tmp_path / "start", architecture, **copy.deepcopy(settings)))}
    short = {"online": {"maxNewTokens": 7}, "training": {"maxSteps": 1, "learningRate": 5e-4}}
    check(work, tmp_path, online(LORA, SHARDED, {"model": model}, short))


def test_reference_includes_the_adapter_that_the_run_starts_from(work, tmp_path):
    model = {"adapter": str(tiny.save_adapter(tmp_path / "sft", work / "model"))}
    check(work, tmp_path, online({"model": model, "lora": {}, "training": {"maxSteps": 2}}))


@pytest.mark.matrix
def test_bf16_gives_the_same_answers_gathered_and_sharded(work, tmp_path):
    model = {"source": str(save_policy(tmp_path / "start", "glm4_moe"))}
    spec = {"model": model, "training": {"precision": "bf16", "maxSteps": 2}, "online": {"maxNewTokens": 4}}
    spec["data"] = {"eval": None}
    gathered, sharded = (
        train(work, tmp_path / str(n), **online(LORA, spec, changes)) for n, changes in enumerate(({}, SHARDED))
    )
    assert completions(gathered) == completions(sharded)
    assert gathered.metrics("train")[0]["rewardMargin"] == 0


def test_judge_that_always_ties_changes_no_weight_and_nothing_is_exported(work, tmp_path):
    training = {"learningRate": 0.1, "maxSteps": 3, "evalEverySteps": 2}
    spec = online({"training": training, "checkpoint": {"everySteps": 2}}, judge="always_ties")
    run = attempt(work, tmp_path, 1, **spec)
    assert run.failures[0].reason == "NothingLearned" and not {"model", "adapter"} & set(run.contents())
    assert [(line["loss"], line["tieRate"]) for line in run.metrics("train")] == [(None, 1)] * 2
    assert run.metrics("eval")[-1]["winRate"] == 0.5

    files = (run.out / "checkpoints" / "step-00000002").glob("*.safetensors")
    saved = {name: tensor for file in files for name, tensor in load_file(file).items()}
    for name, start in load_file(work / "model" / "model.safetensors").items():
        assert torch.equal(saved[f"weight/{name}"], start.flatten())


def test_failed_judgements_carry_no_weight_and_are_counted(work, tmp_path):
    def score(row, ids, text):
        return None if row["salt"] in (3, 5) else by_ids(row, ids, text)

    run = check(work, tmp_path, online(judge="picky"), score=score)
    assert run.progress().judgements.failed >= 2
    assert re.search(r"picky raised KeyError: 'no marks for 3' \(judges.py, line \d+\)", *run.progress().warnings)


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for one in first:
        steps = zip(row, row[1:], second, strict=False)
        options = (min(above + 1, corner + (one != other)) for corner, above, other in steps)
        row = list(itertools.accumulate(options, lambda left, best: min(left + 1, best), initial=row[0] + 1))
    return row[-1]


def test_similarity_judge_scores_by_edit_distance_to_its_column(work, tmp_path):
    def score(row, _ids, text):
        texts = text.strip(), row["groundtruth"].strip()
        return 1 - edit_distance(*texts) / max(map(len, texts))

    run = check(work, tmp_path, online(judge={"similarity": {"column": "groundtruth"}}), score=score)
    assert "Held-out judge score" in run.log()
