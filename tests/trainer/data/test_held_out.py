import re
from datetime import datetime

from hypothesis import given
from hypothesis import strategies as st

from dpojob_trainer.data.conditions import Conditions
from dpojob_trainer.data.held_out import lowest_share
from dpojob_trainer.data.order import as_sortable, stable_hash
from tests.support import tiny
from tests.support.data_samples import turn

ROWS = [{"prompt": f"why {number % 20}?", "chosen": f" a {number}", "rejected": " no"} for number in range(60)]


def prompts(tokenizer, pairs):
    return sorted({int(re.search(r"why (\d+)\?", tokenizer.decode(list(pair.prompt)))[1]) for pair in pairs})


def test_split_keeps_each_prompt_on_one_side_whatever_the_date_and_the_template(load, refusal, tokenizer):
    tokenizer.chat_template = "{{ strftime_now('%d') }}" + tiny.TEMPLATE
    loads = [load(ROWS, evalFraction=0.25, conditions=Conditions(now=datetime(2021, 3, day))) for day in (4, 5)]
    assert [tokenizer.decode(list(data.train[0].prompt))[:2] for data in loads] == ["04", "05"]
    loads.append(load(ROWS, evalFraction=0.25, applyChatTemplate=False))
    # Stored runs rely on this very split.
    held_out = [2, 3, 6, 9, 13]
    for data in loads:
        assert (prompts(tokenizer, data.eval), len(data.eval)) == (held_out, 15)
        assert prompts(tokenizer, data.train) == sorted(set(range(20)) - set(held_out))
    assert "cannot split" in refusal([ROWS[0], ROWS[20]], evalFraction=0.5)


def test_evaluation_row_whose_prompt_also_trains_is_dropped(load, refusal, tmp_path, tokenizer):
    history = [turn("user", " sun" * 50), turn("assistant", "rain"), turn("user", "why 2?")]
    held = [
        ROWS[20] | {"prompt": " why 0?\n"},
        tiny.as_chat(ROWS[21]),
        tiny.as_chat(ROWS[22]) | {"prompt": history},
        ROWS[3] | {"chosen": " a" * 100},
        ROWS[10],
    ]
    settings = {"maxLength": 48, "eval": {"source": tiny.write_rows(tmp_path / "held.jsonl", held).name}}
    data = load(ROWS[:5], **settings)
    assert prompts(tokenizer, data.eval) == [10]
    assert data.counts.to_json() == {"rows": 10, "train": 5, "eval": 1, "truncated": 0, "dropped": {"alsoTrained": 4}}
    assert refusal(ROWS, **settings).startswith("held.jsonl: every held-out row has a prompt that also trains.")


@given(st.lists(st.integers(0, 12), min_size=1), st.floats(0.01, 0.99), st.integers(0, 5))
def test_held_out_prompts_are_those_with_the_lowest_sort_keys(prompts, fraction, seed):
    """Keys that end in zeros are where an array of bytes could go wrong."""
    sort_keys = [stable_hash(seed, [prompt])[: 1 + prompt].ljust(16, b"\0") for prompt in prompts]
    distinct = sorted(set(sort_keys))
    lowest = distinct[: max(1, min(round(len(distinct) * fraction), len(distinct) - 1))]
    drawn = as_sortable(bytearray(b"".join(sort_keys)))
    assert lowest_share(drawn, fraction).tolist() == [key in lowest for key in sort_keys]
