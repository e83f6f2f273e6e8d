"""One attempt, from top to bottom."""

from collections.abc import Sequence
from typing import Any

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.schema import Json
from dpojob_api.status.failures import CARRY_ON, JobError, Reason
from dpojob_api.status.status import Activity
from dpojob_trainer.algorithms.base import Algorithm
from dpojob_trainer.algorithms.offline import OfflineAlgorithm, RefLogpsPrecomputer
from dpojob_trainer.algorithms.online.algorithm import OnlineAlgorithm
from dpojob_trainer.algorithms.online.distributed_judge import DistributedJudge
from dpojob_trainer.algorithms.online.generator import RolloutGenerator
from dpojob_trainer.algorithms.online.judges import make_judge
from dpojob_trainer.checkpoints.manager import CheckpointManager
from dpojob_trainer.checkpoints.resume_from import open_parent
from dpojob_trainer.checkpoints.state import TrainingState
from dpojob_trainer.checkpoints.store import Store
from dpojob_trainer.data.dataset import Dataset, load_dataset
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.prompts import load_prompts
from dpojob_trainer.data.schedule import Schedule
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.exports import keep_edits, why_export_again
from dpojob_trainer.destination.identity import Export, Run, check_models_unchanged, current_run, write_run
from dpojob_trainer.destination.space import check_free_space
from dpojob_trainer.distributed.coordinator import Coordinator
from dpojob_trainer.distributed.device import Device, join_process_group
from dpojob_trainer.engine.config import complete_config
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.engine.optimizer import compile_optimizer
from dpojob_trainer.export.check import PAIRS, ExportCheck
from dpojob_trainer.export.exporter import Exporter
from dpojob_trainer.export.model_card import model_card
from dpojob_trainer.logprobs.choice import choose_computer
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.model.lisa import Layers
from dpojob_trainer.model.load import check_tokens
from dpojob_trainer.model.policy import ModelLoader, Policy
from dpojob_trainer.model.source import Sources
from dpojob_trainer.plan.budget import with_budget
from dpojob_trainer.preflight.rehearsal import rehearse
from dpojob_trainer.reference.ema import EmaReference
from dpojob_trainer.reference.logps_cache import RefLogpsCache
from dpojob_trainer.reference.model import ReferenceModel
from dpojob_trainer.reporting.progress import Progress
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.runtime.workdir import Workdir
from dpojob_trainer.training.loop import Loop
from dpojob_trainer.zero import patches


def _start_engine(
    job: JobConfig, policy: Policy, layers: Layers | None, step: int, config: Json, device: Device
) -> Engine:
    engine = Engine(job, policy.base, policy.weights, config, device)
    engine.start([layers.lasting, layers.parameters(max(step, 1))] if layers else [list(policy.trainable.values())])
    engine.stay_gathered_if_there_is_room()
    return engine


def _make_runner(job: JobConfig, engine: Engine, probe: Sequence[Example], progress: Progress) -> ModelRunner:
    computer, why = choose_computer(engine, probe, packing=job.spec.training.packing)
    progress.say(f"{engine.describe()}; {why}")
    # A model that cannot recompute is an error only where the spec asks for it.
    is_possible = engine.model.supports_gradient_checkpointing or job.spec.training.gradient_checkpointing
    if job.resolved.gradient_checkpointing and is_possible:
        engine.recompute_activations()
    return ModelRunner(engine, computer, job.resolved.micro_batch_tokens, job.spec.loss.router_aux_weight)


def _export(
    job: JobConfig, exporter: Exporter, check: ExportCheck, run: Run, coordinator: Coordinator, progress: Progress
) -> Export:
    progress.doing(Activity.EXPORTING)
    check.before_export(run.origin.weights if run.origin else None)
    for copy in coordinator.run_on_leader(lambda: keep_edits(job, run.export) if run.export else []):
        progress.say(f"A file of the last export may have been edited, and is kept as {job.place(copy)}")
    checksums = exporter.export(claim.destination(job), lambda: check.before_publishing(progress, job.spec.loss.beta))
    return Export(dtype=job.spec.output.dtype, held_out=run.held_out, checksums=checksums)


def _train(
    job: JobConfig, zero_config: Json, coordinator: Coordinator, progress: Progress, identity: Run, again: str | None
) -> Run:
    """`again` says why a run that had finished is exported again."""
    spec = job.spec
    device = join_process_group(job, coordinator)
    patches.init(spec.timeouts.collective_seconds)
    config = complete_config(zero_config, spec, device)
    parent = None if identity.has_checkpoint else open_parent(job, identity)

    # What is cheap and may be wrong comes first: the data is checked before any weight is fetched.
    sources = Sources(job, coordinator, identity.commits | (parent.commits if parent else {}))
    start = ModelLoader(job, sources)
    data: Dataset[Any] = (load_prompts if spec.online else load_dataset)(job, start.tokenizer, sources)
    check_tokens(start.source, start.config, data)
    identity = identity.model_copy(update={"commits": sources.commits})
    identity = parent.carried_on_by(identity) if parent else identity
    schedule = Schedule(len(data.train), spec.training, job.resolved.epochs, identity.origin)
    store = Store(job, coordinator)
    if not (stored := store.newest(identity, progress, again)):
        schedule.check()
        stored = store.open_parent(parent) if parent else None
    progress.planned(data.counts, schedule.steps, coordinator.size, device.describe())
    for doubt in data.summary.warnings:
        progress.warn(f"{doubt} {CARRY_ON}")
    job = with_budget(job, sources, data, device, progress)
    reference_model = (
        ReferenceModel(job, sources, start, data, config, device) if "reference.source" in spec.locations() else None
    )
    judge = make_judge(job, spec.online.judge, sources, config, device) if spec.online else None

    # Every source has now pinned its commit.
    facts = {"commits": sources.commits, "has_checkpoint": bool(stored and stored.is_own), "finished": None}
    store.record(identity := identity.model_copy(update=facts))
    step = stored.manifest.state.step if stored else 0
    progress.starting_from(step, stored.location if stored else None)

    algorithm: Algorithm
    if spec.online and judge:
        generator, distributed_judge = (
            RolloutGenerator(job, spec.online, start.tokenizer, coordinator),
            DistributedJudge(judge, coordinator, progress, schedule.steps),
        )
        algorithm = OnlineAlgorithm(job, data, schedule, generator, distributed_judge, reference_model, progress)
    else:
        first = RefLogpsCache(job, identity, f"{data.summary.digest} in {device.precision}")
        precomputer = RefLogpsPrecomputer(data, schedule, spec.sync.every_steps if spec.sync else None, first)
        algorithm = OfflineAlgorithm(job, precomputer, reference_model, progress)
    algorithm.setup(stored.resumption(device.precision) if stored else None)
    if reference_model and spec.sync and not stored:
        reference_model.keep_weights()
    # No smaller micro-batch makes room for weights that have never fitted.
    heartbeat.note(tokens=None if stored else 0)
    compile_optimizer(job)
    policy = start.load(config, device.dtype, identity.start_rounding)
    first_ema = reference_model.weights_for(policy) if reference_model and spec.sync and not stored else {}
    layers = Layers(policy, spec.lisa, spec.training.seed) if spec.lisa else None
    coordinator.barrier()
    engine = _start_engine(job, policy, layers, step, config, device)
    coordinator.barrier()
    coordinator.run_on_leader(lambda: check_models_unchanged(job, identity))
    runner = _make_runner(job, engine, algorithm.largest.train, progress)
    ema = EmaReference(engine, policy.trainable, first_ema) if spec.sync else None
    algorithm.bind(runner, policy, ema)
    state = TrainingState(engine, policy.trainable, layers, ema, algorithm)

    progress.doing(Activity.REHEARSING)
    exporter = Exporter(
        job, policy, start.tokenizer, coordinator, lambda it: model_card(job, sources.commits, progress.status, it)
    )
    if coordinator.rank == 0:
        check_free_space(job, exporter.size(), state.size(schedule.steps) * (step < schedule.steps), progress.warn)
    rehearse(runner, exporter, store, algorithm.largest, schedule.batch_size)
    check = ExportCheck(policy, exporter, runner, algorithm.rehearse(PAIRS))
    if stored:
        progress.doing(Activity.LOADING)
        state.restore(stored)
        coordinator.barrier()
        if identity.origin and not stored.is_own:
            origin = identity.origin.model_copy(update={"weights": check.digest_of_weights()})
            store.record(identity := identity.model_copy(update={"origin": origin}))

    try:
        Loop(
            job,
            runner,
            algorithm,
            schedule,
            progress,
            state,
            CheckpointManager(job, coordinator, store, state, progress),
        ).run()
        export = _export(job, exporter, check, identity, coordinator, progress)
    except JobError as error:
        if error.failure.reason != Reason.NON_FINITE_LOSS:
            raise
        raise JobError(Reason.NON_FINITE_LOSS, f"{error} {store.way_back(state.step)}") from None
    return store.run.model_copy(update={"export": export})


def run(job: JobConfig, zero_config: Json, coordinator: Coordinator, workdir: Workdir) -> None:
    progress = Progress(job, workdir, speaks=coordinator.rank == 0)
    coordinator.join()

    identity = Run.model_validate(coordinator.run_on_leader(lambda: current_run(job).to_json()))
    again = coordinator.run_on_leader(lambda: why_export_again(job, identity)) if identity.finished else None
    if identity.finished and not again:
        progress.already_done(identity.finished)
        return
    if again:
        progress.say(f"This run has finished, and is exported again because {again}")
    trained = _train(job, zero_config, coordinator, progress, identity, again)
    coordinator.run_on_leader(lambda: write_run(job, trained.model_copy(update={"finished": progress.done()})))
