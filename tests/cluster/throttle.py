"""A sidecar that lets rank 1 run for only a few milliseconds in each 200, as a starved node would.

It begins once the rank has connected to rank 0, and ends as the rank opens gloo's sockets, after the matmuls. Loading
the libraries at that pace would take minutes.
"""

import contextlib
import signal
import sys
import time

import psutil


def find_rank():
    """The pod shares its processes, so these are only its own."""
    while True:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.cmdline()[2:3] == ["dpojob_trainer.preflight.rank"] and process.environ()["RANK"] == "1":
                    return process
        time.sleep(0.5)


def throttle(rank):
    while not any(connection.status == psutil.CONN_ESTABLISHED for connection in rank.net_connections("tcp")):
        time.sleep(0.02)
    rank.suspend()
    while len(rank.net_connections("tcp")) == 1:
        time.sleep(0.2)
        rank.resume()
        time.sleep(0.002)
        rank.suspend()
    rank.resume()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    throttle(find_rank())
    signal.pause()
