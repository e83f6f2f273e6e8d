"""`kubectl dpo status`."""

import shutil
import sys
import time

from dpojob_api.status.status import now
from dpojob_cli import terminal
from dpojob_cli.plugin.cluster import Cluster
from dpojob_cli.plugin.job import POLL_SECONDS, Job
from dpojob_cli.plugin.report import describe

_CLEAR = "\x1b[H\x1b[J"


def _text(job: Job) -> str:
    shades = " ▁▂▃▄▅▆▇█" if (sys.stdout.encoding or "").lower().startswith("utf") else " _#"
    return describe(job, now(), max(60, shutil.get_terminal_size((120, 24)).columns), shades)


def show(cluster: Cluster, name: str, *, watch: bool) -> int:
    job, shown = Job.of(cluster.job(name)), None
    if not watch:
        terminal.show(_text(job))
        return 0
    while True:
        if sys.stdout.isatty():
            sys.stdout.write(_CLEAR)
            terminal.show(_text(job))
        elif job != shown:
            terminal.show("\n" * bool(shown) + _text(job))
        if job.is_over:
            return job.exit_code
        time.sleep(POLL_SECONDS)
        shown, job = job, job.again(cluster)
