"""Which values count as secrets. `tests/cli/test_leaks.py` follows them through a run."""

import json

import pytest

from dpojob_api.status.failures import Failure
from dpojob_api.status.status import TrainingStatus
from dpojob_trainer.runtime.redaction import redact
from dpojob_trainer.runtime.workdir import Workdir


@pytest.mark.parametrize(
    "name",
    ["OPENAI_APIKEY", "hf_token", "PGPASSWORD", "db.pass", "AWS_ACCESS_KEY_ID", "HF_TOKEN_READ", "api-key", "GH_PAT"],
)
def test_value_is_hidden_by_its_variables_name(monkeypatch, name):
    monkeypatch.setenv(name, "hunter2\n")
    assert redact("Bearer hunter2.") == f"Bearer <{name}>."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZERS_PARALLELISM", "certainly"),
        ("HF_TOKEN_PATH", "/home/me/token"),
        ("OLD_PATH", "/usr/local/bin"),
        ("DPOJOB_SECRET_1_REGION", "auto"),
        ("DPOJOB_SECRET_1_RETRIES", "1"),
    ],
)
def test_ordinary_value_stays(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert redact(f"It is {value}.") == f"It is {value}."


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@host/a@b", "https://<credentials>@host/a@b"),
        ("https://me:p@ss@host", "https://<credentials>@host"),
        ("redis://:p/w@host:1", "redis://<credentials>@host:1"),
        ("https://ghp_abc@host/repo", "https://<credentials>@host/repo"),
        ("https://host/a?x=1&X-Amz-Signature=abc&y=2", "https://host/a?x=1&X-Amz-Signature=<credentials>&y=2"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
    ],
)
def test_credentials_in_any_url_are_hidden(url, shown):
    assert redact(f"Cannot reach {url} now") == f"Cannot reach {shown} now"


def test_secret_is_hidden_as_libraries_quote_it_and_apart_from_its_url(monkeypatch):
    monkeypatch.setenv("DPOJOB_SECRET_0_ANY", 'é/"a b\\')
    monkeypatch.setenv("HTTPS_PROXY", "http://me:pass%21word@proxy.invalid")
    text = r"""'é/"a b\\' "\u00e9/\"a b\\" %C3%A9%2F%22a+b%5C pass!word"""
    assert redact(text) == """'<ANY>' "<ANY>" <ANY> <password>"""


def test_short_secret_is_hidden_only_as_a_word(monkeypatch):
    monkeypatch.setenv("DPOJOB_SECRET_2_USER", "rank")
    assert redact("user=rank has 2 ranks") == "user=<USER> has 2 ranks"


def test_mounted_secret_is_hidden_a_line_or_a_field_at_a_time(tmp_path, monkeypatch):
    (tmp_path / "credentials").write_text("[default]\naws_secret_access_key = first-secret\n")
    (tmp_path / "key.json").write_text(json.dumps({"id": "second-secret"}))
    (tmp_path / "binary").write_bytes(b"\xff\x00")
    monkeypatch.setenv("DPOJOB_MOUNTED_SECRETS", json.dumps([str(tmp_path), str(tmp_path / "absent")]))
    assert redact("first-secret, second-secret") == "<credentials>, <key.json>"


def test_warnings_and_failures_reach_the_status_without_secrets_or_controls(tmp_path, monkeypatch):
    monkeypatch.setenv("DPOJOB_SECRET_0_ANY", "hunter2")
    workdir, text = Workdir(tmp_path), "hunter2\x1b[2J"
    workdir.write_progress(TrainingStatus(warnings=[text]))
    workdir.write_warning("wandb", text)
    workdir.write_failure(Failure(reason="Crashed", message=text))
    assert [*workdir.progress().warnings, workdir.failure().message] == ["<ANY>\\x1b[2J"] * 3


@pytest.mark.parametrize("line", ["key=VALUE", "key = VALUE", "  key: VALUE", "export KEY='VALUE'", '{"key": "VALUE"}'])
def test_field_of_a_mounted_file_is_hidden_on_its_own(tmp_path, monkeypatch, line):
    value = "wJalrXUtnFEMI/K7MDENG+bPxRfiCY=="
    (tmp_path / "credentials").write_text(line.replace("VALUE", value) + "\n")
    monkeypatch.setenv("DPOJOB_MOUNTED_SECRETS", json.dumps([str(tmp_path)]))
    assert redact(f"bad key {value}.") == "bad key <credentials>."
