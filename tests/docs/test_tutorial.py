"""The tutorials' commands for one machine, run as the pages give them."""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from safetensors import safe_open

from tests.support.command import DPOJOB
from tests.support.manifests import read_metrics
from tests.support.ports import free_ports
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

PAGE = Path(__file__).resolve().parents[2] / "docs" / "tutorial.md"
# Without the second, the `transformers` command asks a package index for its newest version.
NO_REPORTING = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
ENV = os.environ | NO_REPORTING | {"PATH": f"{DPOJOB.parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}


def commands(text):
    return re.findall(r"^```sh\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def local_commands(port):
    return commands(PAGE.read_text().split("\n## On one machine\n")[1].split("\n## ")[0].replace("8000", str(port)))


def shell(command, folder):
    return subprocess.check_output(["sh", "-ec", command], cwd=folder, env=ENV, text=True, timeout=1200)


@contextlib.contextmanager
def serving(command, port, folder):
    def is_listening():
        assert server.poll() is None, "The server has ended."
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(shlex.split(command), cwd=folder, env=ENV | {"HF_HUB_OFFLINE": "1"}) as server:
        try:
            eventually(is_listening, 300, "the server")
            yield
        finally:
            server.kill()


def test_the_tutorial_leads_from_a_data_file_to_a_served_model(tmp_path):
    (port,) = free_ports(1)
    *preparation, serve, ask = local_commands(port)

    for command in preparation:
        print(shell(command, tmp_path))
    with serving(serve, port, tmp_path):
        reply = json.loads(shell(ask, tmp_path))

    before, after = read_metrics(tmp_path / "work" / "tutorial", "eval")
    assert (before["loss"], before["rewardMargin"]) == pytest.approx((0.693, 0), abs=1e-3)
    assert before["rewardAccuracy"] == 0
    assert after["step"] == 2 and after["loss"] < before["loss"] and after["rewardMargin"] > 0
    files = (tmp_path / "served" / "model").glob("*.safetensors")
    weights = [safe_open(file, "numpy") for file in files]
    assert {file.get_slice(name).get_dtype() for file in weights for name in file.keys()} == {"BF16"}  # noqa: SIM118
    assert "Paris" in reply["choices"][0]["message"]["content"]


@pytest.mark.exhaustive
def test_sft_and_then_dpo_turn_a_base_model_into_one_that_answers_and_stops(tmp_path):
    shutil.copytree(PAGE.parents[1] / "examples", tmp_path / "examples")
    printed = [shell(command, tmp_path) for command in commands(PAGE.with_name("tutorial-sft.md").read_text())]

    sft, dpo = (tmp_path / "output" / f"smollm2-135m-{name}" for name in ("sft", "dpo"))
    ends = [read_metrics(out, "answers")[at]["endRate"] for out, at in ((sft, 0), (sft, -1), (dpo, -1))]
    assert ends == [0, 1, 1] and read_metrics(sft, "eval")[-1]["perplexity"] < 2.5
    assert read_metrics(dpo, "eval")[-1]["rewardAccuracy"] > 0.9
    assert printed[-1].strip() == "Jane Austen wrote Pride and Prejudice."
