import pytest

from dpojob_trainer.launcher.stall import StallDetector
from dpojob_trainer.runtime.heartbeat import Heartbeat


def first_verdict(seconds, *ranks):
    """The time and the failure of the first verdict. Each rank is a function from the time to its heartbeat."""
    detector = StallDetector(len(ranks), stall_seconds=10)
    for time in range(1, seconds):
        heartbeats = [
            Heartbeat(rank=rank, pod=f"pod-{rank}", **{"beats": time} | facts_at(time))
            for rank, facts_at in enumerate(ranks)
        ]
        if verdict := detector.see(heartbeats, 1):
            return time, verdict
    return None


def until(end, **facts):
    return lambda time: {"collectives": min(time, end), **facts}


def test_stall_names_the_node_and_the_gpu():
    _, verdict = first_verdict(100, until(5, node="a"), until(4, node="b", gpu="GPU 0 (T4, GPU-1f)"))
    assert verdict.message.endswith("Rank 1 ran on GPU 0 (T4, GPU-1f) of node b.")


def test_ranks_may_wait_for_as_long_as_one_of_them_makes_progress():
    assert first_verdict(1000, until(3), lambda time: {"collectives": 2, "ticks": time // 9}) is None


@pytest.mark.parametrize(
    ("second", "rank", "words"),
    [
        (until(4, activity="Training", step=6, task="a backward pass"), 1, "in pod pod-1 is behind"),
        # Its Python ran ahead of its GPU, and counts more work than the others'.
        (
            until(4, ticks=999, activity="Training", step=6, task="a forward pass"),
            1,
            "Training step 7, in a forward pass",
        ),
        (lambda time: {"collectives": min(time, 5), "beats": min(time, 5)}, 1, "has no heartbeat"),
        (until(5), None, "suspect the network"),
    ],
)
def test_stall_names_the_rank_that_the_others_wait_for(second, rank, words):
    time, verdict = first_verdict(100, until(5), second, until(5))
    assert (time, verdict.reason, verdict.rank) == (15, "Stalled", rank) and words in verdict.message


def saving(task, ticks_until):
    facts = {"background": "saving step 4", "background_task": task}
    return lambda time: {"background_ticks": min(time, ticks_until), **facts}


def both(training, background):
    return lambda time: training(time) | background(time)


@pytest.mark.parametrize("training", [until(5), until(999)], ids=["training waits", "training goes on"])
def test_write_that_hangs_names_its_rank_and_not_those_that_wait_for_it(training):
    time, verdict = first_verdict(100, both(training, saving(None, 2)), both(training, saving("a write", 5)))
    assert (time, verdict.rank) == (15, 1) and "output.destination" in verdict.message
    assert "It was saving step 4 in the background, in a write." in verdict.message


def test_slow_write_is_no_stall_and_hides_none_in_training():
    assert first_verdict(100, both(until(999), saving(None, 2)), both(until(999), saving("a write", 999))) is None
    time, verdict = first_verdict(100, both(until(5), saving("a write", 999)), until(4))
    assert (time, verdict.rank) == (15, 1) and "is behind" in verdict.message
