"""The steps of an attempt, in their order. Every rank runs each one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.spec.judge_roles import ONLINE_JUDGE
from dpojob_api.status.failures import CARRY_ON, JobError, Reason
from dpojob_api.status.status import Activity
from dpojob_trainer.algorithms.base import Algorithm
from dpojob_trainer.algorithms.offline import OfflineAlgorithm
from dpojob_trainer.algorithms.online.algorithm import OnlineAlgorithm
from dpojob_trainer.algorithms.online.distributed_judge import DistributedJudge
from dpojob_trainer.algorithms.online.generator import RolloutGenerator
from dpojob_trainer.algorithms.online.judges import make_judge
from dpojob_trainer.checkpoints.continuity import conditions_of, keep_held_out_unseen
from dpojob_trainer.checkpoints.manager import CheckpointManager
from dpojob_trainer.checkpoints.resume_from import Parent, open_parent
from dpojob_trainer.checkpoints.room import Room
from dpojob_trainer.checkpoints.state import TrainingState
from dpojob_trainer.checkpoints.store import Store, Stored
from dpojob_trainer.data.dataset import Dataset, load_dataset
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.prompts import load_prompts
from dpojob_trainer.data.schedule import Schedule
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.exports import keep_edits
from dpojob_trainer.destination.identity import Export, Run, check_models_unchanged
from dpojob_trainer.destination.space import check_free_space
from dpojob_trainer.distributed.context import RankContext
from dpojob_trainer.distributed.coordinator import Coordinator
from dpojob_trainer.distributed.device import Device
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.engine.optimizer import compile_optimizer
from dpojob_trainer.engine.recompute import Recomputation
from dpojob_trainer.evaluation.answers import Answerer
from dpojob_trainer.evaluation.sample import take_sample
from dpojob_trainer.evaluation.win_rate import WinRate
from dpojob_trainer.export.check import ExportCheck, pairs_to_check
from dpojob_trainer.export.exporter import Exporter
from dpojob_trainer.export.model_card import model_card
from dpojob_trainer.logprobs.choice import choose_computer
from dpojob_trainer.logprobs.obstacles import check_rows_can_be_shared
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.model.frozen_head import check_can_stop
from dpojob_trainer.model.lisa import Layers
from dpojob_trainer.model.load import check_tokens
from dpojob_trainer.model.loader import REFERENCE, ModelLoader
from dpojob_trainer.model.policy import Policy, load_policy
from dpojob_trainer.model.source import Sources
from dpojob_trainer.objectives.base import Objective
from dpojob_trainer.objectives.choice import choose_objective
from dpojob_trainer.preflight import rehearsal
from dpojob_trainer.reference.ema import EmaReference
from dpojob_trainer.reference.logps_cache import RefLogpsCache
from dpojob_trainer.reference.model import ReferenceModel
from dpojob_trainer.reporting.progress import Progress
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.training.evaluations import Baseline, Evaluations
from dpojob_trainer.training.loop import Loop


@dataclass(frozen=True)
class Inputs:
    """What the job reads before any weight."""

    sources: Sources
    loader: ModelLoader
    data: Dataset[Any]
    objective: Objective
    parent: Parent | None
    """The checkpoint in `training.resumeFrom`, until the run has one of its own."""
    identity: Run
    """With the Hub commits of the model and the data. From `build_algorithm` on, `Store.run` is the current one."""


@dataclass(frozen=True)
class StartingPoint:
    """The run's steps, and the checkpoint that this attempt starts from, if there is one."""

    schedule: Schedule
    store: Store
    stored: Stored | None

    @property
    def step(self) -> int:
        return self.stored.manifest.state.step if self.stored else 0


@dataclass(frozen=True)
class TrainingModel:
    """The policy in its engine, with all that training changes."""

    policy: Policy
    runner: ModelRunner
    state: TrainingState


def load_data(job: JobConfig, coordinator: Coordinator, identity: Run) -> Inputs:
    """Reads the model's config and tokenizer, then tokenizes the data and checks that the model can take it."""
    parent = None if identity.has_checkpoint else open_parent(job, identity)
    sources = Sources(job, coordinator, identity.commits | (parent.commits if parent else {}))
    loader = ModelLoader(job, sources)
    check_rows_can_be_shared(loader)
    conditions = conditions_of(parent.carried_on_by(job, identity) if parent else identity, loader.conditions)
    data: Dataset[Any] = (load_prompts if job.spec.online else load_dataset)(job, loader.tokenizer, sources, conditions)
    check_tokens(loader.source, loader.config, data)
    objective = choose_objective(job.spec, data.summary)
    # Whether the data goes on in the parent's order is known only once its commit is pinned.
    identity = identity.model_copy(update={"commits": sources.commits})
    identity = parent.carried_on_by(job, identity) if parent else identity
    return Inputs(sources, loader, data, objective, parent, identity)


def resume(
    job: JobConfig, coordinator: Coordinator, device: Device, progress: Progress, inputs: Inputs, again: str | None
) -> tuple[Inputs, StartingPoint]:
    """Plans the steps, and finds and verifies the checkpoint to start from. `train` restores it.

    The inputs come back without any held-out rows that the checkpoint may have trained on.
    """
    data, store = inputs.data, Store(job, coordinator)
    schedule = Schedule(data.order, job.spec.training, job.resolved.epochs, inputs.identity.origin)
    if not (stored := store.newest(inputs.identity, progress, again)):
        schedule.check()
        stored = store.open_parent(inputs.parent) if inputs.parent else None
    identity, data = keep_held_out_unseen(job, inputs.identity, data, stored)
    if job.spec.output.best and not data.eval:
        message = "output.best has nothing to choose by, because no held-out row is left that has not trained."
        raise JobError(Reason.BAD_SPEC, f"{message} Give new rows in data.eval, in place of data.evalFraction.")
    progress.planned(data.counts, schedule.steps, coordinator.size, device.describe())
    progress.noted(data.summary.unused_columns, [*inputs.loader.notes(), *data.summary.notes])
    for doubt in data.summary.warnings:
        progress.warn(f"{doubt} {CARRY_ON}")
    return replace(inputs, identity=identity, data=data), StartingPoint(schedule, store, stored)


def build_algorithm(
    context: RankContext, inputs: Inputs, start: StartingPoint
) -> tuple[Algorithm, ReferenceModel | None]:
    """Opens the reference and the judge, writes `run.json`, and sets up offline or online training."""
    job, spec, precision = context.job, context.job.spec, context.device.precision
    sources, data, schedule, stored = inputs.sources, inputs.data, start.schedule, start.stored
    reference_model = ReferenceModel(context, sources, inputs.loader, data) if REFERENCE in spec.locations() else None
    judge = make_judge(context, ONLINE_JUDGE, sources) if spec.online else None

    # Every source has now pinned its commit.
    facts = {"commits": sources.commits, "has_checkpoint": bool(stored and stored.is_own), "finished": None}
    start.store.record(inputs.identity.model_copy(update=facts | {"collapse": None}))
    context.progress.starting_from(start.step, stored.location if stored else None)

    algorithm: Algorithm
    if spec.online and judge:
        never_generated = reference_model.never_generated if reference_model else frozenset()
        generator = RolloutGenerator(context, spec.online, inputs.loader.tokenizer, never_generated)
        distributed_judge = DistributedJudge(context, judge, schedule.steps)
        algorithm = OnlineAlgorithm(
            context, inputs.objective, data, schedule, generator, distributed_judge, reference_model
        )
    else:
        cache = RefLogpsCache(job, start.store.run, f"{data.summary.digest} in {precision}")
        algorithm = OfflineAlgorithm(context, inputs.objective, data, schedule, cache, reference_model)
    algorithm.setup(stored.resumption(precision) if stored else None)
    return algorithm, reference_model


def _start_engine(context: RankContext, policy: Policy, layers: Layers | None, step: int) -> Engine:
    engine = Engine(
        context.job, policy.base, policy.weights, context.deepspeed_config, context.device, context.budget.longest
    )
    engine.start([layers.lasting, layers.parameters(max(step, 1))] if layers else [list(policy.trainable.values())])
    engine.stay_gathered_if_there_is_room()
    return engine


def _make_runner(context: RankContext, engine: Engine, probe: Sequence[Example]) -> ModelRunner:
    spec, budget = context.job.spec, context.budget
    # A model that cannot recompute is an error only where the spec asks for it.
    offloads = bool(spec.training.offload_activations)
    is_possible = engine.model.supports_gradient_checkpointing or spec.training.gradient_checkpointing or offloads
    recomputes = bool(budget.gradient_checkpointing and is_possible)
    computer, why = choose_computer(engine, probe, context.dims, packing=spec.training.packing, recomputes=recomputes)
    context.progress.say(f"{engine.describe()}; {why}")
    if recomputes:
        recomputation = Recomputation(budget.kept_layers, offloads, engine.has_long_rows)
        context.progress.say(engine.recompute_activations(recomputation))
    return ModelRunner(engine, computer, budget.micro_batch_tokens, spec.loss.router_aux_weight)


def build_model(
    context: RankContext,
    inputs: Inputs,
    start: StartingPoint,
    algorithm: Algorithm,
    reference_model: ReferenceModel | None,
) -> TrainingModel:
    """Loads the policy with its starting weights, starts DeepSpeed on it, and binds the algorithm to it."""
    job, spec, coordinator, identity = context.job, context.job.spec, context.coordinator, start.store.run
    # TR-DPO's average starts from reference.source, unless a checkpoint holds the average already.
    averaged = reference_model if spec.sync and not start.stored else None
    if averaged:
        averaged.keep_weights()
    # If the weights have never fitted, a smaller micro-batch will not help. 0 tells the operator so.
    heartbeat.note(tokens=None if start.stored else 0)
    compile_optimizer(job)
    policy = load_policy(
        inputs.loader, context.deepspeed_config, context.device.dtype, identity.start_rounding, identity.lora_targets
    )
    if not start.stored:
        check_can_stop(inputs.loader, policy, inputs.data.train)
    first_ema = averaged.weights_for(policy) if averaged else {}
    layers = Layers(policy, spec.lisa, spec.training.seed) if spec.lisa else None
    coordinator.barrier()
    engine = _start_engine(context, policy, layers, start.step)
    coordinator.barrier()
    coordinator.run_on_leader(lambda: check_models_unchanged(job, identity))
    runner = _make_runner(context, engine, algorithm.largest.train)
    ema = EmaReference(engine, policy.trainable, first_ema) if spec.sync else None
    algorithm.bind(runner, policy, ema)
    return TrainingModel(policy, runner, TrainingState(engine, policy.trainable, layers, ema, algorithm))


def rehearse(
    context: RankContext, inputs: Inputs, start: StartingPoint, algorithm: Algorithm, model: TrainingModel
) -> tuple[Exporter, ExportCheck]:
    """Tries what could fail later, and records the starting model for the check of the export."""
    job, progress, schedule = context.job, context.progress, start.schedule
    progress.doing(Activity.REHEARSING)

    def card(part: str) -> str:
        return model_card(job, inputs.sources.commits, progress.status, part)

    exporter = Exporter(job, model.policy, inputs.loader, context.coordinator, card)
    checkpoint_bytes = model.state.size(schedule.steps) * (start.step < schedule.steps)
    if context.coordinator.rank == 0:
        check_free_space(job, exporter.size(), checkpoint_bytes, progress.warn)
    rehearsal.rehearse(
        context, model.runner, exporter, start.store, algorithm.largest, inputs.objective, checkpoint_bytes
    )
    # The exporter has now seen all that it takes from the source's files.
    context.coordinator.run_on_leader(lambda: check_models_unchanged(job, start.store.run))
    return exporter, ExportCheck(model.policy, exporter, model.runner, algorithm.rehearse(pairs_to_check(job.spec)))


def answer_first(
    context: RankContext, inputs: Inputs, start: StartingPoint, model: TrainingModel, win_rate: WinRate | None
) -> Baseline:
    """Has the starting model answer the prompts of the checks. Every attempt does, so no checkpoint need hold that."""
    loader = inputs.loader
    sample = take_sample(context.job.spec, inputs.data, loader.conditions.context)
    answerer = Answerer(context, sample, loader.tokenizer, model.runner, model.policy.trainable)
    answers = answerer.answer_first()
    # Once there are steps to lose, a judge that is down only costs the win rate.
    if win_rate and not start.store.run.has_checkpoint:
        win_rate.rehearse([original.prompt for original in sample.prompts], answers.completions)
    return Baseline(answerer, answers, win_rate, loader.tokenizer)


@contextmanager
def _advising_on_divergence(store: Store, state: TrainingState) -> Iterator[None]:
    """Adds, to the error for a result that is not finite, which checkpoint to carry on from."""
    try:
        yield
    except JobError as error:
        if error.failure.reason != Reason.NON_FINITE_LOSS:
            raise
        raise JobError(Reason.NON_FINITE_LOSS, f"{error} {store.way_back(state.step)}") from None


def train(
    context: RankContext,
    inputs: Inputs,
    start: StartingPoint,
    model: TrainingModel,
    check: ExportCheck,
    baseline: Baseline,
    room: Room,
) -> None:
    """Restores the checkpoint, if there is one, runs the steps that are left, and leaves the weights to export."""
    store, state = start.store, model.state
    if start.stored:
        context.progress.doing(Activity.LOADING)
        state.restore(start.stored)
        context.coordinator.barrier()
        if store.run.origin and not start.stored.is_own:
            origin = store.run.origin.model_copy(update={"weights": check.digest_of_weights()})
            store.record(store.run.model_copy(update={"origin": origin}))
    checkpoints = CheckpointManager(context, store, state, room)
    evaluations = Evaluations(context, inputs.data, start.schedule, state, store, checkpoints, baseline)
    with _advising_on_divergence(store, state):
        Loop(context, model.runner, state.algorithm, start.schedule, state, checkpoints, evaluations).run()
    evaluations.take_the_best()


def export(
    context: RankContext, start: StartingPoint, model: TrainingModel, exporter: Exporter, check: ExportCheck
) -> Run:
    """Writes and checks `model/` and `adapter/`. Returns the run's record with that export in it."""
    job, progress, run = context.job, context.progress, start.store.run
    with _advising_on_divergence(start.store, model.state):
        progress.doing(Activity.EXPORTING)
        check.before_export(run.origin.weights if run.origin else None)
        for copy in context.coordinator.run_on_leader(lambda: keep_edits(job, run.export) if run.export else []):
            progress.say(f"A file of the last export may have been edited, and is kept as {job.place(copy)}")
        checksums = exporter.export(
            claim.destination(job), lambda: check.before_publishing(progress, job.spec.loss.beta)
        )
    exported = Export(dtype=job.spec.output.dtype, held_out=run.held_out, checksums=checksums)
    return run.model_copy(update={"export": exported})
