import time


def eventually(probe, seconds=60, what=None):
    """The first true value that `probe` gives."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what() if callable(what) else what or probe}")
        time.sleep(0.1)
    return value
