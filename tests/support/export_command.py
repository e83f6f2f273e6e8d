"""`dpojob export`, in the test's own process."""

import contextlib
import io
import json
import sys
from unittest import mock

from dpojob_cli.main import main
from tests.support.manifests import manifest, overlay


def arguments(work, out, to, spec):
    """Writes the file of the job whose destination is `out`, and returns the arguments that export it to `to`."""
    file = to.with_suffix(".yaml")
    file.write_text(json.dumps(manifest(**overlay(spec, {"output": {"destination": str(out)}}))))
    return ["export", str(file), f"--volume=work={work}", f"--to={to}"]


def export(work, out, to, spec, *options):
    """Runs the command, and returns its exit code and what it printed."""
    with (
        mock.patch.object(sys, "argv", ["dpojob", *arguments(work, out, to, spec), *options]),
        contextlib.redirect_stdout(printed := io.StringIO()),
        contextlib.redirect_stderr(printed),
    ):
        code = main()
    print(printed.getvalue())
    return code, printed.getvalue()
