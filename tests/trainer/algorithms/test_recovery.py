"""Online runs resume as offline ones do, and a broken judge ends them with its own error."""

import shutil
from functools import partial

import pytest

from dpojob_api.lifecycle.restart import begin_attempt, end_attempt
from dpojob_api.status.failures import Failure, Reason
from dpojob_api.status.status import now
from dpojob_trainer.algorithms.online.distributed_judge import DistributedJudge
from dpojob_trainer.destination.identity import identify
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.generation.sampling import Sampler
from dpojob_trainer.generation.weights import ran_out_while_gathered
from tests.support import tiny
from tests.support.compare import LISA, SYNC, assert_undisturbed, assert_weights
from tests.support.faults.sitecustomize import before, kill, run_out_of_memory
from tests.support.manifests import overlay
from tests.support.online_jobs import LORA, completions, online
from tests.support.ranks import attempt, job_config, train

EACH_STEP = {"checkpoint": {"everySteps": 1}, "training": {"evalEverySteps": 2}}


def fault(owner, method, step, what, rank):
    if rank == 0:
        before(owner, method, step, what)


def assert_as_if_calm(run, calm, tolerance=0):
    assert_undisturbed(run.out, calm, tolerance=tolerance)
    assert completions(run) == completions(calm) and run.progress().judgements == calm.progress().judgements


@pytest.mark.one_method("tr-dpo")
@pytest.mark.matrix
def test_run_that_is_killed_while_it_generates_judges_and_learns_resumes_to_the_same_weights(work, tmp_path, method):
    spec = online({"all-weights": {}, "lora": LORA, "tr-dpo": SYNC, "lisa": LISA}[method], EACH_STEP)
    for place in ((Sampler, "sample", 2), (DistributedJudge, "judge", 3), (Engine, "step", 5)):
        assert any(attempt(work, tmp_path, tamper=partial(fault, *place, kill), **spec).killed)
    run = train(work, tmp_path, **spec)
    assert "Resuming from step 4" in run.log()
    assert_as_if_calm(run, train(work, tmp_path / "calm", **spec))


# The reference moves, so neither it nor a checkpoint can stand in for the starting model in the win rate.
STEADY = online(LORA, SYNC, EACH_STEP, {"online": {"maxNewTokens": 6}})
STEADY = overlay(STEADY, {"training": {"schedule": "constant", "learningRate": 2e-2}})


@pytest.fixture(scope="module")
def unbroken(work, tmp_path_factory):
    run = train(work, tmp_path_factory.mktemp("unbroken"), **STEADY)
    # A baseline that the trained model had generated would give a half.
    assert {line["winRate"] for line in run.metrics("eval")[-2:]} != {0.5}
    return run


def assert_same_after(step, run, unbroken):
    assert_weights(run.weights(), unbroken.weights(), 1e-5)
    for split in ("train", "eval"):
        ours, theirs = (
            [line | {"tokensPerSecond": 0} for line in result.metrics(split) if line["step"] > step]
            for result in (run, unbroken)
        )
        assert ours and ours == [pytest.approx(line, abs=1e-5) for line in theirs]
    ours, theirs = ([line for line in completions(result) if line["step"] > step] for result in (run, unbroken))
    assert ours == theirs


def test_run_that_resume_from_carries_on_at_a_constant_rate_matches_an_unbroken_one(work, tmp_path, unbroken):
    first = train(work, tmp_path / "first", **overlay(STEADY, {"training": {"maxSteps": 3}}))
    carried_on = {"training": {"resumeFrom": str(first.out / "checkpoints" / "step-00000003")}}
    run = train(work, tmp_path, **overlay(STEADY, carried_on))
    assert [line["step"] for line in run.metrics("train")] == [4, 5]
    assert_same_after(3, run, unbroken)


@pytest.mark.slow
def test_run_resumes_with_other_held_out_prompts_and_without_gathering(work, tmp_path, unbroken):
    # As many as the later ones, so that a stale baseline would still fit.
    rows = [{"prompt": row["prompt"], "salt": 7} for row in tiny.text_rows(5, 2)]
    tiny.write_rows(tmp_path / "earlier.jsonl", rows)
    earlier = {"data": {"eval": {"source": str(tmp_path / "earlier.jsonl")}}, "online": {"gatherWeights": True}}
    stopped = attempt(work, tmp_path, tamper=partial(fault, Engine, "step", 4, kill), **overlay(STEADY, earlier))
    assert any(stopped.killed) and "Generating with gathered weights" in stopped.log()

    run = train(work, tmp_path, **overlay(STEADY, {"online": {"gatherWeights": False}}))
    assert "Resuming from step 3" in run.log() and "Generating with sharded weights" in run.log()
    assert_same_after(3, run, unbroken)


def test_judge_that_keeps_failing_ends_the_run_with_its_error_and_loses_no_step(work, tmp_path):
    work = shutil.copytree(work, tmp_path / "work")
    shutil.copy(work / "train.jsonl", work / "few.jsonl")
    (work / "train.jsonl").write_text((work / "few.jsonl").read_text() * 2)
    spec = online(
        LISA, {"training": {"globalBatchSize": 18, "maxSteps": 4}, "online": {"maxNewTokens": 4}}, judge="breaks_down"
    )
    (work / "outage").touch()
    failed = attempt(work, tmp_path, **spec)
    assert {failure.reason for failure in failed.failures} == {"JudgeFailed"}
    assert "18 times in a row" in failed.failures[0].message and "the grader is away" in failed.failures[0].message

    (work / "outage").unlink()
    run = train(work, tmp_path, 1, **spec)
    assert "Resuming from step 2" in run.log()
    assert_as_if_calm(run, train(work, tmp_path / "calm", **spec), tolerance=1e-5)


def test_wrong_shape_fails_the_rehearsal(work, tmp_path):
    run = attempt(work, tmp_path, **online(judge="one_short"))
    assert {failure.reason for failure in run.failures} == {"BadJudge"} and run.progress().activity == "Rehearsing"
    assert "one_short was given 4 completions, and returned [1.0, 1.0, 1.0]" in run.failures[0].message


def test_model_that_a_judge_loads_is_left_whole(work, tmp_path):
    run = train(work, tmp_path, **online({"training": {"maxSteps": 1}, "data": {"eval": None}}, judge="with_a_model"))
    assert run.progress().judgements.failed == 0


def test_out_of_memory_with_gathered_weights_has_the_next_attempt_keep_them_sharded(work, tmp_path):
    failure = attempt(
        work, tmp_path, tamper=partial(fault, Sampler, "sample", 2, run_out_of_memory), **online()
    ).failures[0]
    job = job_config(work, tmp_path, **online())

    def after(ending):
        history = end_attempt(job.history, job.spec.run_policy, ending, now())
        assert history.end_time is None
        return job.model_copy(update={"history": begin_attempt(history, job.spec, now())})

    assert ran_out_while_gathered(after(failure))
    assert not ran_out_while_gathered(after(Failure(reason=Reason.OUT_OF_MEMORY, message="In training.", tokens=99)))


def test_run_is_its_judge_and_not_the_way_to_reach_it(work, tmp_path):
    def differences(first, second):
        ours, theirs = (identify(job_config(work, tmp_path, **spec)) for spec in (first, second))
        return list(ours.differences(theirs))

    def http(**changes):
        return online(judge={"http": {"url": "http://127.0.0.1:1/v1", "model": "a"} | changes})

    moved = {"python": {"function": f"{shutil.copy(work / 'judges.py', tmp_path)}:by_ids"}}
    assert differences(online(), online({"online": {"gatherWeights": False}}, judge=moved)) == []
    assert differences(online(), online(judge="picky")) == ["online.judge.python.name"]
    (tmp_path / "judges.py").write_text("")
    assert differences(online(), online(judge=moved)) == ["online.judge.python.function"]
    assert differences(http(), http(url="http://127.0.0.1:2", retries=0, concurrency=1)) == []
    assert differences(http(), http(model="b")) == ["online.judge.http.model"]
