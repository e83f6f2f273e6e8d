"""One attempt, from top to bottom."""

from collections.abc import Sequence
from typing import Any

from dpojob_api.failures import CARRY_ON, JobError, Reason
from dpojob_api.handoff import Handoff
from dpojob_api.schema import Json
from dpojob_api.status import Activity
from dpojob_trainer import pulse
from dpojob_trainer.card import model_card
from dpojob_trainer.checkpoints.first_scores import FirstScores
from dpojob_trainer.checkpoints.keeper import Keeper
from dpojob_trainer.checkpoints.origin import open_parent
from dpojob_trainer.checkpoints.state import TrainingState
from dpojob_trainer.checkpoints.store import Store
from dpojob_trainer.data.dataset import Dataset, load_dataset
from dpojob_trainer.data.pair import Pair
from dpojob_trainer.data.prompts import load_prompts
from dpojob_trainer.data.schedule import Schedule
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.exports import keep_edits, why_export_again
from dpojob_trainer.destination.identity import Export, Run, check_models_unchanged, current_run, write_run
from dpojob_trainer.destination.space import check_free_space
from dpojob_trainer.device import Device, join_process_group
from dpojob_trainer.engine import Engine
from dpojob_trainer.export.check import PAIRS, ExportCheck
from dpojob_trainer.feed import Feed
from dpojob_trainer.gang import Gang
from dpojob_trainer.lisa import Layers
from dpojob_trainer.loop import Loop
from dpojob_trainer.model.load import check_tokens
from dpojob_trainer.model.policy import Policy, Start
from dpojob_trainer.model.source import Sources
from dpojob_trainer.offline import Lookahead, Offline
from dpojob_trainer.online.feed import OnlineFeed
from dpojob_trainer.online.judges import make_judge
from dpojob_trainer.online.panel import Panel
from dpojob_trainer.online.writer import Writer
from dpojob_trainer.optimizer import compile_optimizer
from dpojob_trainer.passes import Passes
from dpojob_trainer.plan.budget import with_budget
from dpojob_trainer.progress import Progress
from dpojob_trainer.reference import Separate
from dpojob_trainer.rehearsal import rehearse
from dpojob_trainer.scoring.choice import choose_scorer
from dpojob_trainer.sharded.average import Average
from dpojob_trainer.sharded.export import Exporter
from dpojob_trainer.workdir import Workdir
from dpojob_trainer.zero_config import complete_config


def _start_engine(
    job: Handoff, policy: Policy, layers: Layers | None, step: int, config: Json, device: Device
) -> Engine:
    engine = Engine(job, policy.base, policy.weights, config, device)
    engine.start([layers.lasting, layers.parameters(max(step, 1))] if layers else [list(policy.trainable.values())])
    engine.stay_gathered_if_there_is_room()
    return engine


def _choose_passes(job: Handoff, engine: Engine, probe: Sequence[Pair], progress: Progress) -> Passes:
    scorer, why = choose_scorer(engine, probe, packing=job.spec.training.packing)
    progress.say(f"{engine.describe()}; {why}")
    # A model that cannot recompute is an error only where the spec asks for it.
    is_possible = engine.model.supports_gradient_checkpointing or job.spec.training.gradient_checkpointing
    if job.resolved.gradient_checkpointing and is_possible:
        engine.recompute_activations()
    return Passes(engine, scorer, job.resolved.micro_batch_tokens, job.spec.loss.router_aux_weight)


def _export(job: Handoff, exporter: Exporter, check: ExportCheck, run: Run, gang: Gang, progress: Progress) -> Export:
    progress.doing(Activity.EXPORTING)
    check.before_export(run.origin.weights if run.origin else None)
    for copy in gang.announce(lambda: keep_edits(job, run.export) if run.export else []):
        progress.say(f"A file of the last export may have been edited, and is kept as {job.place(copy)}")
    checksums = exporter.export(claim.destination(job), lambda: check.before_publishing(progress, job.spec.loss.beta))
    return Export(dtype=job.spec.output.dtype, held_out=run.held_out, checksums=checksums)


def _train(job: Handoff, zero_config: Json, gang: Gang, progress: Progress, identity: Run, again: str | None) -> Run:
    """`again` says why a run that had finished is exported again."""
    spec = job.spec
    device = join_process_group(job, gang)
    config = complete_config(zero_config, spec, device)
    parent = None if identity.has_checkpoint else open_parent(job, identity)

    # What is cheap and may be wrong comes first: the data is checked before any weight is fetched.
    sources = Sources(job, gang, identity.commits | (parent.commits if parent else {}))
    start = Start(job, sources)
    data: Dataset[Any] = (load_prompts if spec.online else load_dataset)(job, start.tokenizer, sources)
    check_tokens(start.source, start.config, data)
    identity = identity.model_copy(update={"commits": sources.commits})
    identity = parent.carried_on_by(identity) if parent else identity
    schedule = Schedule(len(data.train), spec.training, job.resolved.epochs, identity.origin)
    store = Store(job, gang)
    if not (stored := store.newest(identity, progress, again)):
        schedule.check()
        stored = store.open_parent(parent) if parent else None
    progress.planned(data.counts, schedule.steps, gang.size, device.describe())
    for doubt in data.summary.warnings:
        progress.warn(f"{doubt} {CARRY_ON}")
    job = with_budget(job, sources, data, device, progress)
    separate = Separate(job, sources, start, data, config, device) if "reference.source" in spec.locations() else None
    judge = make_judge(job, spec.online.judge, sources, config, device) if spec.online else None

    # Every source has now pinned its commit.
    facts = {"commits": sources.commits, "has_checkpoint": bool(stored and stored.is_own), "finished": None}
    store.record(identity := identity.model_copy(update=facts))
    step = stored.manifest.state.step if stored else 0
    progress.starting_from(step, stored.location if stored else None)

    feed: Feed
    if spec.online and judge:
        writer, panel = Writer(job, spec.online, start.tokenizer, gang), Panel(judge, gang, progress, schedule.steps)
        feed = OnlineFeed(job, data, schedule, writer, panel, separate, progress)
    else:
        first = FirstScores(job, identity, f"{data.summary.digest} in {device.precision}")
        ahead = Lookahead(data, schedule, spec.sync.every_steps if spec.sync else None, first)
        feed = Offline(job, ahead, separate, progress)
    feed.prepare(stored.resumption(device.precision) if stored else None)
    if separate and spec.sync and not stored:
        separate.keep_weights()
    # No smaller micro-batch makes room for weights that have never fitted.
    pulse.note(tokens=None if stored else 0)
    compile_optimizer(job)
    policy = start.load(config, device.dtype, identity.start_rounding)
    first_average = separate.weights_for(policy) if separate and spec.sync and not stored else {}
    layers = Layers(policy, spec.lisa, spec.training.seed) if spec.lisa else None
    gang.wait_for_all()
    engine = _start_engine(job, policy, layers, step, config, device)
    gang.wait_for_all()
    gang.announce(lambda: check_models_unchanged(job, identity))
    passes = _choose_passes(job, engine, feed.largest.train, progress)
    average = Average(engine, policy.trainable, first_average) if spec.sync else None
    feed.attach(passes, policy, average)
    state = TrainingState(engine, policy.trainable, layers, average, feed)

    progress.doing(Activity.REHEARSING)
    exporter = Exporter(
        job, policy, start.tokenizer, gang, lambda it: model_card(job, sources.commits, progress.status, it)
    )
    if gang.rank == 0:
        check_free_space(job, exporter.size(), state.size(schedule.steps) * (step < schedule.steps), progress.warn)
    rehearse(passes, exporter, store, feed.largest, schedule.batch_size)
    check = ExportCheck(policy, exporter, passes, feed.rehearse(PAIRS))
    if stored:
        progress.doing(Activity.LOADING)
        state.restore(stored)
        gang.wait_for_all()
        if identity.origin and not stored.is_own:
            origin = identity.origin.model_copy(update={"weights": check.digest_of_weights()})
            store.record(identity := identity.model_copy(update={"origin": origin}))

    try:
        Loop(job, passes, feed, schedule, progress, state, Keeper(job, gang, store, state, progress)).run()
        export = _export(job, exporter, check, identity, gang, progress)
    except JobError as error:
        if error.failure.reason != Reason.NON_FINITE_LOSS:
            raise
        raise JobError(Reason.NON_FINITE_LOSS, f"{error} {store.way_back(state.step)}") from None
    return store.run.model_copy(update={"export": export})


def run(job: Handoff, zero_config: Json, gang: Gang, workdir: Workdir) -> None:
    progress = Progress(job, workdir, speaks=gang.rank == 0)
    gang.join()

    identity = Run.model_validate(gang.announce(lambda: current_run(job).to_json()))
    again = gang.announce(lambda: why_export_again(job, identity)) if identity.finished else None
    if identity.finished and not again:
        progress.already_done(identity.finished)
        return
    if again:
        progress.say(f"This run has finished, and is exported again because {again}")
    trained = _train(job, zero_config, gang, progress, identity, again)
    gang.announce(lambda: write_run(job, trained.model_copy(update={"finished": progress.done()})))
