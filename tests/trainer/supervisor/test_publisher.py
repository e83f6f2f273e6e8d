import threading
import time
from itertools import count, pairwise

from dpojob_api.status.status import TrainingStatus
from dpojob_trainer.supervisor.publisher import INTERVAL_SECONDS, Publisher
from tests.support.waiting import eventually


def test_writes_keep_their_distance_even_the_last_one():
    steps, times = count(), []
    publisher = Publisher("x", lambda: TrainingStatus(step=next(steps)), lambda _: times.append(time.monotonic()), 0.2)
    eventually(lambda: len(times) >= 3)
    publisher.finish(patience=30)
    assert min(later - earlier for earlier, later in pairwise(times)) >= 0.2
    assert INTERVAL_SECONDS == 5


def test_last_progress_is_written_once_an_outage_ends(capsys):
    tries, written = count(), []

    def write(progress):
        if next(tries) < 3:
            raise OSError("refused")
        written.append(progress.step)

    Publisher("x", lambda: TrainingStatus(step=9), write, 0.01).finish(patience=30)
    assert written == [9]
    assert capsys.readouterr().out.count("refused") == 1


def test_write_that_hangs_does_not_hold_up_the_end():
    entered, release = threading.Event(), threading.Event()
    publisher = Publisher("x", lambda: TrainingStatus(step=1), lambda _: (entered.set(), release.wait()))
    publisher.finish(patience=0.1)
    assert entered.wait(30) and not release.is_set()
    release.set()
