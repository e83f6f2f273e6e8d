"""Bounds the memory and the processor time of work whose cost cannot be known beforehand.

A compressed page's true size is known only once it is unpacked, and a chat template is a program.
"""

import resource
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

MEMORY_BYTES = 512 * 2**20
STEP_SECONDS = 10.0

_CHECK_SECONDS = 0.25
_steps = 0


class OverBudget(Exception):
    """Work has passed a limit. The message names it, as in "more than 512 MiB of memory"."""


class _TimeIsUp(BaseException):
    """Interrupts work that takes too long. It is not an Exception, which Jinja would catch and ignore."""


def step_done() -> None:
    """Restarts the clock, so that the next step of the work has `STEP_SECONDS` again."""
    global _steps
    _steps += 1


@contextmanager
def _memory_cap(more_bytes: int) -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_AS)
    caps = [psutil.Process().memory_info().vms + more_bytes, *before]
    try:
        resource.setrlimit(resource.RLIMIT_AS, (min(cap for cap in caps if cap != resource.RLIM_INFINITY), before[1]))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@contextmanager
def _time_cap() -> Iterator[None]:
    """Limits each step's processor time in this thread, so neither slow storage nor a busy machine uses it up."""
    seen, since = _steps, time.thread_time()

    def check(*_: object) -> None:
        nonlocal seen, since
        if seen != _steps:
            seen, since = _steps, time.thread_time()
        elif time.thread_time() - since > STEP_SECONDS:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise _TimeIsUp

    signal.signal(signal.SIGVTALRM, check)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, _CHECK_SECONDS, _CHECK_SECONDS)
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        # A signal that is still on its way would by default end the process.
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)


@contextmanager
def within_budget(extra_bytes: int = 0) -> Iterator[None]:
    """Raises OverBudget where the block takes too much memory, or one step of it too much time.

    The caps are the whole process's, so only the main thread sets them, and blocks do not nest. Keep tokenizers out of
    the block: they start threads, and abort where an allocation fails.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    allowed = MEMORY_BYTES + extra_bytes
    try:
        with _memory_cap(allowed), _time_cap():
            yield
    except MemoryError:
        raise OverBudget(f"more than {allowed // 2**20:,} MiB of memory") from None
    except _TimeIsUp:
        raise OverBudget(f"more than {STEP_SECONDS:g} s of processor time") from None
