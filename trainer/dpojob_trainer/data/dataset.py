"""The data of a run: prepared by one rank of each pod, and mapped by all."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.status.status import DataCounts
from dpojob_trainer.data.cache import cache_key, cached
from dpojob_trainer.data.conditions import Conditions
from dpojob_trainer.data.errors import bad_data
from dpojob_trainer.data.example import Example, Original
from dpojob_trainer.data.order import Order, Share
from dpojob_trainer.data.originals import Originals
from dpojob_trainer.data.prepare import SUMMARY, Summary, prepare
from dpojob_trainer.data.records import Records, read_example
from dpojob_trainer.data.sources.hub import HubDataset, is_on_the_hub
from dpojob_trainer.data.sources.origin import locate
from dpojob_trainer.data.traits import WithTraits, read_traits
from dpojob_trainer.runtime.ranks import Alone, Ranks
from dpojob_trainer.storage import digest

Item = TypeVar("Item")


class DataSources(Protocol):
    """What loading data needs of a run's `Sources`."""

    @property
    def coordinator(self) -> Ranks: ...

    @property
    def commits(self) -> dict[str, str]:
        """The Hub commit that the run has taken for each field of the spec. Loading adds those of the data."""


@dataclass(frozen=True)
class Dataset(Generic[Item]):
    """A run's training and held-out items, with their statistics."""

    train: Sequence[Item]
    eval: Sequence[Item]
    counts: DataCounts
    longest: int
    """The most tokens in a prompt and its answer."""
    highest_token: int
    summary: Summary
    train_originals: Sequence[Original]
    """For each item of `train`, the row that it came from."""
    eval_originals: Sequence[Original]
    order: Order


def _pin_commits(job: JobConfig, ranks: Ranks, commits: dict[str, str]) -> None:
    """Adds each Hub dataset to `commits`, so that all pods, attempts and splits read the same commit of it."""
    pinned: dict[tuple[str, str | None], str] = {}
    for field, spec in job.spec.data.files().items():
        if is_on_the_hub(spec):
            pin, name = HubDataset(job, spec).commit, f"{field}.source"
            commit = commits.get(name) or pinned.get((spec.source, spec.revision))
            commits[name] = pinned[spec.source, spec.revision] = commit or ranks.run_on_leader(pin)


def _split(folder: Path, part: str, read: Callable[[bytes], Item]) -> tuple[Sequence[Item], Sequence[Original]]:
    records, traits = Records(folder, part, read), read_traits(folder, part)
    return records if traits is None else WithTraits(records, traits), Originals(folder, part, records, traits)


def load(
    job: JobConfig, tokenizer: Any, sources: DataSources | None, conditions: Conditions, read: Callable[[bytes], Item]
) -> Dataset[Item]:
    """Prepares the data on one rank of each pod, unless it is cached, and maps it. `read` decodes a record."""
    ranks, commits = (sources.coordinator, sources.commits) if sources else (Alone(), {})
    _pin_commits(job, ranks, commits)
    # Pod 0's supervisor has hashed the files, to identify the run.
    digest.known.update(ranks.run_on_leader(digest.left_by_the_supervisor))

    def prepared() -> str:
        origins = [locate(job, field, commits.get(f"{field}.source")) for field in job.spec.data.files()]
        build = functools.partial(prepare, job.spec, tokenizer, conditions, origins)
        return str(cached(job.cache / "data", cache_key(job.spec, tokenizer, conditions, origins), build))

    folder = Path(ranks.run_on_leader(prepared, group=ranks.node))
    summary = Summary.model_validate_json((folder / SUMMARY).read_bytes())
    if len(set(ranks.gather(summary.digest))) > 1:
        names = ", ".join(file.source for file in job.spec.data.training_files().values())
        raise bad_data(names, "the pods have read different data. Leave it as it is during a job.")
    (train, of_train), (held_out, of_held_out) = (_split(folder, part, read) for part in ("train", "eval"))
    counts, traits = summary.counts, read_traits(folder, "train")
    shares = [Share(source.train, source.per_epoch) for source in counts.sources or ()]
    order = Order(shares or [Share(len(train), len(train))], None if traits is None else traits["tree"])
    return Dataset(
        train, held_out, counts, summary.longest, summary.highest_token, summary, of_train, of_held_out, order
    )


def load_dataset(
    job: JobConfig, tokenizer: Any, sources: DataSources | None = None, conditions: Conditions | None = None
) -> Dataset[Example]:
    """Loads the examples of an offline run. Every rank calls it; a single process may omit `sources`."""
    assert job.spec.online is None, "an online run has prompts"
    return load(job, tokenizer, sources, conditions or Conditions(), read_example)
