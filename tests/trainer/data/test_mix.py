"""Sources with weights, rows with weights, and the order that keeps a tree in one step."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpojob_api.spec.spec import Training
from dpojob_api.status.failures import JobError
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.microbatches import largest_micro_batch
from dpojob_trainer.data.order import Order, Share
from dpojob_trainer.data.schedule import Schedule
from dpojob_trainer.data.trees import trees_of
from dpojob_trainer.logprobs.packed import PackedPairs
from dpojob_trainer.objectives.orpo import with_prompt_scored
from tests.support import tiny
from tests.support.read_examples import reply, talk


def steps_of(order, batch, epochs=1):
    schedule = Schedule(order, Training(globalBatchSize=batch), epochs)
    return [schedule.rows(step) for step in range(1, schedule.steps + 1)]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 12))
def test_epoch_has_each_row_once_and_cuts_only_a_tree_that_no_step_could_hold(sizes, batch):
    trees = np.repeat(range(len(sizes)), sizes)
    steps = steps_of(Order([Share(len(trees), len(trees))], trees), batch)
    assert sorted(itertools.chain(*steps)) == list(range(len(trees)))
    assert all(0 < len(step) < 2 * batch for step in steps)
    spread = Counter(tree for step in steps for tree in set(trees[step]))
    assert all(spread[tree] == 1 for tree, size in enumerate(sizes) if size <= batch)


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 20)), min_size=1, max_size=3), st.integers(1, 5), st.booleans()
)
def test_each_epoch_takes_a_sources_share_and_no_row_comes_twice_more_than_another(shares, epochs, has_trees):
    sources = np.repeat(range(len(shares)), [rows for rows, _ in shares])
    trees = np.arange(len(sources)) // 3 * 3 + sources if has_trees else None
    taken = Counter(itertools.chain(*steps_of(Order(list(map(Share._make, shares)), trees), 4, epochs)))
    for number, (_, per_epoch) in enumerate(shares):
        times = [taken[row] for row in np.flatnonzero(sources == number)]
        assert sum(times) == epochs * per_epoch and max(times) - min(times) <= 1


TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=5)


@given(
    st.lists(st.tuples(TOKENS, TOKENS, TOKENS, st.sampled_from([None, 0, 1])), min_size=1, max_size=6),
    st.integers(0, 30),
)
def test_trees_hold_each_answer_with_its_own_context_whatever_the_budget(pairs, budget):
    def scored(example, column):
        completion, mask = list(example.with_masks())[column]
        return [(*example.prompt, *completion[: at + 1]) for at in range(len(completion)) if not mask or mask[at]]

    examples = [Example(prompt, tuple(answers), tree=tree) for prompt, *answers, tree in pairs]
    trees = trees_of(examples, budget)
    found = {
        place: scored(tree.example, at) for tree in trees for place, at in zip(tree.places, tree.columns, strict=True)
    }
    assert found == dict(enumerate(scored(example, column) for example in examples for column in (0, 1)))
    for example in (tree.example for tree in trees if tree.example.shared):
        prefixes = {completion[:end] for completion in example.completions for end in range(1, len(completion) + 1)}
        assert example.tokens == len(example.prompt) + len(prefixes)
        assert example.tokens <= budget or len(set(example.completions)) == 1


def test_rehearsal_takes_the_largest_tree_and_not_the_tree_of_the_largest_pair():
    def rehearsed(examples, budget):
        return PackedPairs().cost(largest_micro_batch(examples, 32, 32, budget, PackedPairs().cost))

    pairs = itertools.combinations(([answer] * 490 for answer in range(8)), 2)
    tree = [Example([9] * 10, answers, tree=0) for answers in pairs]
    assert rehearsed([Example.of([9] * 10, [1] * 500, [2] * 500)] * 32 + tree, 4096) >= 9 + 8 * 490
    pairs = [Example.of([9] * 500, [1] * 10, [2] * 10)] * 32 + [Example.of([9] * 10, [1] * 10, [2] * 1400)]
    assert rehearsed(list(map(with_prompt_scored, pairs)), 1024) == 9 + 10 + 1400


def pair(prompt, **more):
    return {"prompt": prompt, "chosen": "sun", "rejected": "no"} | more


def test_rejected_turns_give_a_pair_each_and_are_held_out_together(load, words):
    def row(ask):
        turns = talk(ask, "sun", "how", "rain", "and", "red")
        return {
            "messages": [
                *turns[:1],
                turns[1] | {"rejected": ["no", "cat"]},
                *turns[2:5],
                turns[5] | {"rejected": reply("dog")[0]},
            ]
        }

    asked = "<s>[user]\nwhy</s>[assistant]\n"
    later = f"{asked}sun</s>[user]\nhow</s>[assistant]\nrain</s>[user]\nand</s>[assistant]\n"
    data = load([row("why")])
    assert words(data.train) == [
        (asked, "sun</s>", "no</s>"),
        (asked, "sun</s>", "cat</s>"),
        (later, "red</s>", "dog</s>"),
    ]
    assert data.summary.unused_columns == []
    data = load(list(map(row, tiny.WORDS[:5])), evalFraction=0.2)
    assert len(data.eval) == 3 and len({original.row for original in data.eval_originals}) == 1


def test_with_all_pairs_rows_that_go_on_from_the_last_join_its_tree(load, refusal):
    rows = [pair(talk("why")), pair(talk("why", "sun", "how")), pair(talk("who")), pair(talk("who"), rejected="cat")]
    assert [example.tree for example in load(rows, pairing="all").train] == [0, 0, 1, 1]
    assert [example.tree for example in load(rows).train] == [None] * 4
    assert "Remove data.pairing" in refusal(rows[1:3], pairing="all")


def test_weights_are_read_and_zero_leaves_a_row_out(load, refusal, tmp_path):
    columns = {"weight": "meta.sure"}
    data = load([pair("why", meta={"sure": sure}) for sure in (0.5, "3", 0)], columns=columns)
    assert ([example.weight for example in data.train], data.counts.dropped) == ([0.5, 3], {"zeroWeight": 1})
    assert data.summary.unused_columns == []
    for wrong in (-1, "high", None, 1e30):
        assert 'line 1: "meta.sure" must be a weight' in refusal([pair("why", meta={"sure": wrong})], columns=columns)
    held_out = {"source": str(tiny.write_rows(tmp_path / "eval.jsonl", [pair("how")]))}
    assert load([pair("why", meta={"sure": 2})], columns=columns, eval=held_out).eval[0].weight == 1
    assert "Set data.columns.weight" in refusal([pair("why")], columns=columns)


@pytest.fixture
def mix(tmp_path, load):
    def mix(*sources, **data):
        files = [
            settings | {"source": tiny.write_rows(tmp_path / f"{number}.jsonl", rows).name}
            for number, (rows, settings) in enumerate(sources)
        ]
        return load(None, train=None, mix=files, **data)

    return mix


def test_each_source_has_its_own_columns_filters_limit_and_counts(mix):
    first = [pair(word, score=number) for number, word in enumerate(tiny.WORDS)]
    second = [{"ask": f"{word}?", "chosen": "a", "rejected": "b", "score": 5} for word in tiny.WORDS]
    data = mix(
        (first, {"filters": [{"column": "score", "max": 11}], "weight": 3}),
        (second, {"columns": {"prompt": "ask"}, "maxSamples": 5, "weight": 0.5}),
        filters=[{"column": "score", "min": 2}],
        evalFraction=0.2,
    )
    assert [source.to_json() for source in data.counts.sources] == [
        {"rows": 18, "train": 8, "perEpoch": 24, "eval": 2, "dropped": {"filtered": 8}},
        {"rows": 18, "train": 4, "perEpoch": 2, "eval": 1, "dropped": {"overMaxSamples": 13}},
    ]
    assert [original.mix for original in data.eval_originals] == [0, 0, 1] and data.order.per_epoch == 26


def test_prompt_that_one_source_holds_out_trains_in_no_other(mix, words):
    rows = list(map(pair, tiny.WORDS))
    data = mix((rows[:6], {}), (rows, {}), evalFraction=0.3)
    assert not {each[0] for each in words(data.train)} & {each[0] for each in words(data.eval)}
    assert len(data.train) + len(data.eval) == 24


def test_setting_that_only_one_source_needs_is_not_refused_and_an_error_names_its_source(mix):
    ranked = [{"prompt": "how", "answers": ["a", "b", "c"], "ranks": [1, 2, 3]}]
    assert len(mix(([pair("why")], {}), (ranked, {}), pairing="all").train) == 4
    with pytest.raises(JobError, match=r"1\.jsonl, line 1.* Set data\.mix\[1\]\.columns\.chosen"):
        mix(([pair("why")], {}), ([{"prompt": "how"}], {}))
    with pytest.raises(JobError, match=r"add \{column: w\} to data\.mix\[1\]\.filters"):
        mix(([pair("why")], {}), ([pair("how") | {"w": None}], {"columns": {"weight": "w"}}))
