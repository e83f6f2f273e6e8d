"""Rows for SFT and KTO: their formats, their labels, and the errors for rows of another kind."""

import csv
import itertools
import json

import pytest

from dpojob_api.status.failures import JobError
from dpojob_trainer.data.conditions import Conditions
from dpojob_trainer.data.dataset import load_dataset
from dpojob_trainer.objectives.choice import choose_objective
from tests.support import tiny
from tests.support.ranks import job_config
from tests.support.read_examples import reply, talk

SFT, KTO = {"type": "sft"}, {"type": "kto"}
PAIR, ANSWER = {"prompt": "why", "chosen": "sun", "rejected": "no"}, {"prompt": "why", "completion": "sun"}
ASKED = "<s>[user]\nwhy</s>[assistant]\n"


@pytest.fixture
def shown(load, tokenizer):
    """Each example's text, with its scored stretches in braces."""

    def text(example):
        answer, mask = next(example.with_masks())
        runs = itertools.groupby(zip(answer, mask or [1] * len(answer), strict=True), key=lambda token: token[1])
        parts = ((scored, tokenizer.decode([token for token, _ in run])) for scored, run in runs)
        return tokenizer.decode(list(example.prompt)) + "".join(f"{{{part}}}" if on else part for on, part in parts)

    return lambda rows, loss=SFT, **data: [text(example) for example in load(rows, loss=loss, **data).train]


@pytest.mark.parametrize(
    "row",
    [
        ANSWER,
        {"prompt": talk("why"), "completion": reply("sun")},
        {"instruction": "why", "input": "", "output": "sun"},
        {"Question": "why", "Answer": "sun"},
        {"query": "why", "response": "sun"},
        {"prompt": "why", "chosen": talk("why", "sun")},
        {"messages": talk("why", "sun")},
        {"messages": json.dumps(talk("why", "sun"))},
        {"messages": talk("why", "sun"), "answer": "42"},
        {"messages": talk("why"), "response": "sun"},
        {"messages": [{"Role": "Prompter", "content": "why"}], "completion": "sun"},
        {"prompt": "why", "messages": talk("why", "sun")},
        {"conversations": [{"from": "human", "value": "why"}, {"from": "gpt", "value": "sun"}]},
        {"text": "\n\nHuman: why\n\nAssistant: sun"},
    ],
    ids=lambda row: "-".join(row),
)
def test_every_format_gives_the_same_tokens_with_a_label_or_without(shown, row):
    assert shown([row]) == shown([row | {"label": False}], KTO) == [ASKED + "{sun</s>}"]


def test_sft_scores_every_turn_of_the_assistant_and_kto_only_the_last(shown):
    row = {"system": "big", "messages": talk("why", "sun", "how", "rain"), "label": True}
    start = "<s>[system]\nbig</s>[user]\nwhy</s>[assistant]\n"
    assert shown([row]) == [start + "{sun</s>}[user]\nhow</s>[assistant]\n{rain</s>}"]
    assert shown([row], KTO) == [start + "sun</s>[user]\nhow</s>[assistant]\n{rain</s>}"]


def test_turn_of_weight_zero_is_read_and_not_scored(shown, refusal):
    messages = talk("why", "sun", "how", "rain")
    assert shown([{"messages": [messages[0], messages[1] | {"weight": 0}, *messages[2:]]}]) == [
        ASKED + "sun</s>[user]\nhow</s>[assistant]\n{rain</s>}"
    ]
    assert 'its own "weight"' in refusal([{"messages": [messages[0], messages[1] | {"weight": 0.5}]}], loss=SFT)


def test_turns_that_the_template_rewrites_train_apart_as_they_are_served(load, shown, tokenizer):
    forgets = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    tokenizer.chat_template = tiny.TEMPLATE.replace("{{ m.content }}", forgets)
    rows = [{"messages": talk(ask, "<think>a</think>sun", "how", "<think>b</think>rain")} for ask in ("why", "who")]
    assert shown(rows)[:2] == [
        ASKED + "{<think>a</think>sun</s>}",
        ASKED + "sun</s>[user]\nhow</s>[assistant]\n{<think>b</think>rain</s>}",
    ]
    data = load(rows, loss=SFT, evalFraction=0.5)
    assert (len(data.train), len(data.eval), len({example.tree for example in data.train})) == (2, 2, 1)
    assert any("each turn of the assistant" in note for note in data.summary.notes)


def test_text_alone_is_scored_whole_and_can_be_held_out(load, shown):
    rows = [{"text": f"the {word} runs"} for word in tiny.WORDS[:10]]
    assert shown(rows)[2] == "<s>{the cat runs</s>}"
    counts = load(rows, loss=SFT, evalFraction=0.2).counts
    assert (counts.train, counts.eval, counts.dropped) == (8, 2, {})


@pytest.mark.parametrize("others", [0, 3])
@pytest.mark.parametrize("names", [("prompt", "completion"), ("input", "output")])
def test_answer_that_opens_with_its_prompt_keeps_it(shown, names, others):
    texts = [("the cat run", "the cat runs"), *(("a dog", "no"),) * others]
    assert shown([dict(zip(names, row, strict=True)) for row in texts])[0].endswith("\n{the cat runs</s>}")


def test_one_answer_of_a_pair_loses_the_prompt_that_it_repeats_as_the_pair_does(load):
    rows = [{"prompt": "why the cat", "chosen": "why the cat runs", "rejected": "why the cat no"}]
    (pair,), (alone,) = (load(rows, loss=SFT, columns=columns).train for columns in (None, {"completion": "chosen"}))
    assert (alone.prompt, alone.chosen) == (pair.prompt, pair.chosen) and len(alone.chosen) <= 3


def test_completion_after_a_tools_result_is_the_answer(shown):
    row = {"messages": [*talk("why", "sun"), {"role": "tool", "content": "big"}], "completion": "rain", "label": True}
    assert shown([row]) == shown([row], KTO) == [ASKED + "sun</s>[tool]\nbig</s>[assistant]\n{rain</s>}"]


def test_conversation_over_the_context_trains_every_turn_unless_max_length_says_to_cut(load, shown):
    rows = [{"messages": talk("why", "sun", "how", "rain", "who", "cat")}]
    two_turns = load([{"messages": rows[0]["messages"][2:]}], loss=SFT).longest
    assert shown(rows, conditions=Conditions(context=two_turns + 2)) == [
        ASKED + "{sun</s>}",
        ASKED + "sun</s>[user]\nhow</s>[assistant]\n{rain</s>}",
        "<s>[user]\nhow</s>[assistant]\nrain</s>[user]\nwho</s>[assistant]\n{cat</s>}",
    ]
    (cut,) = shown(rows, maxLength=two_turns + 2)
    assert cut.startswith(ASKED + "{sun</s>}") and "cat" not in cut


def test_conversation_in_a_named_column_is_scored_as_one_in_messages(shown):
    turns = talk("why", "sun", "how", "rain")
    assert shown([{"dialog": turns}], columns={"completion": "dialog"}) == shown([{"messages": turns}])


def test_unanswered_last_message_is_reported_and_takes_no_label(load, refusal, shown):
    row = {"messages": talk("why", "sun", "how"), "reply": "rain", "label": True}
    assert "data.columns.completion" in load([row], loss=SFT).summary.warnings[0]
    assert "data.columns.completion" in refusal([row], loss=KTO)
    assert shown([row], KTO, columns={"completion": "reply"})[0].endswith("how</s>[assistant]\n{rain</s>}")


def test_empty_turn_is_counted_and_not_learned(load):
    data = load([{"messages": talk("why", "", "how", "rain")}], loss=SFT)
    assert (len(data.train), data.counts.dropped, data.train[0].masks) == (1, {"emptyAnswer": 1}, ())


def test_conversations_that_open_alike_can_be_held_out(load):
    rows = [{"messages": talk("why", "sun", word, "rain")} for word in tiny.WORDS[:10]]
    counts = load(rows, loss=SFT, evalFraction=0.2).counts
    assert (counts.train, counts.eval) == (8, 2)


def test_columns_that_would_be_ignored_are_refused(refusal):
    row = {"prompt": "why", "best": "sun", "output": "no"}
    assert "Name that one in data.columns.completion" in refusal([row], loss=SFT, columns={"chosen": "best"})
    assert "needs a prompt" in refusal([{"text": "the sun", "rule": "a"}], loss=SFT, columns={"system": "rule"})


@pytest.mark.parametrize(
    ("good", "bad"), [(True, False), (1, 0), (1.0, -1.0), ("TRUE", "False"), ("Thumbs Up", "thumbs-down"), ("👍", "👎")]
)
def test_labels_are_read_as_people_write_them(load, tmp_path, good, bad):
    rows = [ANSWER | {"label": label} for label in (good, bad, None)]
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    for source in (rows, "rows.csv"):
        data = load(source, loss=KTO)
        assert [example.is_desirable for example in data.train] == [True, False]
        assert (data.counts.dropped, data.summary.warnings) == ({"noLabel": 1}, [])


def test_label_of_unknown_meaning_needs_its_values(load, refusal):
    rows = [ANSWER | {"stars": stars} for stars in (5, 3, 1)]
    assert "Set data.columns.labelValues" in refusal(rows, loss=KTO, columns={"label": "stars"})
    data = load(rows, loss=KTO, columns={"label": "stars", "labelValues": ["5", "1"]})
    assert [example.is_desirable for example in data.train] == [True, False] and data.counts.dropped == {"noLabel": 1}


def test_warning_of_uneven_labels_goes_with_the_weight_that_it_gives(load):
    rows = [ANSWER | {"label": number < 9} for number in range(10)]
    (warning,) = load(rows, loss=KTO).summary.warnings
    weight = float(warning.rpartition("desirableWeight to ")[2].rstrip("."))
    assert 1 <= 9 * weight <= 4 / 3 and not load(rows, loss=KTO | {"desirableWeight": weight}).summary.warnings
    assert "Every answer is labelled good" in load(rows[:3], loss=KTO).summary.warnings[0]


@pytest.mark.parametrize(
    ("row", "wrong", "named"),
    [
        (ANSWER, "sigmoid", "sft"),
        ({"messages": talk("why", "sun")}, "simpo", "sft"),
        ({"text": "the sun"}, "orpo", "sft"),
        (ANSWER | {"label": False}, "sigmoid", "kto"),
        (ANSWER | {"label": False}, "sft", "kto"),
        (ANSWER, "kto", "sft"),
        (PAIR, "kto", "sigmoid"),
        ({"prompt": "why", "answers": ["a", "b"], "ranks": [1, 2]}, "kto", "sigmoid"),
    ],
)
def test_data_of_another_kind_gets_an_error_that_names_a_loss_which_takes_it(load, refusal, row, wrong, named):
    message = refusal([row], loss={"type": wrong})
    assert f"set loss.type to {named}" in message and "line 1" in message
    assert len(load([row], loss={"type": named}).train) == 1


def test_sft_keeps_a_file_of_pairs_as_pairs_unless_one_column_is_named(load, refusal):
    assert len(load([PAIR], loss=SFT).train[0].completions) == 2
    data = load([PAIR], loss=SFT, columns={"completion": "chosen"})
    assert (len(data.train[0].completions), data.summary.unused_columns) == (1, ["rejected"])
    assert "data.columns.completion" in refusal([ANSWER, PAIR], loss=SFT)
    assert "the first training row has a pair" in refusal([PAIR, ANSWER], loss=SFT)
    assert "Set loss.type to sft" in refusal([PAIR], "BadSpec", columns={"completion": "chosen"})


def test_two_columns_that_could_be_the_answer_are_refused(refusal):
    assert '"response" and "answer" could both' in refusal([{"prompt": "a", "response": "b", "answer": "c"}], loss=SFT)


def test_row_without_an_answer_is_counted_and_a_file_without_any_is_refused(load, refusal):
    rows = [ANSWER, ANSWER | {"completion": " "}, {"messages": talk("why")}]
    assert load(rows, loss=SFT).counts.dropped == {"emptyAnswer": 2}
    assert "Set data.columns.completion" in refusal([{"prompt": "why", "reply": "sun"}], loss=SFT)


@pytest.mark.parametrize(
    ("row", "spec", "words"),
    [
        (ANSWER, {"loss": SFT, "reference": {"sync": {}}}, "sft has no reference model"),
        (ANSWER, {"loss": SFT | {"beta": 0.5}}, "loss.beta does nothing"),
        (PAIR, {"loss": {"type": "orpo"}, "reference": {"source": "other"}}, "orpo has no reference model"),
        (ANSWER, {"loss": SFT, "output": {"best": {"metric": "rewardAccuracy"}}}, "has no rewardAccuracy. Use loss"),
        (PAIR | {"w": 1}, {"loss": {"type": "aot"}, "data": {"columns": {"weight": "w"}}}, "Remove columns.weight"),
    ],
)
def test_setting_that_the_objective_would_ignore_is_refused(tmp_path, tokenizer, row, spec, words):
    rows = tiny.write_rows(tmp_path / "train.jsonl", [row, row | {"prompt": "how"}])
    data = spec.get("data", {}) | {"train": {"source": str(rows)}, "evalFraction": 0.5}
    job = job_config(tmp_path, tmp_path / "out", **spec | {"data": data, "training": {"evalEverySteps": 1}})
    with pytest.raises(JobError, match=words):
        choose_objective(job.spec, load_dataset(job, tokenizer).summary)


def test_mismatched_answer_never_has_the_rows_own_prompt_and_keeps_to_the_length(tmp_path, tokenizer):
    rows = [
        {"prompt": "why " * size, "completion": f" {word}" * (9 - size), "label": word == "sun"}
        for size in (1, 7)
        for word in ("sun", "rain")
    ]
    data = {"train": {"source": str(tiny.write_rows(tmp_path / "rows", rows))}, "applyChatTemplate": False}
    job = job_config(tmp_path, tmp_path / "out", loss=KTO, data=data | {"maxLength": 13})
    data = load_dataset(job, tokenizer)
    scored = choose_objective(job.spec, data.summary).to_score(data.train)
    assert [tokenizer.decode(list(example.completions[1])) for example in scored] == [
        " sun sun</s>",
        " rain rain</s>",
        " sun sun sun sun",
        " rain rain rain rain",
    ]
