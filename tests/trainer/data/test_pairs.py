import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpojob_api.status.failures import JobError
from dpojob_trainer.data.dataset import load_dataset
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.tokens import truncate
from tests.support import tiny
from tests.support.ranks import job_config

ROW = {"prompt": "why the sun", "chosen": " please runs", "rejected": " no rain"}
LINE = json.dumps(ROW)
USER, YES, NO = (messages[0] for messages in tiny.as_chat(ROW).values())
CHAT = ("<s>[user]\nwhy the sun</s>[assistant]\n", "please runs</s>", "no rain</s>")
TEXT = ("<s>why the sun", " please runs</s>", " no rain</s>")


@pytest.fixture
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(content, **data):
        if isinstance(content, list):
            tiny.write_rows(tmp_path / "train.jsonl", content)
        else:
            (tmp_path / "train.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_dataset(job_config(tmp_path, tmp_path, data=data), tokenizer)

    return load


def words(tokenizer, pair):
    return tuple(tokenizer.decode(list(ids)) for ids in (pair.prompt, pair.chosen, pair.rejected))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (ROW, TEXT),
        ({"chosen": "why the sun please runs", "rejected": "why the sun no rain"}, TEXT),
        (ROW | {"prompt": "<s>why the sun", "chosen": " please runs</s>", "score": 3}, TEXT),
        ({"prompt": "why the sun ", "chosen": "please runs", "rejected": "no rain"}, TEXT),
        ({"chosen": "the sun runs", "rejected": "the sun"}, ("<s>the sun", " runs</s>", "</s>")),
        ({"prompt": "", "chosen": "sun", "rejected": "rain"}, ("<s>", "sun</s>", "rain</s>")),
        (tiny.as_chat(ROW), CHAT),
        ({"chosen": [USER, YES], "rejected": [USER, NO]}, CHAT),
        (
            {"chosen": [USER, YES, USER, NO], "rejected": [USER, YES]},
            (CHAT[0], f"{CHAT[1]}{CHAT[0][3:]}{CHAT[2]}", CHAT[1]),
        ),
    ],
    ids=["text", "implicit", "own-bos-eos", "merge", "prefix", "no-prompt", "chat", "implicit-chat", "chat-prefix"],
)
def test_each_format_gives_its_prompt_and_answers(load, tokenizer, row, expected):
    assert words(tokenizer, load([row]).train[0]) == expected


def test_generation_prompt_that_no_answer_has_is_left_out(load, tokenizer):
    tokenizer.chat_template = tiny.TEMPLATE.replace("[assistant]\n{% endif", "[assistant]\n<think>{% endif")
    assert words(tokenizer, load([tiny.as_chat(ROW)]).train[0]) == CHAT


def test_rows_own_template_arguments_reach_the_template(load, tokenizer):
    tokenizer.chat_template = "{{ tools[0].name }} {{ mood }}" + tiny.TEMPLATE
    row = tiny.as_chat(ROW) | {"tools": '[{"name": "dog"}]', "chat_template_kwargs": {"mood": "red"}}
    assert words(tokenizer, load([row]).train[0])[0] == f"dog red{CHAT[0]}"


@pytest.mark.parametrize(
    "text",
    [f"{LINE}\n{LINE}", f"\ufeff{LINE}\r\n\r\n{LINE}\r\n", f"[{LINE},{LINE}]", "\n" + json.dumps([ROW] * 2, indent=1)],
)
def test_json_and_json_lines_give_the_same_pairs(load, tokenizer, text):
    assert [words(tokenizer, pair) for pair in load(text).train] == [TEXT, TEXT]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{LINE}\n\n{LINE[:-1]}\n", "train.jsonl, line 3: not valid JSON"),
        (f"[\n{LINE},\n{LINE}\n{LINE}]", "train.jsonl, line 4: not valid JSON"),
        (f'[{LINE}, {{"chosen": "a"}}]', 'train.jsonl, row 2: "rejected" is missing. Found: chosen'),
        (LINE.encode() + b'\n{"prompt": "caf\xe9"}', "line 2: not UTF-8"),
        ([ROW, "text"], "line 2: a row must be an object"),
        ([ROW | {"chosen": None}], '"chosen" must be text or a list of messages, and is null'),
        ([ROW | {"rejected": True}], '"rejected" must be text'),
        ([ROW | {"chosen": "\ud83d"}], "line 1: the tokenizer refuses"),
        ([ROW | {"chosen": [YES]}], '"chosen" is messages, "rejected" is text'),
        ([tiny.as_chat(ROW) | {"chosen": []}], '"chosen" has no messages'),
        ([tiny.as_chat(ROW) | {"chosen": [{"by": "gpt"}]}], 'message 1 of "chosen" must be an object with "role"'),
        ([tiny.as_chat(ROW) | {"prompt": [{"role": "user"}]}], 'message 1 of "prompt" must have text'),
        ([{"chosen": [YES], "rejected": [NO]}], "do not start with the same message"),
        ([{"question": "why", "context": "sun", "chosen": "a", "rejected": "b"}], '"context" would be left out'),
        ([{"Prompt": "why", "PROMPT": "how", "chosen": "a", "rejected": "b"}], 'could both be "prompt"'),
        ([ROW | {"prompt": None}], '"prompt" must be text or a list of messages, and is null'),
        ([tiny.as_chat(ROW) | {"chosen": [YES | {"role": "asistant"}]}], 'has the role "asistant"'),
        ([tiny.as_chat(ROW) | {"chosen": [YES | {"content": [{"type": "image"}]}]}], 'part of type "image"'),
        ([tiny.as_chat(ROW) | {"chosen": [YES | {"tool_calls": [{"function": {}}]}]}], "template would leave out"),
        ([{"prompt": "why", "response_a": "a", "response_b": "b", "label": 1}], "data.columns.labelValues"),
        (f'{LINE}\n{LINE[:-1]}, "chosen": "b"}}', 'line 2: "chosen" is given twice'),
        ("\n", "has no rows"),
        ([ROW | {"rejected": ROW["chosen"]}], "no usable row"),
    ],
)
def test_bad_data_is_named_with_its_place(load, content, message):
    with pytest.raises(JobError) as caught:
        load(content)
    assert caught.value.failure.reason == "BadData"
    assert message in str(caught.value)


def test_conversation_with_no_template_names_the_remedy(load, tokenizer):
    tokenizer.chat_template = None
    with pytest.raises(JobError, match=r"model\.chatTemplate"):
        load([tiny.as_chat(ROW)])


def test_every_row_is_counted(load):
    same_start = {"prompt": "why", "chosen": " a" * 30 + " cat", "rejected": " a" * 30 + " dog"}
    rows = [ROW, ROW | {"prompt": "the" + " cat" * 30}, ROW | {"rejected": ROW["chosen"]}, same_start]
    dropped = {"identical": 1, "identicalOnceTruncated": 1}
    assert load(rows, maxLength=16).counts.to_json() == {
        "rows": 4,
        "train": 2,
        "eval": 0,
        "truncated": 1,
        "dropped": dropped,
    }


def test_eval_fraction_keeps_each_prompt_on_one_side(load):
    data = load([ROW | {"prompt": f"why {n % 20}", "chosen": f" a {n}"} for n in range(60)], evalFraction=0.25)
    train, held_out = ({tuple(pair.prompt) for pair in side} for side in (data.train, data.eval))
    assert (len(data.train), len(data.eval), len(held_out), train & held_out) == (45, 15, 5, set())
    with pytest.raises(JobError, match="cannot split"):
        load([ROW, ROW], evalFraction=0.5)


@given(st.tuples(*[st.integers(1, 40)] * 3), st.integers(2, 50), st.none() | st.integers(1, 49), st.booleans())
def test_truncation_fits_wastes_nothing_and_keeps_the_prompts_end_and_the_answers_start(sizes, limit, cap, has_bos):
    whole = Example.of(*(list(range(100 * part, 100 * part + size)) for part, size in enumerate(sizes)))
    cut = truncate(whole, limit, cap, 0 if has_bos else None)

    assert cut.prompt[-1] == whole.prompt[-1] and len(cut.prompt) <= (cap or limit)
    assert list(cut.prompt[1:]) == whole.prompt[len(whole.prompt) - len(cut.prompt) + 1 :]
    assert not has_bos or len(cut.prompt) == 1 or cut.prompt[0] == 0
    for answer, original in ((cut.chosen, whole.chosen), (cut.rejected, whole.rejected)):
        assert answer and answer == original[: len(answer)]
    assert cut.length == min(limit, min(sizes[0], cap or 99) + max(sizes[1:]))
