"""What a run computes and gathers, counted on real ranks."""

import functools

import pytest

from tests.support import tiny
from tests.support.compare import METHODS, assert_undisturbed, check
from tests.support.manifests import overlay
from tests.support.ranks import train
from tests.support.work_counts import count, counts


def counted_run(work, folder, spec, ranks=2, **options):
    folder.mkdir(exist_ok=True)
    run = train(work, folder, ranks, tamper=functools.partial(count, folder, **options), **spec)
    return run, counts(folder)


def test_reference_runs_each_pair_once_in_three_epochs_and_each_prompt_is_read_once(work, tmp_path):
    changes = {"training": {"maxSteps": None, "epochs": 3, "evalEverySteps": 4, "microBatchTokens": 1}}
    _, steps = counted_run(work, tmp_path, overlay(METHODS["all-weights"], changes), ranks=1)

    tokenizer = tiny.make_tokenizer()
    # Both answers end in one more token. Their last is not read, and the prompt's last is read twice.
    pairs, held_out = (
        sum(len(tokenizer.encode(row["prompt"] + row["chosen"] + row["rejected"])) + 1 for row in rows)
        for rows in (tiny.text_rows(22), tiny.text_rows(7, seed=1))
    )
    assert sum(step["trained"] for step in steps) == 3 * pairs
    assert sum(step.get("evaluated", 0) for step in steps) == (pairs + held_out) + 3 * held_out


def test_what_all_prompts_begin_with_is_read_once_a_pass_and_the_result_is_trls(work, tmp_path):
    system = " the red cat sings today"
    rows = [
        {"prompt": f"{system} {word}{' why' * number}", "chosen": " please sun", "rejected": " no"}
        for number, word in enumerate(tiny.WORDS[:3])
    ]
    data = {"train": {"source": str(tiny.write_rows(tmp_path / "pairs.jsonl", rows))}}
    spec = overlay(METHODS["lora"], {"data": data, "training": {"maxSteps": 3, "learningRate": 5e-4}})
    check(work, tmp_path, spec, ranks=1, tamper=functools.partial(count, tmp_path))
    # The start token and five words once; then each prompt's rest but for its last word, and answers of 3 and 2.
    assert [step["trained"] for step in counts(tmp_path)] == [6 + (0 + 1 + 2) + 3 * 5] * 3


@pytest.mark.matrix
def test_small_model_is_gathered_once_a_step_and_a_large_one_layer_by_layer_with_the_same_bits(work, tmp_path):
    changes = {"model": {"source": "pvc://work/deep"}, "training": {"gradientCheckpointing": True}}
    spec = overlay(METHODS["tr-dpo-lora"], changes | {"zero": {"overrides": None}})
    one_by_one = {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 0}
    small, few = counted_run(work, tmp_path / "small", spec)
    large, many = counted_run(
        work, tmp_path / "large", overlay(spec, {"zero": {"overrides": {"zero_optimization": one_by_one}}})
    )
    cramped, _ = counted_run(work, tmp_path / "cramped", spec, room=False)

    assert ["gathered between updates" in run.log() for run in (small, large, cramped)] == [True, False, False]
    assert_undisturbed(small.out, large)
    assert_undisturbed(small.out, cramped)
    # No sync follows the fifth step. A pass gathers each of four layers and the last norm in both directions, and the
    # embedding for the input and for the head.
    assert (few[4]["passes"], few[4]["gathers"]) == (2, 1)
    assert (many[4]["passes"], many[4]["gathers"]) == (2, 2 * (2 * 5 + 2))
