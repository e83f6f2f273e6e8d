"""Takes, compares and damages the files of a destination."""

import threading

from dpojob_api.lifecycle.restart import begin_attempt
from dpojob_api.status.status import now
from dpojob_trainer.destination.guard import Guard


def guard(job):
    return Guard(job, threading.Event())


def snapshot(folder):
    return {it: (it.stat().st_mtime_ns, it.is_file() and it.read_bytes()) for it in (folder, *folder.rglob("*"))}


def next_attempt(job):
    return job.model_copy(update={"history": begin_attempt(job.history, job.spec, now())})


def flip_a_bit(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
