"""The tutorial's commands for one machine, run as the page gives them."""

import contextlib
import json
import os
import re
import shlex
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


def local_commands(port):
    section = PAGE.read_text().split("\n## On one machine\n")[1].split("\n## ")[0]
    return re.findall(r"^```sh\n(.*?)^```$", section.replace("8000", str(port)), re.MULTILINE | re.DOTALL)


@contextlib.contextmanager
def serving(command, port, folder, env):
    def is_listening():
        assert server.poll() is None, "The server has ended."
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(shlex.split(command), cwd=folder, env=env | {"HF_HUB_OFFLINE": "1"}) as server:
        try:
            eventually(is_listening, 300, "the server")
            yield
        finally:
            server.kill()


def test_the_tutorial_leads_from_a_data_file_to_a_served_model(tmp_path):
    (port,) = free_ports(1)
    env = os.environ | NO_REPORTING | {"PATH": f"{DPOJOB.parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    *preparation, serve, ask = local_commands(port)

    def shell(command):
        return subprocess.check_output(["sh", "-ec", command], cwd=tmp_path, env=env, text=True, timeout=600)

    for command in preparation:
        print(shell(command))
    with serving(serve, port, tmp_path, env):
        reply = json.loads(shell(ask))

    before, after = read_metrics(tmp_path / "work" / "tutorial", "eval")
    assert (before["loss"], before["rewardMargin"]) == pytest.approx((0.693, 0), abs=1e-3)
    assert before["rewardAccuracy"] == 0
    assert after["step"] == 2 and after["loss"] < before["loss"] and after["rewardMargin"] > 0
    files = (tmp_path / "served" / "model").glob("*.safetensors")
    weights = [safe_open(file, "numpy") for file in files]
    assert {file.get_slice(name).get_dtype() for file in weights for name in file.keys()} == {"BF16"}  # noqa: SIM118
    assert "Paris" in reply["choices"][0]["message"]["content"]
