"""One attempt, from top to bottom. `steps.py` has the detail of each step."""

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.schema import Json
from dpojob_trainer.checkpoints.room import Room
from dpojob_trainer.destination.exports import why_export_again
from dpojob_trainer.destination.identity import Run, current_run, write_run
from dpojob_trainer.distributed.context import RankContext
from dpojob_trainer.distributed.coordinator import Coordinator
from dpojob_trainer.distributed.device import join_process_group
from dpojob_trainer.distributed.parallel_dims import ParallelDims
from dpojob_trainer.engine.config import complete_config
from dpojob_trainer.evaluation.win_rate import make_win_rate
from dpojob_trainer.plan.budget import choose_budget
from dpojob_trainer.reporting.progress import Progress
from dpojob_trainer.runtime.workdir import Workdir
from dpojob_trainer.training import steps
from dpojob_trainer.training.evaluate import evaluate
from dpojob_trainer.zero import patches


def _train(
    job: JobConfig, zero_config: Json, coordinator: Coordinator, progress: Progress, identity: Run, again: str | None
) -> Run:
    """Trains and exports, and returns the run's new record. `again` says why a finished run is exported again."""
    device = join_process_group(job, coordinator)
    patches.init(job.spec.timeouts.collective_seconds)
    deepspeed_config = complete_config(zero_config, job.spec, device)

    # What is cheap and may be wrong comes first: the data is checked before any weight is fetched.
    inputs = steps.load_data(job, coordinator, identity)
    inputs, start = steps.resume(job, coordinator, device, progress, inputs, again)
    budget = choose_budget(job, inputs.sources, inputs.data, device, progress)
    context = RankContext(job, coordinator, device, progress, deepspeed_config, budget, ParallelDims.of(job))

    algorithm, reference_model = steps.build_algorithm(context, inputs, start)
    win_rate = make_win_rate(context, inputs.sources, start.schedule.steps)
    model = steps.build_model(context, inputs, start, algorithm, reference_model)
    room = Room(coordinator)
    exporter, check = steps.rehearse(context, inputs, start, algorithm, model)
    baseline = steps.answer_first(context, inputs, start, model, win_rate)
    steps.train(context, inputs, start, model, check, baseline, room)
    return steps.export(context, start, model, exporter, check)


def run(job: JobConfig, zero_config: Json, coordinator: Coordinator, workdir: Workdir) -> None:
    """Runs this rank's part of an attempt, unless the run has finished and its export is sound."""
    progress = Progress(job, workdir, speaks=coordinator.rank == 0)
    coordinator.join()
    if job.evaluate:
        evaluate(job, zero_config, coordinator, progress)
        return

    identity = Run.model_validate(coordinator.run_on_leader(lambda: current_run(job).to_json()))
    again = coordinator.run_on_leader(lambda: why_export_again(job, identity)) if identity.finished else None
    if identity.finished and not again:
        progress.already_done(identity.finished)
        return
    if again:
        progress.say(f"This run has finished, and is exported again because {again}")
    trained = _train(job, zero_config, coordinator, progress, identity, again)
    coordinator.run_on_leader(lambda: write_run(job, trained.model_copy(update={"finished": progress.done()})))
