"""The prompts of an online run."""

from typing import Any

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.spec.spec import Spec
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.data.conditions import Conditions
from dpojob_trainer.data.dataset import Dataset, DataSources, load
from dpojob_trainer.data.example import Prompt
from dpojob_trainer.data.records import read_prompt


def refuse_answer_columns(spec: Spec) -> None:
    given = [name for columns in spec.data.columns_in_use() for name in columns.to_json()] if spec.online else []
    if unused := [name for name in given if name not in ("prompt", "input", "system")]:
        message = f"data.columns.{unused[0]} does nothing with online, where the model writes the answers. Remove it."
        raise JobError(Reason.BAD_SPEC, message)


def load_prompts(
    job: JobConfig, tokenizer: Any, sources: DataSources | None = None, conditions: Conditions | None = None
) -> Dataset[Prompt]:
    """Loads the prompts of an online run. Every rank calls it; a single process may omit `sources`."""
    assert job.spec.online
    refuse_answer_columns(job.spec)
    return load(job, tokenizer, sources, conditions or Conditions(), read_prompt)
