"""Tables, the progress bar and the live view take others' text as text."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import termios
from types import SimpleNamespace

import pytest

from dpojob_api.status.status import TrainingStatus
from dpojob_cli.console import Console
from dpojob_cli.plugin import status
from dpojob_cli.tables import table
from dpojob_trainer.runtime.redaction import redact

MARKUP = "[red]a[/red] [/b] :smile: 12 'b'"
WITH_A_PASSWORD = "https://user:hunter2hunter2@example.com/a"


@pytest.fixture
def terminal(monkeypatch):
    """A terminal that `use` makes standard output. `read` closes it, and returns all that it was sent."""
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 80))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    with contextlib.suppress(OSError), os.fdopen(screen, "rb", 0) as reader, os.fdopen(device, "w") as stream:

        def read():
            stream.close()
            shown = b""
            with contextlib.suppress(OSError):
                while chunk := reader.read(4096):
                    shown += chunk
            return shown.decode()

        yield SimpleNamespace(use=lambda: contextlib.redirect_stdout(stream), read=read, hang_up=reader.close)


def test_table_is_aligned_and_plain_even_where_colour_is_forced(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "dumb")
    lines = table(["", "peak"], [["weights", "1.5 GiB"], ["a" * 100, "-"]], align="right")
    assert lines == [f"{'':100}     peak", f"{'weights':100}  1.5 GiB", f"{'a' * 100}        -"]


def test_cell_is_escaped_and_redacted_and_is_no_markup():
    _, *lines = table(["Rank", "Node"], [["0", MARKUP], ["1", "\x1b[2J\x07\nPassed"], ["2", WITH_A_PASSWORD]])
    assert lines[:3] == [f"0     {MARKUP}", r"1     \x1b[2J\x07", "        | Passed"]
    assert lines[3] == f"2     {redact(WITH_A_PASSWORD)}" and "hunter2" not in lines[3]


def test_lines_pass_above_the_progress_bar_unchanged(terminal):
    line = f"{MARKUP} {'long ' * 40}end"
    with terminal.use(), Console() as console:
        os.write(console.input, f"{line}\n".encode())
        console.show(TrainingStatus(activity="Training", step=1, total_steps=4, eta_seconds=3725))
    shown = terminal.read()
    assert f"{line}\r\n" in shown
    assert re.search(r"Training +25% .* 1/4 steps .* ETA 1h02m", re.sub(r"\x1b\[[\d;]*m", "", shown))


def test_progress_bar_outlasts_its_terminal(terminal):
    with terminal.use(), Console() as console:
        terminal.hang_up()
        # More than a pipe holds, so this returns only if the lines are still being read.
        written = os.write(console.input, (b"a" * 9999 + b"\n") * 20)
        console.show(TrainingStatus(activity="Checkpointing", step=1, total_steps=4))
    assert written == 200_000


def test_live_view_redraws_the_status_as_text(terminal, monkeypatch):
    jobs = [SimpleNamespace(is_over=over, exit_code=1, text=f"{MARKUP} {over} \x1b[2J") for over in (False, True)]
    jobs[0].again = lambda _: jobs[1]
    monkeypatch.setattr(status, "Job", SimpleNamespace(of=lambda _: jobs[0]))
    monkeypatch.setattr(status, "describe", lambda job, *_: f"{job.text}\n{WITH_A_PASSWORD}")
    monkeypatch.setattr(status, "POLL_SECONDS", 0)
    with terminal.use():
        assert status.show(SimpleNamespace(job=str), "job", watch=True) == 1
    shown = terminal.read()
    assert f"{MARKUP} False \\x1b[2J" in shown and f"{MARKUP} True \\x1b[2J" in shown
    assert "hunter2" not in shown


def test_help_loads_no_slow_library():
    script = "import sys, dpojob_cli.main as cli; cli.build_parser().format_help(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"rich", "pydantic", "kubernetes", "torch"} & set(loaded)
