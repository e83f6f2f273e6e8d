"""One run, from top to bottom."""

from dpojob_api.handoff import Handoff
from dpojob_api.schema import Json
from dpojob_api.status import Activity
from dpojob_trainer.data.dataset import load_dataset
from dpojob_trainer.data.schedule import Schedule
from dpojob_trainer.device import join_process_group
from dpojob_trainer.engine import Engine, complete_config
from dpojob_trainer.gang import Gang
from dpojob_trainer.loop import Loop
from dpojob_trainer.model.load import check_positions, load_config, load_model, load_tokenizer
from dpojob_trainer.model.source import fetch_model
from dpojob_trainer.progress import Progress
from dpojob_trainer.scoring.choice import choose_scorer
from dpojob_trainer.sharded.export import export
from dpojob_trainer.workdir import Workdir


def run(job: Handoff, zero_config: Json, gang: Gang, workdir: Workdir) -> None:
    spec = job.spec
    progress = Progress(job, workdir, speaks=gang.rank == 0)
    gang.join()
    device = join_process_group(job, gang)
    config = complete_config(zero_config, spec, device)

    # What is cheap and may be wrong comes first: the data is checked before any weight is fetched.
    folder = fetch_model(job, gang, weights=False)
    model_config = load_config(folder, spec.model)
    tokenizer = load_tokenizer(folder, spec.model)
    data = load_dataset(job, tokenizer)
    check_positions(model_config, max(pair.length for pair in (*data.train, *data.eval)))
    schedule = Schedule(len(data.train), spec.training, job.resolved.epochs)
    progress.planned(data.counts, schedule.steps, gang.size, device.describe())

    fetch_model(job, gang, weights=True)
    model = load_model(job, folder, model_config, config, device.dtype)
    engine = Engine(job, model, config, device, schedule.steps)
    scorer, why = choose_scorer(engine, data.train, packing=spec.training.packing)
    progress.say(f"{engine.describe()}; {why}")
    if job.resolved.gradient_checkpointing:
        engine.recompute_activations()

    Loop(job, engine, scorer, data, schedule, progress).run()

    progress.doing(Activity.EXPORTING)
    engine.release()
    export(job, model, tokenizer, device.dtype, writes=gang.rank == 0)
    gang.wait_for_all()
    progress.done()
