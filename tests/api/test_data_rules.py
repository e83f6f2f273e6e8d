import json

import pytest

from tests.support.manifests import manifest
from tests.support.verdicts import verdicts


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("data.train.revision", {"train": {"revision": "main"}}),
        ("data.columns.answers", {"columns": {"chosen": "a", "label": "b"}}),
        ("data.columns.rejected", {"columns": {"chosen": "a", "rejected": "a"}}),
        ("data.columns.labelValues", {"columns": {"labelValues": ["1", "1"]}}),
        ("data.filters[0].max", {"filters": [{"column": "score", "min": 2, "max": 1.5}]}),
    ],
)
def test_both_refuse_and_name_the_field(plane, tmp_path, field, data):
    for complaint in verdicts(plane, tmp_path, json.dumps(manifest(data=data))):
        assert isinstance(complaint, str) and field in complaint


def test_both_accept_every_field_together(plane, tmp_path):
    data = {
        "train": {"source": "hf://org/pairs", "split": "train_prefs", "subset": "en", "revision": "v1"},
        "columns": {"prompt": "q", "input": "i", "system": "s", "answers": ["a", "b"], "labelValues": ["1", "0"]},
        "filters": [{"column": "score", "min": 1, "max": 1.5}, {"column": "lang", "values": ["en"]}],
        "maxSamples": 5,
        "applyChatTemplate": True,
    }
    theirs, ours = verdicts(plane, tmp_path, json.dumps(manifest(data=data)))
    assert not isinstance(theirs, str) and theirs == ours


def test_both_accept_a_mix_and_a_sum_of_losses(plane, tmp_path):
    own = {"weight": 0.5, "columns": {"weight": "w"}, "filters": [{"column": "score", "min": 1}], "maxSamples": 5}
    data = {"train": None, "mix": [{"source": "pvc://work/a.jsonl"} | own, {"source": "hf://org/b", "split": "train"}]}
    terms = [{"type": "simpo", "weight": 2}, {"type": "dpop"}]
    loss = {"terms": terms, "gamma": 0, "dpopLambda": 5, "labelSmoothing": 0.1}
    theirs, ours = verdicts(plane, tmp_path, json.dumps(manifest(data=data, loss=loss)))
    assert not isinstance(theirs, str) and theirs == ours
