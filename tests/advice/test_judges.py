"""Failures of an online run's judge."""

import pytest

from dpojob_api.status.failures import Reason
from tests.support.advised_job import find, follows
from tests.support.online_jobs import save_policy

JUDGE = """
from pathlib import Path

def score(completion_ids, trainer_state, **_):
    step = trainer_state.global_step + 1
    {fault}
    return [sum(ids) for ids in completion_ids]
"""


@pytest.fixture
def write_judge(job):
    save_policy(job.work / "model")
    online = {"maxNewTokens": 4, "judge": {"python": {"function": "pvc://work/judge.py:score"}}}
    job.change(online=online, training={"globalBatchSize": 22})
    return lambda fault="": (job.work / "judge.py").write_text(JUDGE.format(fault=fault))


@follows(Reason.JUDGE_FAILED, Reason.BAD_JUDGE)
def test_run_goes_on_once_the_judge_or_what_it_depends_on_is_mended(job, write_judge):
    needs_a_file = "step < 2 or Path(__file__).with_name('marks').read_text()"
    write_judge(f"{needs_a_file}; assert step < 3")
    message = job.fails(Reason.JUDGE_FAILED, saved=1)
    job.path(find(r"No such file or directory: '(.*?)'.* Mend what the judge depends on", message)).touch()

    message = job.fails(Reason.JUDGE_FAILED, saved=2)
    assert "AssertionError" in message and "change the judge" in message
    write_judge("if step == 4: return 0")
    job.carry_on(message)

    message = job.fails(Reason.BAD_JUDGE, saved=3)
    assert "It must return a list" in message
    write_judge()
    job.carry_on(message)
    job.succeeds()


@follows(Reason.NOTHING_LEARNED, Reason.BAD_JUDGE)
def test_run_in_which_no_answer_was_picked_has_nothing_to_keep(job, write_judge):
    job.change(training={"globalBatchSize": 4, "maxSteps": 2}, online={"temperature": 1e-4})
    write_judge()
    message = job.fails(Reason.NOTHING_LEARNED, saved=1)
    job.scale(find(r"raise ([\w.]+),", message), 1e4)
    job.start_afresh(message)

    # It answers the rehearsal, and then declines.
    write_judge("score.calls = getattr(score, 'calls', 0) + 1\n    if score.calls > 1: return [None] * 8")
    message = job.fails(Reason.BAD_JUDGE, saved=1)
    assert "Mend the judge" in message
    write_judge()
    job.start_afresh(message)
    job.succeeds()
