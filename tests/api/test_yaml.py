import sys

import pytest
import yaml

from dpojob_api.spec.manifest import MAX_BYTES, ManifestError, load, parse
from dpojob_cli.main import main
from tests.support.manifests import manifest

JOB = manifest(model={"chatTemplate": "é\n語\n"})
TEXT = yaml.safe_dump(JOB, allow_unicode=True, default_style="|")
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
TOWER = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [[[[[*a{n}]]]]]\n" for n in range(30))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_job_is_the_same_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "job.yaml").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert load(tmp_path / "job.yaml") == parse(JOB)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: 1\nb: caf\xe9\n", "line 2: is not UTF-8"),
        (b"a: 1\nb: \x00\n", "line 2: has the control character"),
        (b"#" * (MAX_BYTES + 1), "larger than 3 MiB"),
        (BOMB.encode(), "line 15: holds more than 100,000 values"),
        (MERGES.encode(), "holds more than 100,000 values"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a,' * 400}]".encode(), "line 2: holds more than"),
        (b"a: &a [*a]", "line 1: an alias stands inside its own anchor"),
        (b"a: " + b"[" * 5000, "line 1: is nested more than 100"),
        (TOWER.encode(), "line 21: is nested more than 100"),
        (b"a: " + b"1" * 5000, "is not valid YAML"),
    ],
    ids=["latin-1", "nul", "size", "aliases", "merges", "long-alias", "cycle", "depth", "depth-by-alias", "digits"],
)
def test_unreadable_or_oversized_job_is_refused(tmp_path, content, message):
    (tmp_path / "job.yaml").write_bytes(content)
    with pytest.raises(ManifestError, match=message):
        load(tmp_path / "job.yaml")


@pytest.mark.parametrize("command", ["run", "validate", "plan", "render", "check"])
def test_every_command_refuses_a_key_that_is_given_twice(tmp_path, monkeypatch, capsys, command):
    file = tmp_path / "job.yaml"
    file.write_text("kind: Job\n" + yaml.safe_dump(manifest()))
    monkeypatch.setattr(sys, "argv", ["dpojob", command, str(file)])
    assert main() == 2
    assert 'line 3: "kind" is also on line 1' in capsys.readouterr().err


@pytest.mark.parametrize("mapping", ["{a: 1, 'a': 2}", "{on: 1, yes: 2}", "[{b: {&k a: 1, *k : 2}}]"])
def test_key_is_repeated_in_any_spelling_and_any_document(tmp_path, mapping):
    (tmp_path / "job.yaml").write_text(f"kind: ConfigMap\ndata: {mapping}\n---\n{TEXT}")
    with pytest.raises(ManifestError, match="is also on line 2"):
        load(tmp_path / "job.yaml")


def test_key_may_override_a_merged_one(tmp_path):
    (tmp_path / "job.yaml").write_text(f"a: &a {{b: 1}}\nc: {{<<: *a, b: 2}}\n---\n{TEXT}")
    assert load(tmp_path / "job.yaml") == parse(JOB)


def test_syntax_error_gives_the_place_and_does_not_quote_the_line(tmp_path):
    (tmp_path / "job.yaml").write_text("name: PASSWORD\nvalue: hunter2: x\n")
    with pytest.raises(ManifestError, match="line 2, column 15") as refusal:
        load(tmp_path / "job.yaml")
    assert "hunter2" not in str(refusal.value)
