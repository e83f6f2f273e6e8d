"""Labels, scores and ranks."""

import pytest

from tests.support.read_examples import read, refused

RATED = {
    "prompt": "why",
    "responses": ["c", "a", "d", "b", "tied", "unrated"],
    "scores": [0.5, 0.9, 0.1, 0.8, 0.5, None],
}


def labelled(*labels, column="preference", answers=("response_1", "response_2")):
    return [{"prompt": "why", answers[0]: "first", answers[1]: "second", column: label} for label in labels]


def winners(found):
    return [chosen for chosen, _ in found.answers]


def test_best_is_paired_with_worst_by_default(tmp_path):
    rows = [RATED, RATED | {"scores": [1] * 6}, RATED | {"scores": [1, *["N/A"] * 5]}]
    found = read(tmp_path, rows)
    assert (found.answers, found.tally.dropped) == ([("a", "d")], {"tie": 1, "noScore": 1})


def test_all_accounts_for_every_pair_of_a_row(tmp_path):
    found = read(tmp_path, [RATED], pairing="all", minScoreGap=0.3)
    assert sorted(found.answers) == [("a", "c"), ("a", "d"), ("a", "tied"), ("b", "d"), ("c", "d"), ("tied", "d")]
    assert (found.tally.rows, found.tally.dropped) == (1, {"tie": 1, "scoreGap": 3, "noScore": 5})
    assert found.tally.layouts == {"ranked or scored answers": 1}


def test_max_samples_counts_pairs(tmp_path):
    row = {"prompt": "why", "responses": ["a", "b", "c"], "ranks": [1, 2, 3]}
    found = read(tmp_path, [row] * 3, pairing="all", maxSamples=4)
    assert (found.answers, found.tally.dropped) == (
        [("a", "b"), ("a", "c"), ("b", "c"), ("a", "b")],
        {"overMaxSamples": 3},
    )


def test_all_has_a_limit_and_best_worst_has_none(tmp_path):
    rows = [{"prompt": "why", "responses": [f"a{n}" for n in range(65)], "scores": list(range(65))}]
    assert "at most 64. Keep fewer, or set data.pairing to bestWorst" in refused(tmp_path, rows, pairing="all")
    assert read(tmp_path, rows, pairing="bestWorst").answers == [("a64", "a0")]


def test_numbered_columns_may_be_more_than_two(tmp_path):
    row = {"prompt": "why"} | {f"answer_{n}": f"a{n}" for n in (1, 2, 3)}
    assert read(tmp_path, [row | {"rank_1": 2, "rank_2": 3, "rank_3": 1}]).answers == [("a3", "a2")]
    assert "set data.columns.answers" in refused(tmp_path, [row | {"label": 2}])
    assert read(tmp_path, [row | {"label": 2}], columns={"answers": ["answer_1", "answer_2"]}).answers == [("a2", "a1")]


@pytest.mark.parametrize("names", [("score_chosen", "score_rejected"), ("chosen-rating", "rejected-rating")])
def test_scores_beside_chosen_and_rejected_count_once_a_gap_is_set(tmp_path, names):
    scores = ((9, 1), (5, 4), (5, 5), (1, 9))
    rows = [{"prompt": "why", "chosen": "a", "rejected": "b"} | dict(zip(names, two, strict=True)) for two in scores]
    found = read(tmp_path, rows)
    assert (len(found.examples), found.tally.unused_columns) == (4, list(names))
    found = read(tmp_path, rows, minScoreGap=1)
    assert (found.answers, found.tally.dropped, found.tally.unused_columns) == (
        [("a", "b")],
        {"scoreGap": 2, "tie": 1},
        [],
    )


@pytest.mark.parametrize("setting", [{"pairing": "all"}, {"minScoreGap": 0}])
def test_setting_with_no_scores_to_apply_to_is_refused(tmp_path, setting):
    remedy, judge = f"Remove data.{next(iter(setting))}", {"judge": {"python": {"function": "a.py:b"}}}
    first, second = labelled(1, 2)
    assert remedy in refused(tmp_path, [first, second | {"prompt": "how"}], **setting)
    assert remedy in refused(tmp_path, [RATED], online=judge, **setting)
    assert winners(read(tmp_path, labelled(1, 2))) == ["first", "second"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"scores": [1, 2]}, '"responses" has 3 answers, and "scores" has 2'),
        ({"scores": [1, 2, "good"]}, '"scores" must hold numbers'),
        ({"ranking": [2, 0, 1]}, 'in a column named "ranks"'),
        ({}, 'Add a list of "scores" or "ranks"'),
    ],
)
def test_list_that_does_not_say_which_is_better_is_refused(tmp_path, more, message):
    row = {"prompt": "why", "responses": ["a", "b", "c"]}
    assert message in refused(tmp_path, [row | more])
    assert read(tmp_path, [row | {"ranks": [2, 0, 1]}]).answers == [("b", "a")]


def test_lmflows_unordered_answers_are_not_taken_for_llama_factorys(tmp_path):
    assert "nothing says which" in refused(tmp_path, [{"input": "why", "output": ["a", "b"]}])


@pytest.mark.parametrize("data", [{"maxSamples": 1}, {"filters": [{"column": "preference", "min": 1, "max": 1}]}])
def test_scale_is_that_of_the_whole_file(tmp_path, data):
    assert winners(read(tmp_path, labelled(1, 2, -2), **data)) == ["second"]
    assert winners(read(tmp_path, labelled(1, 2, 2), **data)) == ["first"]
    for labels in ((1, 2, 5), (1, 2, -1)):
        assert "data.columns.labelValues" in refused(tmp_path, labelled(*labels), **data)


def test_evaluation_file_has_the_scale_of_the_training_file(tmp_path):
    tally = read(tmp_path, labelled(1, -2)).tally
    assert winners(read(tmp_path, labelled(1, 2), tally=tally)) == ["second", "second"]


def test_gap_applies_to_a_scale(tmp_path):
    found = read(tmp_path, labelled(-3, -1, 0, 1, "2", column="overall_preference"), minScoreGap=1)
    assert (winners(found), found.tally.dropped) == (["first", "second"], {"scoreGap": 2, "tie": 1})


@pytest.mark.parametrize(("ends", "expected"), [(["1", "7"], ["first", "second"]), (["7", "1"], ["second", "first"])])
def test_label_values_give_the_ends_of_a_scale(tmp_path, ends, expected):
    found = read(tmp_path, labelled(2, 4, 7), columns={"labelValues": ends})
    assert (winners(found), found.tally.dropped) == (expected, {"tie": 1})


def test_chosen_is_a_label_only_if_it_names_an_answer(tmp_path):
    (row,) = labelled("B", column="chosen", answers=("response_a", "response_b"))
    rows = [
        row,
        row | {"chosen": "response_a", "rejected": "response_b"},
        row | {"chosen": "second", "rejected": "third"},
    ]
    found = read(tmp_path, [*rows, row | {"chosen": "tie", "rejected": "tie"}])
    assert (found.answers, found.tally.dropped) == (
        [("second", "first"), ("first", "second"), ("second", "third")],
        {"tie": 1},
    )
    assert "both name" in refused(tmp_path, [row | {"rejected": "b"}])
