"""One run, from top to bottom."""

from dpojob_api.handoff import Handoff
from dpojob_api.schema import Json
from dpojob_api.status import Activity
from dpojob_trainer.data.dataset import load_dataset
from dpojob_trainer.data.schedule import Schedule
from dpojob_trainer.device import join_process_group
from dpojob_trainer.engine import Engine
from dpojob_trainer.gang import Gang
from dpojob_trainer.lisa import Layers
from dpojob_trainer.loop import Loop
from dpojob_trainer.model.load import check_tokens
from dpojob_trainer.model.policy import Start
from dpojob_trainer.passes import Passes
from dpojob_trainer.progress import Progress
from dpojob_trainer.reference import Separate
from dpojob_trainer.rehearsal import rehearse
from dpojob_trainer.rounding import RoundingCheck, rounds
from dpojob_trainer.scoring.choice import choose_scorer
from dpojob_trainer.sharded.average import Average
from dpojob_trainer.sharded.export import Exporter
from dpojob_trainer.workdir import Workdir
from dpojob_trainer.zero_config import complete_config


def run(job: Handoff, zero_config: Json, gang: Gang, workdir: Workdir) -> None:
    spec = job.spec
    progress = Progress(job, workdir, speaks=gang.rank == 0)
    gang.join()
    device = join_process_group(job, gang)
    config = complete_config(zero_config, spec, device)

    # What is cheap and may be wrong comes first: the data is checked before any weight is fetched.
    start = Start(job, gang)
    data = load_dataset(job, start.tokenizer)
    check_tokens(start.source, start.config, data)
    separate = Separate(job, gang, start, data) if "reference.source" in spec.locations() else None
    schedule = Schedule(len(data.train), spec.training, job.resolved.epochs)
    progress.planned(data.counts, schedule.steps, gang.size, device.describe())

    scores = separate.score(config, device, data, schedule, progress) if separate and not spec.sync else None
    if separate and spec.sync:
        separate.keep_weights(config, device)

    policy = start.load(config, device.dtype)
    first_average = separate.weights_for(policy) if separate and spec.sync else {}
    layers = Layers(policy, spec.lisa, spec.training.seed) if spec.lisa else None
    engine = Engine(job, policy.base, policy.weights, config, device)
    engine.start([layers.lasting, layers.parameters(1)] if layers else [list(policy.trainable.values())])
    scorer, why = choose_scorer(engine, data.train, packing=spec.training.packing)
    progress.say(f"{engine.describe()}; {why}")
    if job.resolved.gradient_checkpointing:
        engine.recompute_activations()
    passes = Passes(engine, scorer, job.resolved.micro_batch_tokens, spec.loss.router_aux_weight)

    progress.doing(Activity.REHEARSING)
    exporter = Exporter(job, policy, start.tokenizer, gang)
    rehearse(passes, exporter, data, schedule.batch_size)
    rounding = RoundingCheck(passes, data, schedule) if rounds(policy, exporter) else None

    average = Average(engine, policy.trainable, first_average) if spec.sync else None
    loop = Loop(job, passes, data, schedule, progress, layers, average)
    loop.begin(scores)
    loop.run()

    progress.doing(Activity.EXPORTING)
    exporter.export()
    if rounding and (warning := rounding.warning(policy, exporter, spec.loss.beta)):
        progress.warn(warning)
    progress.done()
