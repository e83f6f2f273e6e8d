"""`dpojob evaluate`: a job's evaluation of any model, with no training.

The job's own supervisors and ranks run it, on a temporary destination. The results are read from there.
"""

import argparse
import contextlib
import math
import shutil
import sys
import tempfile
from pathlib import Path

from dpojob_api.lifecycle.job_config import EvaluationRequest
from dpojob_api.reports.evaluate import EvaluateReport
from dpojob_api.spec.locations import hub_id_of
from dpojob_api.spec.manifest import ManifestError
from dpojob_api.spec.policy import RunPolicy
from dpojob_api.spec.resolved import resolve
from dpojob_api.spec.resource import DPOJob
from dpojob_api.spec.spec import Model, Spec
from dpojob_api.spec.workers import Workers
from dpojob_api.status.failures import JobError, Reason
from dpojob_api.status.status import AnswerMetrics
from dpojob_cli.assignments import load_job
from dpojob_cli.evaluate_text import describe, notes_on
from dpojob_cli.gpus import count_gpus
from dpojob_cli.run import Attempts, adopt_store_settings, has_trainer_extra
from dpojob_cli.terminal import note, show, show_json
from dpojob_cli.volumes import require_volumes, with_config_map
from dpojob_trainer.reporting.records import ANSWERS_FILE, EVALUATION_FILE

_PAGE = "report.html"
# With the last two, `dpojob report` can compare one evaluation with another.
_FILES = ("metrics.jsonl", ANSWERS_FILE, EVALUATION_FILE, "completions.jsonl", _PAGE, "run.json", "status.json")


def _request(spec: Spec, base: Path, model: str | None) -> EvaluationRequest:
    destination = spec.output.destination
    if model is None:
        # A quantized job may have no room for its merged model.
        export = resolve(spec).exports[-1 if spec.model.quantization else 0]
        folder = destination.rstrip("/") if "://" in destination else base / Path(destination).expanduser()
        return EvaluationRequest(model=f"{folder}/{export}", export=export, destination=destination)
    if not model or not all(rule.holds(Model.model_construct(source=model)) for rule in Model.rules):
        raise JobError(Reason.BAD_SPEC, "--model must be a folder, a Hub id, pvc://CLAIM/PATH or s3://BUCKET/KEY.")
    path = Path(model).expanduser()
    is_path = "://" not in model and (path.exists() or not hub_id_of(model))
    return EvaluationRequest(model=str(path.absolute()) if is_path else model, destination=destination)


def _workers_here(workers: Workers) -> Workers:
    """The job's workers or, if this machine has fewer GPUs, one pod with those that it has."""
    wanted = workers.replicas * workers.gpus_per_replica
    if not wanted or (gpus := count_gpus()) >= wanted:
        return workers
    note(f"This machine has {gpus} of the job's {wanted} GPUs, so it evaluates on {'those' if gpus else 'its CPU'}.")
    return workers.model_copy(update={"replicas": 1, "gpus_per_replica": gpus, "processes_per_replica": None})


def _writing_only_to(folder: str, spec: Spec) -> Spec:
    """The spec without its destination, its trackers and its upload, and with no wait for a checkpoint on Ctrl-C."""
    workers = _workers_here(spec.workers)
    # What divides the job's own size also divides the model's heads.
    sharing = math.gcd(spec.training.ranks_for_a_row, workers.ranks)
    if sharing < spec.training.ranks_for_a_row:
        note(f"It takes sequenceParallel {sharing} here, so each rank needs more memory for a long pair.")
    changes = {
        "output": spec.output.model_copy(update={"destination": folder, "hub": None}),
        "training": spec.training.model_copy(update={"report_to": None, "sequence_parallel": sharing}),
        "timeouts": spec.timeouts.model_copy(update={"shutdown_seconds": 1}),
        "run_policy": RunPolicy().model_copy(update={"max_restarts": spec.run_policy.max_restarts}),
        "workers": workers,
    }
    return spec.model_copy(update=changes)


def _prepare(to: Path) -> None:
    if taken := [to / name for name in _FILES if (to / name).exists()]:
        raise JobError(Reason.DESTINATION_IN_USE, f"{taken[0]} already exists. Move it away, or give another --to.")
    to.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=to).close()


def _results(folder: Path, spec: Spec, model: str, to: Path | None) -> EvaluateReport:
    """Reads what the ranks have left in `folder`, and keeps it in `to`."""
    # These need the trainer extra, whose absence has a message of its own.
    from dpojob_trainer.reporting.page import html, stored_run
    from dpojob_trainer.storage.locate import read_only_folder_at

    run = stored_run.read(read_only_folder_at(str(folder), spec.timeouts.stall_seconds), model)
    answers = run.training.answer_metrics or AnswerMetrics()
    report: EvaluateReport = {"model": model, "collapsed": bool(answers.collapse), "heldOut": run.held_out}
    if metrics := run.training.eval_metrics:
        report["evalMetrics"], report["startEvalMetrics"] = metrics.to_json(), run.evaluations[0].to_json()
    report["answerMetrics"] = answers.to_json()
    report["notes"] = notes_on(spec, run.held_out, report.get("evalMetrics", {}))
    report["warnings"] = run.training.warnings or []
    if to:
        (folder / _PAGE).write_text(html.page([run]), encoding="utf-8")
        for name in _FILES:
            if (folder / name).exists():
                shutil.copyfile(folder / name, to / name)
        report["report"] = str(to / _PAGE)
    return report


def _evaluate(job: DPOJob, base: Path, volumes: dict[str, str], model: str | None, to: Path | None) -> EvaluateReport:
    request = _request(job.spec, base, model)
    require_volumes([*job.spec.locations().values(), request.model], volumes)
    if to:
        _prepare(to)
    adopt_store_settings(job.spec)
    with tempfile.TemporaryDirectory(prefix="dpojob-") as folder, contextlib.redirect_stdout(sys.stderr):
        here = job.model_copy(update={"spec": _writing_only_to(folder, job.spec)})
        history = Attempts(here, base, volumes, request).run()
        if history.failed and (failure := history.last_failure):
            is_stop = failure.reason == Reason.PREEMPTED
            raise JobError(Reason(failure.reason), "The evaluation was told to stop." if is_stop else failure.message)
        return _results(Path(folder), job.spec, request.model, to)


def _refusal(reason: str, message: str, *, as_json: bool) -> int:
    if as_json:
        show_json(EvaluateReport(error={"reason": reason, "message": message}))
    note(f"No evaluation ({reason}): {message}")
    return 2 if reason == Reason.BAD_SPEC else 1


def evaluate(options: argparse.Namespace) -> int:
    if not has_trainer_extra():
        note('dpojob evaluate needs the trainer extra. In a checkout: pip install ".[trainer]"')
        return 1
    file, to = options.file, options.to and options.to.expanduser().absolute()
    try:
        job = load_job(file, options.set)
        with with_config_map(job.spec, file, dict(options.volume)) as volumes:
            report = _evaluate(job, file.absolute().parent, volumes, options.model, to)
    except ManifestError as error:
        return _refusal(Reason.BAD_SPEC, "\n".join(error.lines(file)), as_json=options.json)
    except JobError as error:
        return _refusal(error.failure.reason, error.failure.message, as_json=options.json)
    except OSError as error:
        remedy = "Check that you can write to --to, and to the temporary folder."
        return _refusal(Reason.STORAGE_ERROR, f"{error}. {remedy}", as_json=options.json)
    if options.json:
        show_json(report)
    else:
        show(describe(report, is_online=bool(job.spec.online)))
    return 1 if report["collapsed"] else 0
