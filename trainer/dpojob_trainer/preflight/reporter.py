"""Prints a rank's results as they come, so that a rank that hangs or dies still shows how far it got."""

import contextlib
import faulthandler
import itertools
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.preflight.report import BEAT_SECONDS, Stage, line_of
from dpojob_trainer.runtime.diagnosis import diagnose
from dpojob_trainer.runtime.redaction import redact


def _explain(error: Exception) -> str:
    """The error's message. A crash also says where it happened, because the check's pods go with their logs."""
    failure = diagnose(error)
    if failure.reason != Reason.CRASHED or isinstance(error, JobError):
        return failure.message
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(redact(f"{type(error).__name__}: {error}").split())
    return f"{text[:1200]} ({frame.filename}, line {frame.lineno})"


class Reporter:
    """Prints one rank's changes to its report, and its heartbeat."""

    def __init__(self, job: JobConfig) -> None:
        self._rank, self._timeouts = int(os.environ["RANK"]), job.spec.timeouts
        self._stage, self._steps = Stage.START, itertools.count(1)
        self._errors: dict[Stage, str] = {}
        self.note(node=os.environ.get("DPOJOB_NODE_NAME") or socket.gethostname(), pod=os.getenv("DPOJOB_POD_NAME"))
        self.step()
        threading.Thread(target=self._beat, daemon=True).start()

    def note(self, **changes: Any) -> None:
        try:
            os.write(sys.stdout.fileno(), line_of(self._rank, **changes).encode())
        except BrokenPipeError:
            os.kill(os.getpid(), signal.SIGTERM)  # The pod's first process has been killed.

    def _beat(self) -> None:
        modules = 0
        for beat in itertools.count(1):
            self.note(beat=beat)
            # Loading the libraries from a cold disk can take minutes, and is progress all the same.
            if len(sys.modules) > modules:
                modules = len(sys.modules)
                self.note(modules=modules)
                self._extend_the_limit()
            time.sleep(BEAT_SECONDS)

    def step(self) -> None:
        self.note(stage=self._stage, step=next(self._steps))
        self._extend_the_limit()

    def _extend_the_limit(self) -> None:
        """Restarts the timer that ends a hung rank.

        The command line names such a rank sooner. But it may be dead, and the devices must be let go.
        """
        others_starting = self._timeouts.startup_seconds * (self._stage == Stage.JOIN)
        faulthandler.dump_traceback_later(2 * self._timeouts.stall_seconds + others_starting, exit=True)

    def begin(self, stage: Stage) -> None:
        self._stage = stage
        self.step()

    @contextlib.contextmanager
    def trying(self, stage: Stage) -> Iterator[None]:
        """Runs a stage that the later ones do not depend on. Its error is reported, and the check goes on."""
        self.begin(stage)
        try:
            yield
        except Exception as error:
            self._errors[stage] = _explain(error)
            self.note(errors=self._errors)

    def fail(self, error: Exception) -> None:
        self.note(failure=_explain(error), lost_a_peer=diagnose(error).is_echo)
