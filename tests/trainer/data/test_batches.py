import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpojob_api.spec.spec import Training
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.microbatches import largest_micro_batch, micro_batches
from dpojob_trainer.data.order import stable_hash
from dpojob_trainer.data.schedule import Schedule
from dpojob_trainer.logprobs.packed import PackedPairs
from dpojob_trainer.logprobs.padded import PlainRows

TOKENS = st.integers(1, 30).map(lambda size: [0] * size)


def batches_of(completions):
    return st.lists(st.builds(Example.of, *[TOKENS] * (1 + completions)), min_size=1, max_size=30)


@pytest.mark.parametrize("cost", [PackedPairs().cost, PlainRows().cost])
@given(st.integers(1, 3).flatmap(batches_of), st.integers(1, 5), st.integers(1, 300))
def test_each_example_runs_once_within_the_budget_in_equally_many_passes(cost, examples, ranks, budget):
    plan = micro_batches(examples, ranks, budget, cost)
    batches = [batch for share in plan for batch in share]

    assert sorted(member for batch in batches for member in batch) == list(range(len(examples)))
    assert len(plan) == ranks and len(set(map(len, plan))) == 1
    assert all(len(batch) <= 1 or cost([examples[member] for member in batch]) <= budget for batch in batches)
    loads = [sum(cost([examples[member]]) for batch in share for member in batch) for share in plan]
    assert max(loads) - min(loads) <= max(cost([example]) for example in examples)


def test_passes_are_alike_so_that_no_rank_waits_in_one():
    pairs = [Example([0] * (size - 1), ([0], [0])) for size in (50, 50, 40, 40, 10, 10, 10, 10)]
    plan = micro_batches(pairs, 2, 100, PackedPairs().cost)
    assert [[PackedPairs().cost([pairs[member] for member in batch]) for batch in share] for share in plan] == [
        [60, 50]
    ] * 2


def test_largest_micro_batch_keeps_every_completion_and_scores_all_its_tokens():
    example = Example([1] * 4, ([2] * 4, [3] * 4, [4] * 4), masks=([1, 0, 0, 1], None, None))
    batch = largest_micro_batch([example] * 4, 4, 1, 24, PackedPairs().cost)
    assert [(list(found.prompt), list(map(list, found.completions)), found.masks) for found in batch] == [
        ([1] * 4, [[2] * 4, [3] * 4, [4] * 4], ()),
        ([1] * 2, [[2] * 2, [3] * 2, [4] * 2], ()),
    ]


def test_each_epoch_uses_each_pair_once_in_a_new_order_that_depends_only_on_the_seed():
    def steps(seed, order):
        schedule = Schedule(10, Training.model_validate({"globalBatchSize": 4, "seed": seed}), epochs=2)
        assert schedule.steps == 6
        return [rows for _, rows in sorted((step, schedule.rows(step)) for step in order)]

    forwards = steps(1, range(1, 7))
    epochs = [[row for rows in half for row in rows] for half in (forwards[:3], forwards[3:])]
    assert list(map(len, forwards)) == [4, 4, 2] * 2
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10)) and epochs[0] != epochs[1]
    assert forwards == steps(1, range(6, 0, -1)) != steps(2, range(1, 7))


def test_order_is_that_of_the_stable_hash_and_each_pair_is_first_seen_once():
    """Checkpoints rely on this very order."""
    schedule = Schedule(500, Training.model_validate({"globalBatchSize": 300, "seed": 7}), epochs=2)
    order = sorted(range(500), key=lambda row: stable_hash(7, 1, row))
    assert schedule.rows(3) + schedule.rows(4) == order
    unseen = [[row for row in schedule.rows(step) if row not in schedule.rows(2)] for step in (3, 4)]
    assert schedule.once(range(2, 5)) == [schedule.rows(2), *unseen]
