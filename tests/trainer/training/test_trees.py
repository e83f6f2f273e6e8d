"""Trees, weights and mixes train as TRL does on the pairs that they stand for."""

from functools import partial

import pytest

from dpojob_trainer.engine.engine import Engine
from tests.support import tiny
from tests.support.compare import METHODS, assert_same, assert_undisturbed
from tests.support.manifests import overlay
from tests.support.ranks import attempt, job_config, train
from tests.support.tampers import stop_at
from tests.support.tree_jobs import batches_of, conversation, ranked, tree_job, written
from tests.support.trl_oracle import trl_run
from tests.support.work_counts import count, counts


@pytest.mark.parametrize("make", [ranked, conversation])
def test_trees_match_trl_on_their_pairs_and_compute_each_token_once(work, tmp_path, make):
    spec, pairs, held_out = tree_job(tmp_path, make, {})
    job, run = job_config(work, tmp_path, **spec), train(work, tmp_path, 1, tamper=partial(count, tmp_path), **spec)
    assert_same(run, trl_run(job, tmp_path / "trl", pairs, batches := batches_of(job), held_out), work / "model")

    def ids(pair, side):
        if make is ranked:
            return tokenizer(pair["prompt"] + pair[side] + "</s>")["input_ids"]
        return tokenizer.apply_chat_template(pair["prompt"] + pair[side])["input_ids"]

    tokenizer, size = tiny.make_tokenizer(), len(pairs) // 7
    for batch, step in zip(batches, counts(tmp_path), strict=True):
        assert len(batch) == size * len({row // size for row in batch}), "a step has cut a tree"
        # A tree's own tokens are its distinct prefixes. The first token is predicted by none.
        sequences = [(row // size, *ids(pairs[row], side)) for row in batch for side in ("chosen", "rejected")]
        own = len({sequence[:end] for sequence in sequences for end in range(3, len(sequence) + 1)})
        assert 0.8 * own < step["trained"] <= own


@pytest.mark.parametrize(
    ("make", "ranks", "changes"),
    [
        (ranked, 3, {"training": {"microBatchTokens": 24}}),
        (ranked, 2, {"loss": {"ldAlpha": 0.5}, "training": {"packing": False}, "zero": {"stage": 2}}),
        (ranked, 2, {"loss": {"type": "orpo"}, "training": {"globalBatchSize": 4}}),
        (conversation, 2, {"loss": {"type": "aot"}, "training": {"microBatchTokens": 80}}),
    ],
    ids=["cut-by-the-budget", "ld-dpo-plain-rows", "orpo-cut-by-the-step", "aot-cut-conversations"],
)
@pytest.mark.matrix
def test_trees_match_trl_on_any_layout(work, tmp_path, make, ranks, changes):
    spec, pairs, held_out = tree_job(tmp_path, make, changes)
    job = job_config(work, tmp_path, **spec)
    expected = trl_run(job, tmp_path / "trl", pairs, batches_of(job), held_out)
    assert_same(train(work, tmp_path, ranks, **spec), expected, work / "model")


def mixed_job(folder):
    """Weighted pairs under other names, taken twice, and half of some trees."""
    weighted = [row | {"weight": 1 + number % 3} for number, row in enumerate(tiny.text_rows(5))]
    renamed = [
        {"ask": row["prompt"], "chosen": row["chosen"], "bad": row["rejected"], "w": row["weight"]} for row in weighted
    ]
    (trees, pairs), columns = written(folder, ranked, 4), {"prompt": "ask", "rejected": "bad", "weight": "w"}
    first = {"source": str(tiny.write_rows(folder / "weighted.jsonl", renamed)), "weight": 2, "columns": columns}
    data = {"train": None, "mix": [first, trees | {"weight": 0.5}], "pairing": "all"}
    return overlay(METHODS["lora"], {"data": data, "loss": {"sftWeight": 0.5}}), weighted + pairs


def test_row_of_weight_three_in_a_mix_trains_as_three_copies_do_in_trl(work, tmp_path):
    spec, rows = mixed_job(tmp_path)
    job, run = job_config(work, tmp_path, **spec), train(work, tmp_path, **spec)
    copies = [[row for row in batch for _ in range(rows[row].get("weight", 1))] for batch in batches_of(job)]
    expected = trl_run(job, tmp_path / "trl", [row | {"weight": 0} for row in rows], copies)
    for ours, theirs in (("loss", "loss"), ("gradNorm", "grad_norm")):
        found = [line[ours] for line in run.metrics("train")]
        assert found == pytest.approx([line[theirs] for line in expected.steps], abs=1e-5, rel=1e-5)
    assert "data.mix[1]: 4 rows: 24 to train on (12 in an epoch), 0 held out" in run.log()


@pytest.mark.matrix
def test_mix_evaluates_each_source_and_resumes_bit_for_bit_after_a_move(work, tmp_path):
    spec = overlay(mixed_job(tmp_path)[0], {"data": {"eval": None, "evalFraction": 0.3}})
    calm = train(work, tmp_path / "calm", **spec)
    attempt(work, tmp_path / "stopped", tamper=partial(stop_at, Engine, "backward", 3), **spec)
    spec["data"]["mix"][0]["source"] = str((tmp_path / "weighted.jsonl").rename(tmp_path / "moved.jsonl"))
    resumed = train(work, tmp_path / "stopped", **spec)
    assert "Resuming from step 3" in resumed.log() and resumed.metrics("eval") == calm.metrics("eval")
    assert_undisturbed(resumed.out, calm)

    last, sizes = calm.metrics("eval")[-1], [source.eval for source in calm.progress().data.sources]
    margins = [source["rewardMargin"] * size for source, size in zip(last["sources"], sizes, strict=True)]
    assert sizes == [2, 6] and sum(margins) / 8 == pytest.approx(last["rewardMargin"], abs=1e-6)
