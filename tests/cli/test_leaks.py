"""What the commands let out: open ports, secrets, and users' text that would steer a terminal or forge a line."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys

import psutil
import pytest

from dpojob_cli.main import main
from tests.support import tiny
from tests.support.command import DPOJOB
from tests.support.manifests import manifest
from tests.support.waiting import eventually

HOSTILE = "a\x1b]0;T\x07\x1b[2J\x9b\r\u202e\nFORGED"
SECRETS = {
    "OPENAI_APIKEY": "sk-one-1234567",
    "hf_token": "hf_two1234567",
    "DPOJOB_SECRET_1_LICENCE": "thr33",
    "DATABASE": "postgres://me:four-4444@db.invalid/all",
}
JUDGE = f"""
import os, pathlib, time

def score(*_, **__):
    folder = pathlib.Path(__file__).parent
    (folder / "judging").touch()
    while not (folder / "go").exists():
        time.sleep(0.05)
    secrets = " ".join(os.environ[name] for name in {list(SECRETS)!r})
    print("printed", secrets, {HOSTILE!r})
    os.write(2, b"written \\x1b[2J\\x9b " + secrets.encode() + b"\\n")
    raise ValueError("raised " + secrets + {HOSTILE!r})
"""


def assert_is_plain(text):
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]|^\s*FORGED", text, re.MULTILINE), text
    assert not re.search("sk-one|hf_two|thr33|four-4444", text), text


def listening_addresses(command):
    addresses = set()
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(command.pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                addresses |= {socket.laddr for socket in process.net_connections() if socket.status == "LISTEN"}
    return addresses


def are_all_loopback(addresses):
    return all(ipaddress.ip_address(address.ip).is_loopback for address in addresses)


def test_run_listens_on_loopback_and_lets_out_no_secret_and_no_control_sequence(job, tmp_path):
    shutil.copytree(job.work / "model", tmp_path / HOSTILE)
    (tmp_path / "judge.py").write_text(JUDGE)
    variables = SECRETS | {"GLOO_SOCKET_IFNAME": "a-cluster-has-it"}
    job.write(
        model={"source": HOSTILE},
        online={"maxNewTokens": 8, "judge": {"python": {"function": "judge.py:score"}}},
        workers={"env": [{"name": name, "value": value} for name, value in variables.items()]},
        runPolicy={"maxRestarts": 0},
    )
    with subprocess.Popen(job.command(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            eventually(lambda: (tmp_path / "judging").exists() or process.poll() is not None, 300)
            addresses = listening_addresses(process)
        finally:
            (tmp_path / "go").touch()
            printed = process.communicate(timeout=300)[0].decode()

    assert len(addresses) >= 2 and are_all_loopback(addresses), (addresses, printed)
    assert "only on a cluster: GLOO_SOCKET_IFNAME" in printed
    kept, message = (job.out / "logs" / "attempt-1-pod-0.log").read_bytes().decode(), job.status()["message"]
    hidden = "<OPENAI_APIKEY> <hf_token> <LICENCE> postgres://<credentials>@db.invalid/all"
    for text in (printed, kept):
        assert_is_plain(text)
        assert "Loading a\\x1b]0;T\\x07" in text and f"printed {hidden}" in text and "written \\x1b[2J\\x9b" in text
    assert_is_plain(message)
    assert f"raised {hidden}" in message


@pytest.mark.slow
def test_check_listens_on_loopback():
    addresses = set()

    def has_ended():
        addresses.update(listening_addresses(process))
        return process.poll() is not None

    command = [DPOJOB, "check", "--gpus-per-replica=0"]
    with subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "a-cluster-has-it"}) as process:
        try:
            eventually(has_ended, 600)
        finally:
            process.kill()
    assert addresses and are_all_loopback(addresses), addresses


@pytest.fixture
def output_of(work, tmp_path, monkeypatch, capsys):
    def run(command, *options, file="job.yaml", **spec):
        (tmp_path / file).write_text(json.dumps(manifest(**spec)))
        volume = [f"--volume=work={work}"] * (command != "render")
        monkeypatch.setattr(sys, "argv", ["dpojob", command, str(tmp_path / file), *volume, *options])
        monkeypatch.setattr(os, "environ", os.environ.copy())
        with contextlib.suppress(SystemExit):
            main()
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("command", ["run", "validate", "plan", "render", "check"])
def test_yaml_key_file_name_and_argument_stay_text(output_of, command):
    for text in (
        output_of(command, **{HOSTILE: 1}),
        output_of(command, file=HOSTILE, surprise=1),
        output_of(command, f"--{HOSTILE}"),
    ):
        assert_is_plain(text)
        assert "a\\x1b]0;T" in text and "FORGED" in text


def test_column_data_file_and_model_source_stay_text(output_of, tmp_path):
    tiny.write_rows(tmp_path / "columns.jsonl", [{HOSTILE: 1, "x": 2}])
    tiny.write_rows(tmp_path / f"{HOSTILE}.jsonl", tiny.text_rows(4))
    for text in (
        output_of("validate", data={"train": {"source": "columns.jsonl"}}),
        output_of("validate", data={"train": {"source": f"{HOSTILE}.jsonl"}}),
        output_of("validate", model={"source": HOSTILE}),
        output_of("plan", model={"source": HOSTILE}),
        output_of("render", model={"source": HOSTILE}, workers={"env": [{"name": "A", "value": HOSTILE}]}),
    ):
        assert_is_plain(text)
        assert "FORGED" in text


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_validate_hides_the_jobs_secrets(output_of, tmp_path, options):
    tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "why", "chosen": "sk-one-1234567", "x hf_two1234567": "b"}])
    env = [{"name": name, "value": value} for name, value in SECRETS.items()]
    text = output_of("validate", *options, data={"train": {"source": "rows.jsonl"}}, workers={"env": env})
    assert_is_plain(text)
    assert "x <hf_token>" in text
