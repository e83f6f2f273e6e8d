"""The trainer's own use of the estimate, on real ranks that are told of less memory than they have."""

import functools
import re

import pytest

from dpojob_api.lifecycle import restart
from dpojob_api.status.failures import Failure
from dpojob_api.status.status import now
from dpojob_trainer.plan.budget import after_shortages
from tests.support.ranks import attempt, job_config
from tests.support.small_memory import SPEC, with_memory


def test_every_rank_takes_the_budget_that_fits_the_smallest_and_the_disk_is_as_planned(work, tmp_path, plan):
    run = attempt(work, tmp_path, 2, functools.partial(with_memory, 8), **SPEC)
    budget = run.progress().micro_batch_tokens
    assert run.failures == [None, None] and not run.progress().warnings
    assert budget in (32, 64, 128) and f"Chose microBatchTokens {budget}\n" in run.log()
    for rank in (0, 1):
        assert budget / 2 < max(map(int, re.findall(r"a pass of (\d+)", run.log(rank)))) <= budget

    disk = plan("--json", volume=work, **SPEC, data={"maxLength": 8})[1]["disk"]
    for part, files in (("export", "model/*.safetensors"), ("checkpoint", "checkpoints/*/rank*.safetensors")):
        # The files have headers too.
        assert disk[part] == pytest.approx(sum(file.stat().st_size for file in run.out.glob(files)), rel=0.05)


def test_job_that_will_not_fit_is_warned_before_any_weight_is_read_and_keeps_its_own_budget(work, tmp_path):
    (tmp_path / "model").mkdir()
    for file in (work / "model").glob("*.json"):
        (tmp_path / "model" / file.name).write_bytes(file.read_bytes())
    spec = SPEC | {"model": {"source": str(tmp_path / "model")}, "training": {"microBatchTokens": 999}}
    run = attempt(work, tmp_path, 1, functools.partial(with_memory, 8), **spec)
    (warning,) = run.progress().warnings
    assert "unlikely to fit" in warning and "Lower training.microBatchTokens to" in warning
    assert run.progress().micro_batch_tokens == 999 and run.failures[0].reason == "BadModel"


def test_host_memory_is_held_against_the_pods_limit_even_where_the_device_has_plenty(work, tmp_path):
    spec = {"reference": {"sync": {}}, "workers": {"resources": {"limits": {"memory": "1Ki"}}}}
    run = attempt(work, tmp_path, 1, functools.partial(with_memory, 2**30), **SPEC, **spec)
    assert any("of host memory, and its limit is" in message for message in run.progress().warnings)


def without_room_to_keep_activations(history, _rank):
    from dpojob_trainer.engine.engine import Engine
    from dpojob_trainer.training import rank

    backward, read = Engine.backward, rank.read_job_config

    def limited(engine, loss):
        if not engine.model.is_activation_checkpointing:
            raise MemoryError
        backward(engine, loss)

    def restarted(folder):
        """The destination's lock names the attempt that this launch made."""
        job = read(folder)
        attempts = [*history.attempts[:-1], job.history.attempt]
        return job.model_copy(update={"history": job.history.with_(resolved=history.resolved, attempts=attempts)})

    Engine.backward = limited
    if history:
        rank.read_job_config = restarted


def test_single_pair_that_does_not_fit_turns_recomputation_on_and_the_same_run_goes_on(work, tmp_path):
    spec = SPEC | {"training": {"globalBatchSize": 1, "maxSteps": 1}, "workers": {"processesPerReplica": 1}}
    first = attempt(work, tmp_path, 1, functools.partial(without_room_to_keep_activations, None), **spec)
    assert first.progress().gradient_checkpointing is False and "Chose gradientCheckpointing false" in first.log()

    job = job_config(work, tmp_path, **spec)
    history = restart.end_attempt(job.history, job.spec.run_policy, first.failures[0], now())
    assert first.failures[0].reason == "OutOfMemory" and not history.failed
    history = restart.begin_attempt(history, job.spec, now())
    second = attempt(work, tmp_path, 1, functools.partial(without_room_to_keep_activations, history), **spec)
    assert second.failures == [None] and second.progress().gradient_checkpointing
    assert "Chose gradientCheckpointing true, because an earlier attempt ran out of memory" in second.log()


@pytest.mark.parametrize("seen", [False, True])
@pytest.mark.parametrize("chosen", [16384, 4096, 1024])
def test_each_shortage_at_least_halves_the_budget_in_use(tmp_path, chosen, seen):
    job, budgets = job_config(tmp_path, tmp_path, workers={"gpusPerReplica": 1}), []
    for _ in range(4):
        budgets.append(after_shortages(job, chosen))
        failure = Failure(reason="OutOfMemory", message="Full.", tokens=budgets[-1] if seen else None)
        history = restart.end_attempt(job.history, job.spec.run_policy, failure, now())
        job = job.model_copy(update={"history": restart.begin_attempt(history, job.spec, now())})
    assert budgets == [chosen >> shortages for shortages in range(4)]


def test_shortages_of_unknown_size_count_until_the_workers_change(tmp_path):
    job = job_config(tmp_path, tmp_path)
    history = job.history
    for tokens in (None, 300, None):
        failure = Failure(reason="OutOfMemory", message="Full.", tokens=tokens)
        history = restart.end_attempt(history, job.spec.run_policy, failure, now())
        resized = restart.begin_attempt(history, job_config(tmp_path, tmp_path, workers={"replicas": 2}).spec, now())
        history = restart.begin_attempt(history, job.spec, now())
    assert (restart.unmeasured_shortages(history), restart.unmeasured_shortages(resized)) == (2, 0)
