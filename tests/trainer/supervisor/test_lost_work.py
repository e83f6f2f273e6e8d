"""Jobs on nodes that are taken away, by a simulated clock. The rules and the checkpoint manager are the real ones."""

import contextlib
import random
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from dpojob_api.lifecycle.restart import begin_attempt, end_attempt
from dpojob_api.status.failures import Failure, JobError
from dpojob_api.status.status import now
from dpojob_trainer.checkpoints import manager
from dpojob_trainer.checkpoints.room import Shortage
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.manifest import REF_LOGPS_CACHE
from dpojob_trainer.runtime.workdir import Workdir
from dpojob_trainer.supervisor import lost_work
from dpojob_trainer.supervisor.lost_work import Kept, Start, begin_start
from dpojob_trainer.supervisor.start_recorder import StartRecorder
from tests.support.destinations import guard, on_a_cluster
from tests.support.ranks import job_config


class Killed(Exception):
    pass


@dataclass
class Cluster:
    """Runs starts that take these seconds to load, to step and to save, and get this notice of their end."""

    job: object
    load: float
    step: float
    save: float
    notice: float
    saved: int = 0
    saves: int = 0
    starts: object = None
    clock: float = 0
    has_room: bool = False
    """Whether checkpoints are written in the background."""

    def start(self, lifetime):
        """Returns the verdict, if the job ends in place of this start."""
        again = self.job.model_copy(update={"start": 2})
        self.starts = begin_start(again, self.starts, Kept(checkpoint=str(self.saved)))
        if verdict := lost_work.verdict(again, self.starts):
            return verdict
        self.clock, first, longest_save, in_flight = self.load, self.saved, 0, {}

        end = lifetime + self.notice

        def spend(seconds):
            later = self.clock + seconds
            for ends_at in [ends_at for ends_at in in_flight if ends_at <= min(later, end)]:
                self.clock = ends_at
                in_flight.pop(ends_at)(SimpleNamespace(barrier=dict))
            self.clock = later
            if self.clock > end:
                raise Killed

        def begin_to_write():
            nonlocal longest_save
            longest_save = max(longest_save, min(self.save, end - self.clock))
            return self.save

        def save(step, *others):
            if others[-1] is pod:
                spend(begin_to_write())
            self.saved, self.saves = step, self.saves + 1
            return SimpleNamespace(name="")

        background = SimpleNamespace(
            submit=lambda _, write: in_flight.update({self.clock + begin_to_write(): write}),
            wait=lambda: in_flight and spend(max(in_flight) - self.clock + 1e-6),
        )
        pod = SimpleNamespace(save_after=lambda: self.starts.save_after, is_told_to_stop=lambda: self.clock >= lifetime)
        pod.rank, pod.size, pod.barrier = 1, 2, dict
        device = SimpleNamespace(on_any_rank=lambda *votes: votes)
        context = SimpleNamespace(job=again, coordinator=pod, progress=self.progress, device=device)
        state = SimpleNamespace(step=first, metadata=lambda: state.step, slices=list, size=int)
        room = SimpleNamespace(shortage=lambda _: None if self.has_room else Shortage(1, 0))
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed, JobError):
            patch.setattr(manager, "time", SimpleNamespace(monotonic=lambda: self.clock))
            patch.setattr(manager, "Background", lambda *_: background)
            checkpoints = manager.CheckpointManager(context, SimpleNamespace(save=save, count_in=id), state, room)
            while self.load < lifetime:
                spend(self.step)
                state.step += 1
                checkpoints.after_step(last=False)
        start = Start(
            seconds=lifetime,
            training_seconds=max(0, lifetime - self.load),
            save_seconds=longest_save,
            has_trained=state.step > first,
            has_unsaved_steps=state.step > self.saved,
        )
        self.starts = self.starts.model_copy(update={"latest": start})
        return None

    progress = SimpleNamespace(doing=id, say=id, flush=dict, checkpointed=lambda *_: None)


@pytest.fixture
def job(work, tmp_path):
    return on_a_cluster(job_config(work, tmp_path / "out"))


@pytest.fixture(params=[False, True], ids=["blocking", "background"])
def has_room(request):
    return request.param


@pytest.mark.parametrize("checkpoint", [{}, {"everySteps": 5000}], ids=str)
def test_job_gains_ground_wherever_a_step_and_a_checkpoint_fit_and_ends_otherwise(work, tmp_path, checkpoint, has_room):
    job, draw, ended = job_config(work, tmp_path, checkpoint=checkpoint), random.Random(0).uniform, 0
    for _ in range(150):
        cluster = Cluster(job, load=draw(10, 400), step=draw(5, 60), save=draw(130, 600), notice=120, has_room=has_room)
        lifetime, saved = draw(200, 900), [0]
        fits = cluster.load + cluster.step + cluster.save <= lifetime + cluster.notice
        while len(saved) <= 30 and not (verdict := cluster.start(lifetime)):
            saved.append(cluster.saved)
        if fits:
            assert not verdict and all(before < after for before, after in zip(saved, saved[4:], strict=False))
        else:
            assert (verdict.reason, len(saved) - 1, cluster.saved) == ("NoProgress", 20, 0)
            ended += 1
    assert 20 < ended < 130


def test_job_that_saves_sooner_keeps_a_third_of_what_it_could(job, has_room):
    cluster = Cluster(job, load=120, step=5, save=150, notice=120, has_room=has_room)
    assert not any(cluster.start(720) for _ in range(20))
    # A start that knew its end could keep 570 s of its 600 s.
    assert cluster.saved * cluster.step >= 20 * 570 / 3


def test_start_that_lasts_after_all_soon_saves_as_rarely_as_any(job, has_room):
    cluster = Cluster(job, load=10, step=5, save=30, notice=0, has_room=has_room)
    cluster.start(20)
    cluster.start(100 * 900)
    assert cluster.starts.save_after is not None and cluster.saves <= 100 + 10
    cluster.start(20)
    assert cluster.starts.save_after is None


def test_preemptions_that_lose_little_are_free_however_many(job, has_room):
    cluster = Cluster(job, load=100, step=10, save=40, notice=120, has_room=has_room)
    draw = random.Random(1).expovariate
    for lifetime in [30] * 60 + [draw(1 / 400) for _ in range(300)]:
        assert not cluster.start(lifetime) and cluster.starts.save_after is None


def after(job, reason):
    """The next attempt. With no reason, the job was suspended."""
    history = job.history
    if reason:
        history = end_attempt(history, job.spec.run_policy, Failure(reason=reason, message=""), now())
    return job.model_copy(update={"history": begin_attempt(history, job.spec, now())})


def test_only_preemptions_of_the_same_job_count_against_it(job, work, tmp_path):
    cluster = Cluster(job, load=10, step=5, save=900, notice=120)
    for _ in range(20):
        cluster.start(200)

    def ends(again):
        return bool(lost_work.verdict(again, begin_start(again, cluster.starts, cluster.starts.kept)))

    assert [ends(after(job, reason)) for reason in ("Preempted", "Crashed", None)] == [True, False, False]
    preempted = after(job, "Preempted")
    for history in (preempted.history.with_(uid="applied again"), preempted.history.noting(shape="changed")):
        assert not ends(preempted.model_copy(update={"history": history}))


def test_first_pass_of_the_reference_is_progress_and_a_damaged_record_is_none(job, tmp_path, monkeypatch):
    monkeypatch.setattr(lost_work, "MOST_STARTS", 2)
    monkeypatch.setattr(lost_work, "MOST_SECONDS", 0)
    monkeypatch.setattr("dpojob_trainer.destination.logs._PATIENCE_SECONDS", 60)

    def ends(scores=None):
        with contextlib.closing(guard(job)) as start:
            recorder = StartRecorder(start.job, start.run, Workdir(tmp_path), Mock())
            if scores:
                (claim.destination(start.job) / "checkpoints").write(REF_LOGPS_CACHE, scores)
            recorder.finish(has_succeeded=False)
        return bool(recorder.verdict)

    assert [ends(scores) for scores in (b"1", b"2", b"3", None, None, None)] == [False] * 5 + [True]
    (job.destination / ".starts.json").write_text("{")
    assert not ends()
