"""`kubectl dpo status`."""

import os
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from rich.console import Console
from rich.live import Live
from rich.text import Text

from dpojob_api.status.status import now
from dpojob_cli import terminal
from dpojob_cli.plugin.cluster import Cluster
from dpojob_cli.plugin.job import POLL_SECONDS, Job
from dpojob_cli.plugin.report import describe


def _text(job: Job) -> str:
    shades = " ▁▂▃▄▅▆▇█" if (sys.stdout.encoding or "").lower().startswith("utf") else " _#"
    return describe(job, now(), max(60, shutil.get_terminal_size((120, 24)).columns), shades)


def _frame(job: Job, height: int) -> Text:
    """The live view is cropped at the bottom, where the failure is. So on a short terminal the curves give way."""
    text = _text(job)
    if text.count("\n") >= height:
        text = _text(replace(job, training=job.training.model_copy(update={"curve": None})))
    return Text(terminal.printable(text))


def _follow(cluster: Cluster, job: Job, draw: Callable[[Job, Job | None], None]) -> int:
    """Calls `draw` with the job and its previous state, until the job is over."""
    previous = None
    while True:
        draw(job, previous)
        if job.is_over:
            return job.exit_code
        time.sleep(POLL_SECONDS)
        previous, job = job, job.again(cluster)


def _print_if_changed(job: Job, previous: Job | None) -> None:
    if job != previous:
        terminal.show("\n" * bool(previous) + _text(job))


def show(cluster: Cluster, name: str, *, watch: bool) -> int:
    job = Job.of(cluster.job(name))
    if not watch:
        terminal.show(_text(job))
        return 0
    console = Console(file=sys.stdout)
    if not (sys.stdout.isatty() and console.is_interactive):
        return _follow(cluster, job, _print_if_changed)
    # A note on standard error, as of an outage, goes above the view if it shares the terminal.
    with Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=os.isatty(2)) as view:
        return _follow(cluster, job, lambda job, _: view.update(_frame(job, console.height), refresh=True))
