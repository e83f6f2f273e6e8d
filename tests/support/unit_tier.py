"""The pytest plugin behind `make test-unit`. Its `--unit` option runs only the tests that stay in pytest's process.

No test needs a marker. A test is skipped at the moment when it or its fixture would start a rank, another Python
process, or a program from `.tools` such as the API server.
"""

import multiprocessing.process
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.kube.tools import BIN

# Programs elsewhere are allowed, because libraries run some, such as the compiler, to learn about the machine.
_PROGRAM_FOLDERS = (BIN, Path(sys.executable).parent)
_active = False


def skip_in_unit_tier():
    """Skips the current test under `--unit`.

    A harness calls it to save the set-up before its processes, or because it starts them from another thread.
    """
    if _active:
        pytest.skip("starts other processes, so make test runs it")


def pytest_addoption(parser):
    parser.addoption("--unit", action="store_true", help="run only the tests that start no ranks and no server")


@pytest.fixture(scope="session", autouse=True)
def _unit_tier(request):
    """Watches for new processes. It is a fixture and not a hook, so that xdist can still start its workers."""
    popen = subprocess.Popen.__init__

    def checked_popen(process, args, *rest, **options):
        # A skip in another thread would end only that thread, and the test would wait for it in vain.
        can_skip = threading.current_thread() is threading.main_thread()
        if can_skip and isinstance(args, list | tuple) and Path(args[0]).parent in _PROGRAM_FOLDERS:
            skip_in_unit_tier()
        popen(process, args, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--unit"):
            patch.setattr(f"{__name__}._active", True)
            patch.setattr(subprocess.Popen, "__init__", checked_popen)
            patch.setattr(multiprocessing.process.BaseProcess, "start", lambda _: skip_in_unit_tier())
        yield
