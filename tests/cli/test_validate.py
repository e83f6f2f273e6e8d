import json
import shutil
import subprocess
import sys

import pytest

from dpojob_api.status.dropped import MEANINGS
from dpojob_cli.main import main
from dpojob_trainer.data.errors import Drop
from tests.support import tiny
from tests.support.manifests import manifest

ROWS = [
    {"question": "why the sun", "chosen": "please runs", "rejected": "no \x1b[2Jrain"},
    {"question": "the" + " cat" * 50, "chosen": "a", "rejected": "the"},
    {"question": "how", "chosen": "a", "rejected": "a"},
]


@pytest.fixture
def validate(work, tmp_path, monkeypatch, capsys):
    """The model's folder has no weights."""
    shutil.copytree(work / "model", tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny.write_rows(tmp_path / "train.jsonl", ROWS)

    def validate(*options, mounted=True, text=None, **spec):
        (tmp_path / "job.yaml").write_text(text or json.dumps(manifest(**spec)))
        volume = [f"--volume=work={tmp_path}"] * mounted
        monkeypatch.setattr(sys, "argv", ["dpojob", "validate", str(tmp_path / "job.yaml"), *volume, *options])
        code, output = main(), capsys.readouterr()
        return code, json.loads(output.out) if options else output.out + output.err

    return validate


def test_report_shows_the_layout_the_counts_the_cut_and_a_pair(validate, tmp_path):
    code, report = validate("--json", data={"maxLength": 40})
    long = len(tiny.make_tokenizer()(f"[user]\n{ROWS[1]['question']}</s>[assistant]\nthe</s>")["input_ids"])

    assert (code, report["layouts"], report["checked"]) == (0, {"Orca": 3}, ["spec", "tokenizer", "data"])
    assert report["data"] == {"rows": 3, "train": 2, "eval": 0, "truncated": 1, "dropped": {"identical": 1}}
    assert report["cut"] == {"limit": 40, "prompts": 1, "answers": 0, "tokens": long - 40}
    assert [band["rows"] for band in report["lengths"]["histogram"] if band["from"] <= long <= band["to"]] == [1]
    _, text = validate(data={"maxLength": 40})
    assert "<s>[user]\nwhy the sun</s>[assistant]\n" in text and "[[please runs</s>]]" in text
    assert "\x1b" not in text and not (tmp_path / "out").exists()


def test_mix_of_labelled_answers_shows_each_source_and_one_completion(validate, tmp_path):
    rows = [{"prompt": f"why {word}", "completion": word, "label": word != "cat"} for word in ("sun", "cat", "dog")]
    tiny.write_rows(tmp_path / "thumbs.jsonl", rows)
    data = {"train": None, "mix": [{"source": "thumbs.jsonl", "weight": 2}]}
    code, report = validate("--json", data=data, loss={"type": "kto"})
    assert (code, report["data"]["sources"]) == (0, [{"rows": 3, "train": 3, "perEpoch": 6, "eval": 0, "dropped": {}}])
    _, text = validate(data=data, loss={"type": "kto"})
    assert text.count("[[sun</s>]]") == 1 and "rejected" not in text
    code, text = validate(data=data)
    assert code == 1 and "kto" in text


def test_online_job_shows_its_prompt(validate):
    code, text = validate(online={"judge": {"similarity": {"column": "chosen"}}})
    assert code == 0 and "3 to train on" in text and "The first prompt" in text


def test_what_is_out_of_reach_is_named_and_the_rest_is_checked(validate, tmp_path):
    code, report = validate("--json", mounted=False, data={"train": {"source": "*.jsonl"}})
    assert (code, report["checked"], report["data"]["rows"]) == (0, ["spec", "rows"], 3)
    assert report["notChecked"][0] == "model.source: pvc://work is not here. Add --volume work=DIR."
    tiny.write_rows(tmp_path / "train.jsonl", [ROWS[0], {"chosen": "a"}])
    code, text = validate(mounted=False, data={"train": {"source": "train.jsonl"}})
    assert code == 1 and 'train.jsonl, line 2: "rejected" is missing' in text


@pytest.mark.parametrize(
    ("changes", "code", "reason", "message"),
    [
        ({"loss": {"beta": 0}}, 2, "BadSpec", "spec.loss.beta"),
        ({"text": json.dumps(manifest())[:-1] + ',\n"kind": "DPOJob"}'}, 2, "BadSpec", '"kind" is also on line 1'),
        ({"training": {"warmupSteps": 100, "maxSteps": 3}}, 2, "BadSpec", "Lower it to 2 or less"),
        ({"training": {"warmupSteps": 1}}, 2, "BadSpec", "the run ends at step 1, within its warm-up"),
        ({"training": {"resumeFrom": "pvc://work/absent"}}, 1, "BadCheckpoint", "does not exist"),
        ({"model": {"source": "pvc://work/absent"}}, 1, "BadModel", "does not exist"),
        ({"data": {"columns": {"chosen": "good"}}}, 1, "BadData", '"good" is missing'),
    ],
)
def test_failure_has_its_exit_code_and_is_json_too(validate, changes, code, reason, message):
    found, report = validate("--json", **changes)
    assert (found, report["valid"], report["error"]["reason"]) == (code, False, reason)
    assert message in report["error"]["message"]


def test_without_the_trainer_extra_it_checks_the_spec(tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(manifest()))
    hide = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'numpy']))"
    command = [sys.executable, "-c", f"{hide}; from dpojob_cli.main import main; sys.exit(main())"]
    text = subprocess.check_output([*command, "validate", tmp_path / "job.yaml"], text=True)
    assert "need the trainer extra" in text and "Valid. Checked: spec." in text


def test_scored_tokens_are_shown_apart_from_a_tools_result(validate, tmp_path):
    roles = {"sun": "assistant", "red": "tool", "runs": "assistant"}
    chosen = [{"role": role, "content": content} for content, role in roles.items()]
    tiny.write_rows(
        tmp_path / "train.jsonl", [tiny.as_chat(tiny.text_rows(1)[0] | {"rejected": "no"}) | {"chosen": chosen}]
    )
    sample = validate("--json")[1]["sample"]
    assert (sample["chosen"]["scoredText"], sample["rejected"]["scoredText"]) == ("sun</s>runs</s>", "no</s>")
    assert "\n[[sun</s>]][tool]\nred</s>[assistant]\n[[runs</s>]]\n" in validate()[1]


@pytest.mark.parametrize("mounted", [True, False])
def test_unused_columns_are_named_as_text_and_are_no_warning(validate, tmp_path, mounted):
    name, data = "\x1b]0;T\x07\x9b2J\nValid.", {"train": {"source": "rows\x1b[2J.jsonl"}}
    tiny.write_rows(tmp_path / data["train"]["source"], [row | {name: 1} for row in ROWS])
    _, report = validate("--json", mounted=mounted, data=data)
    assert (report["unusedColumns"], report["warnings"]) == ([name], [])
    _, text = validate(mounted=mounted, data=data)
    assert r'Unused:    column "\u001b]0;T\u0007\x9b2J\nValid."' in text and not set(text) & set("\x1b\x07\x9b")


def test_every_reason_to_drop_a_row_is_explained(validate):
    assert set(MEANINGS) == set(Drop)
    assert "Dropped:   1 identical (the two answers are the same)" in validate()[1]


def test_refused_row_shows_its_columns_as_text(validate, tmp_path):
    tiny.write_rows(tmp_path / "train.jsonl", [{"\x1b]0;T\x07\x1b[2Jcol": 1, "x": 2}])
    code, text = validate()
    assert code != 0 and "2Jcol, x" in text and not set(text) & set("\x1b\x07")
