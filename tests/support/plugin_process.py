"""`kubectl dpo`, run against the test control plane."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.kube.tools import BIN

PLUGIN = Path(sys.executable).with_name("kubectl-dpo")


@contextlib.contextmanager
def running(kube, folder, *arguments):
    """Starts the plugin through kubectl, and yields the process and the files of its stdout and stderr."""
    out, err = folder / f"{arguments[0]}.out", folder / f"{arguments[0]}.err"
    env = os.environ | {"KUBECONFIG": str(kube.kubeconfig), "PATH": str(PLUGIN.parent)}
    with out.open("w") as stdout, err.open("w") as stderr:
        command = [BIN / "kubectl", "dpo", *arguments, "-n", kube.namespace]
        # Tests that run in a shell's background inherit an ignored SIGINT, so restore the default.
        hear_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        process = subprocess.Popen(command, env=env, stdout=stdout, stderr=stderr, preexec_fn=hear_ctrl_c)
    try:
        yield process, out, err
    finally:
        process.kill()
        process.wait()
        print(out.read_text(), err.read_text())
