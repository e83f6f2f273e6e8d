"""One attempt, from top to bottom."""

from collections.abc import Sequence
from typing import Any

from dpojob_api.handoff import Handoff
from dpojob_api.schema import Json
from dpojob_api.status import Activity
from dpojob_trainer import pulse
from dpojob_trainer.card import model_card
from dpojob_trainer.checkpoints.first_scores import FirstScores
from dpojob_trainer.checkpoints.keeper import Keeper
from dpojob_trainer.checkpoints.state import TrainingState
from dpojob_trainer.checkpoints.store import Store
from dpojob_trainer.data.dataset import Dataset, load_dataset
from dpojob_trainer.data.pair import Pair
from dpojob_trainer.data.prompts import load_prompts
from dpojob_trainer.data.schedule import Schedule
from dpojob_trainer.destination.identity import Run, current_run, write_run
from dpojob_trainer.destination.space import check_free_space
from dpojob_trainer.device import Device, join_process_group
from dpojob_trainer.engine import Engine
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
from dpojob_trainer.rounding import PAIRS, RoundingCheck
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


def _train(job: Handoff, zero_config: Json, gang: Gang, progress: Progress, identity: Run) -> Run:
    spec = job.spec
    device = join_process_group(job, gang)
    config = complete_config(zero_config, spec, device)

    # What is cheap and may be wrong comes first: the data is checked before any weight is fetched.
    sources = Sources(job, gang, identity.commits)
    start = Start(job, sources)
    data: Dataset[Any] = (load_prompts if spec.online else load_dataset)(job, start.tokenizer, sources)
    check_tokens(start.source, start.config, data)
    schedule = Schedule(len(data.train), spec.training, job.resolved.epochs)
    progress.planned(data.counts, schedule.steps, gang.size, device.describe())
    for doubt in data.summary.warnings:
        progress.warn(doubt)
    job = with_budget(job, sources, data, device, progress)
    separate = Separate(job, sources, start, data, config, device) if "reference.source" in spec.locations() else None
    judge = make_judge(job, spec.online.judge, sources, config, device) if spec.online else None

    # Every source has now pinned its commit.
    identity = identity.model_copy(update={"commits": sources.commits, "finished": None})
    gang.announce(lambda: write_run(job, identity))
    store = Store(job, gang, identity)
    stored = store.newest(progress)
    step = stored.manifest.state.step if stored else 0
    progress.starting_from(step, stored.folder.name if stored else None)

    feed: Feed
    if spec.online and judge:
        writer, panel = Writer(job, spec.online, start.tokenizer, gang), Panel(judge, gang, progress, schedule.steps)
        feed = OnlineFeed(job, data, schedule, writer, panel, separate, progress)
    else:
        first = FirstScores(job, identity, data.summary.digest)
        ahead = Lookahead(data, schedule, spec.sync.every_steps if spec.sync else None, first)
        feed = Offline(job, ahead, separate, progress)
    feed.prepare(stored.scores() if stored else None)
    if separate and spec.sync and not stored:
        separate.keep_weights()
    # No smaller micro-batch makes room for weights that have never fitted.
    pulse.note(tokens=None if stored else 0)
    compile_optimizer(job)
    policy = start.load(config, device.dtype)
    first_average = separate.weights_for(policy) if separate and spec.sync and not stored else {}
    layers = Layers(policy, spec.lisa, spec.training.seed) if spec.lisa else None
    gang.wait_for_all()
    engine = _start_engine(job, policy, layers, step, config, device)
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
    rounding = RoundingCheck(policy, exporter, passes, feed.rehearse(PAIRS))
    if stored:
        progress.doing(Activity.LOADING)
        state.restore(stored)
        gang.wait_for_all()

    Loop(job, passes, feed, schedule, progress, state, Keeper(job, gang, store, state, progress)).run()

    progress.doing(Activity.EXPORTING)
    engine.release()
    exporter.export()
    if warning := rounding.warning(spec.loss.beta):
        progress.warn(warning)
    return identity


def run(job: Handoff, zero_config: Json, gang: Gang, workdir: Workdir) -> None:
    progress = Progress(job, workdir, speaks=gang.rank == 0)
    gang.join()

    identity = Run.model_validate(gang.announce(lambda: current_run(job).to_json()))
    if identity.finished:
        progress.already_done(identity.finished)
    else:
        identity = _train(job, zero_config, gang, progress, identity)
        gang.announce(lambda: write_run(job, identity.model_copy(update={"finished": progress.done()})))
