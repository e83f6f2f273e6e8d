import os
import secrets
import sys

import pytest

from dpojob_cli.main import main
from dpojob_cli.plugin import logs
from tests.support.operator_process import Operator


@pytest.fixture(scope="package")
def operator(plane):
    process = Operator(plane)
    process.start()
    yield process
    process.kill()


@pytest.fixture
def kube(plane, operator):
    yield plane.admin.new_namespace(f"test-{secrets.token_hex(3)}")
    print(plane.log("operator")[-3000:])


@pytest.fixture
def dpo(kube, monkeypatch, capsys):
    """Runs the command in this process. A later flag wins."""

    def run(*arguments, flags=(f"--kubeconfig={kube.kubeconfig}", "-n", kube.namespace)):
        monkeypatch.setattr(sys, "argv", ["kubectl-dpo", *flags, *arguments])
        capsys.readouterr()
        return main(), *capsys.readouterr()

    monkeypatch.setenv("KUBECONFIG", os.devnull)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(logs, "POLL_SECONDS", 0.05)
    return run
