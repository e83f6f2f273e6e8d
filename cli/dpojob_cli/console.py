"""The output of `dpojob run`: the trainer's lines, above a progress bar if there is a terminal."""

import contextlib
import os
import sys
import threading
from typing import Self

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from dpojob_api.status.status import TrainingStatus
from dpojob_trainer.reporting.log_lines import duration
from dpojob_trainer.runtime.output import encodable


def _progress_bar() -> Progress:
    return Progress(
        "{task.description:<10}",
        TaskProgressColumn(),
        BarColumn(bar_width=None),
        MofNCompleteColumn(),
        "steps",
        TimeElapsedColumn(),
        "{task.fields[eta]}",
        console=rich.console.Console(file=sys.stdout),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


class Console:
    """Shows the lines that the job's processes write to the descriptor `input`.

    Errors of writing are ignored: a job whose terminal has closed must still get to save its checkpoint.
    """

    def __enter__(self) -> Self:
        self._bar = _progress_bar() if sys.stdout.isatty() else None
        self.input = sys.stdout.fileno()
        if self._bar:
            self._task = self._bar.add_task("Starting", total=None, eta="")
            self._bar.start()
            source, self.input = os.pipe()
            self._relay = threading.Thread(target=_print_lines, args=(source, self._bar), daemon=True)
            self._relay.start()
        return self

    def show(self, progress: TrainingStatus | None) -> None:
        if not self._bar:
            return
        if progress:
            eta = f"ETA {duration(progress.eta_seconds)}" if progress.eta_seconds else ""
            step, total = progress.step or 0, progress.total_steps
            self._bar.update(self._task, description=progress.activity, completed=step, total=total, eta=eta)
        with contextlib.suppress(OSError):
            self._bar.refresh()

    def __exit__(self, *_: object) -> None:
        if self._bar:
            os.close(self.input)
            self._relay.join(5)
            with contextlib.suppress(OSError):
                self._bar.stop()


def _print_lines(source: int, bar: Progress) -> None:
    """Prints each line above the bar, as it is: the supervisors have already redacted and escaped it."""
    with os.fdopen(source, errors="replace") as lines:
        for line in lines:
            with contextlib.suppress(OSError):
                bar.console.out(encodable(line.removesuffix("\n"), sys.stdout), highlight=False)
