"""`kubectl dpo`, as kubectl finds it on the PATH."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from tests.support.kube.tools import BIN


def _invocation(kube, arguments):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"KUBECONFIG": str(kube.kubeconfig), "PATH": path}
    return {"args": [BIN / "kubectl", "dpo", *arguments, "-n", kube.namespace], "env": env}


def dpo(kube, *arguments):
    return subprocess.check_output(**_invocation(kube, arguments), text=True, timeout=300)


@contextlib.contextmanager
def following(kube, name, file, *options):
    """`logs -f` into the file. The job must have succeeded by the end, and the command must then end by itself."""
    invocation = _invocation(kube, ["logs", "-f", name, *options])
    with file.open("w") as log, subprocess.Popen(**invocation, stdout=log) as process:
        try:
            yield
            assert process.wait(120) == 0
        finally:
            process.kill()
