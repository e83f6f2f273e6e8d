"""The output of `dpojob run`: the trainer's lines, above a progress bar if there is a terminal."""

import os
import sys
import threading
from typing import Any, Self

from dpojob_api.status.status import TrainingStatus


class Console:
    """Processes write to the descriptor `input`."""

    def __enter__(self) -> Self:
        self._bar: Any = None
        self._screen, self.input = sys.stdout, sys.stdout.fileno()
        if sys.stdout.isatty():
            from tqdm import tqdm

            layout = "{desc:<10} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps [{elapsed}{postfix}]"
            self._bar = tqdm(desc="Starting", file=sys.stdout, bar_format=layout, dynamic_ncols=True, leave=False)
            source, self.input = os.pipe()
            self._relay = threading.Thread(target=self._print_lines, args=(source,), daemon=True)
            self._relay.start()
        return self

    def _print_lines(self, source: int) -> None:
        with os.fdopen(source, errors="replace") as lines:
            for line in lines:
                self._bar.write(line, file=self._screen, end="")

    def show(self, progress: TrainingStatus | None) -> None:
        if self._bar is None:
            return
        if progress:
            self._bar.desc, self._bar.n, self._bar.total = progress.activity, progress.step or 0, progress.total_steps
            if progress.eta_seconds:
                self._bar.postfix = f"ETA {self._bar.format_interval(progress.eta_seconds)}"
        self._bar.refresh()

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            os.close(self.input)
            self._relay.join(5)
            self._bar.close()
