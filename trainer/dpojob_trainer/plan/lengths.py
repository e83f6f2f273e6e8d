"""The pairs that `dpojob plan` estimates from: the data's longest, or else the longest that the spec allows."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.spec.locations import claim_of, is_s3
from dpojob_api.status.failures import JobError
from dpojob_trainer.checkpoints.continuity import conditions_of, outlook
from dpojob_trainer.data.conditions import Conditions
from dpojob_trainer.data.dataset import Dataset, load_dataset
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.prompts import load_prompts
from dpojob_trainer.destination.fingerprint import identifying_locations
from dpojob_trainer.model.load import check_tokens
from dpojob_trainer.model.loader import ModelLoader
from dpojob_trainer.model.source import Sources
from dpojob_trainer.plan.budget import longest_pairs
from dpojob_trainer.plan.shapes import extremes, extremes_of_a_pair
from dpojob_trainer.plan.skeleton import Configs
from dpojob_trainer.runtime.diagnosis import diagnose
from dpojob_trainer.runtime.ranks import Alone

# More pairs than this in a step fill any micro-batch on any number of ranks.
_MOST_PAIRS = 2**16
_S3_KEYS = {"AWS_ACCESS_KEY_ID", "AWS_PROFILE"}


@dataclass(frozen=True)
class Lengths:
    """A step's worth of the longest pairs."""

    pairs: Sequence[Example]
    longest: int
    """The most tokens in a prompt and its answer."""
    all_prompt: Example | None = None
    """Without the data, the other shape that its pairs may have."""
    why_no_data: str | None = None


def _step_of(job: JobConfig, pair: Example) -> list[Example]:
    return [pair] * min(job.spec.training.global_batch_size, _MOST_PAIRS)


def allowed(job: JobConfig, configs: Configs, why_no_data: str) -> Lengths:
    """The two extremes that maxLength allows: pairs with the longest answers, and one with the longest prompt."""
    pair, all_prompt = extremes(job.spec, length := configs.most_tokens())
    return Lengths(_step_of(job, pair), length, all_prompt, why_no_data)


def asked_for(job: JobConfig, tokens: int) -> Lengths:
    """The two extremes for pairs with so many tokens in their prompt and answers."""
    pair, all_prompt = extremes_of_a_pair(job.spec, tokens)
    return Lengths(_step_of(job, pair), pair.length, all_prompt, "--pair-tokens takes its place.")


def _out_of_reach(job: JobConfig, fields: Iterable[str]) -> str | None:
    for field in fields:
        location = job.spec.locations()[field]
        if (claim := claim_of(location)) and claim not in job.volumes:
            return f"{field}: pvc://{claim} is not here. Add --volume {claim}=DIR."
        if is_s3(location) and not os.environ.keys() & _S3_KEYS:
            return f"{field}: this machine has no keys for it. Set {' or '.join(sorted(_S3_KEYS))}."
    return None


def _conditions(job: JobConfig, model: Conditions) -> Conditions:
    """Those of the run that the job would go on with. A plan may be made before its checkpoint exists."""
    if not _out_of_reach(job, identifying_locations(job)):
        with suppress(JobError, OSError):
            if ahead := outlook(job):
                return conditions_of(ahead.run, model)
    return model


def of_the_data(job: JobConfig, configs: Configs) -> Lengths:
    """The data's longest pairs or, where the data cannot be read or used, those that the spec allows."""
    if why := _out_of_reach(job, (f"{field}.source" for field in job.spec.data.files())):
        return allowed(job, configs, why)
    try:
        loader = ModelLoader(job, Sources(job, Alone(), {}))
        load = load_prompts if job.spec.online else load_dataset
        data: Dataset[Any] = load(job, loader.tokenizer, None, _conditions(job, loader.conditions))
        check_tokens(loader.source, loader.config, data)
    except (JobError, OSError) as error:
        return allowed(job, configs, diagnose(error).message)
    return Lengths(longest_pairs(job, data), data.longest)
