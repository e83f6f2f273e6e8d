"""Polling with a deadline."""

import time


def eventually(probe, seconds=60, what=None):
    """Calls `probe` until it returns a true value, and returns that. `what` describes the wait if it times out."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what() if callable(what) else what or probe}")
        # The long waits are for real pods, and a probe such as kubectl takes its CPU time from them.
        time.sleep(0.1 if seconds < 300 else 0.5)
    return value
