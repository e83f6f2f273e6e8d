"""`dpojob plan`: whether a job fits, from its model's config and the lengths of its data."""

import contextlib
import importlib
import sys
from pathlib import Path

from dpojob_api.reports.plan import PlanReport
from dpojob_api.spec.judge_roles import REWARD_MODELS
from dpojob_api.spec.locations import claim_of
from dpojob_api.spec.manifest import ManifestError
from dpojob_api.spec.resource import DPOJob
from dpojob_api.status.failures import JobError, Reason
from dpojob_cli.plan_text import describe
from dpojob_cli.run import has_trainer_extra
from dpojob_cli.terminal import note, show, show_json
from dpojob_cli.validate import in_this_process
from dpojob_trainer.runtime.libraries import loading_libraries

_MODELS = ("model.source", "model.adapter", "model.chatTemplateFrom", "reference.source", *REWARD_MODELS)


def plan(
    job: DPOJob, file: Path, volumes: dict[str, str], gpu_memory: int | None, pair_tokens: int | None, *, as_json: bool
) -> int:
    claims = {
        claim for field, location in job.spec.locations().items() if field in _MODELS and (claim := claim_of(location))
    }
    if missing := sorted(claims - volumes.keys()):
        raise ManifestError(
            "\n".join(f"pvc://{claim} needs a folder here: add --volume {claim}=DIR" for claim in missing)
        )
    if gpu_memory and not job.spec.workers.gpus_per_replica:
        raise ManifestError("--gpu-memory does not apply, because spec.workers.gpusPerReplica is 0.")
    if not has_trainer_extra():
        note('dpojob plan needs the trainer extra. In a checkout: pip install ".[trainer]"')
        return 1
    job_config = in_this_process(job, file.absolute().parent, volumes)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            # By name, because the command line must load without torch.
            with loading_libraries():
                planner = importlib.import_module("dpojob_trainer.plan.report")
            report: PlanReport = planner.report(job_config, gpu_memory, reads_data=True, tokens=pair_tokens)
    except JobError as error:
        note(f"No plan ({error.failure.reason}): {error.failure.message}")
        return 2 if error.failure.reason == Reason.BAD_SPEC else 1
    if as_json:
        show_json(report)
    else:
        show(describe(report))
    return 3 if report["job"]["fits"] is False or not report["job"]["fitsOnHost"] else 0
