"""From a source in `spec.data` to files on this machine."""

import dataclasses
from dataclasses import dataclass, replace
from pathlib import Path

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.spec.data import EVAL_FIELD, DataFile
from dpojob_api.spec.locations import hub_id_of, is_s3
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.data.errors import bad_data
from dpojob_trainer.data.readers.files import reading
from dpojob_trainer.data.sources.hub import HubDataset, is_on_the_hub
from dpojob_trainer.data.sources.splits import Repository
from dpojob_trainer.storage.downloads import local_copy
from dpojob_trainer.storage.local_listing import is_about_the_data, is_data, list_files


@dataclass(frozen=True)
class Origin:
    """The local files of one data source."""

    source: str
    files: dict[str, Path]
    """In the order of reading, by the name that messages give each."""
    passed_over: list[str] = dataclasses.field(default_factory=list)
    field: str = dataclasses.field(default="data.train", compare=False)
    is_download: bool = dataclasses.field(default=False, compare=False)
    """Whether the files come from the Hub or a bucket. Their paths then hold the commit, or a digest of the ETags."""

    @property
    def is_eval(self) -> bool:
        return self.field == EVAL_FIELD


def _local(job: JobConfig, field: str, spec: DataFile) -> Origin:
    path = local_copy(job, spec.source)
    with reading(path, spec.source):
        listing = list_files(job, path)
        if listing and not listing.is_glob:
            folder = Repository(spec, field, listing.names, path.joinpath)
            files = {f"{spec.source.rstrip('/')}/{name}": path / name for name in folder.files()}
            return Origin(spec.source, files, folder.passed_over)
    if not (listing.names if listing else path.exists()):
        is_hub_like = hub_id_of(spec.source) and not is_data(spec.source)
        remedy = f"For a dataset on the Hub, write hf://{spec.source}." if is_hub_like else f"Check {field}.source."
        raise bad_data(spec.source, f"No such file or directory ({path}). {remedy}")
    if spec.split or spec.subset:
        unused = f"{field}.{'split' if spec.split else 'subset'}"
        raise JobError(Reason.BAD_SPEC, f"{unused} applies only to a folder or a Hub dataset. Remove it.")
    if listing is None:
        return Origin(spec.source, {spec.source: path})
    names = [name for name in listing.names if is_data(name)] or listing.names
    others = sorted(name for name in set(listing.names) - set(names) if not is_about_the_data(name))
    return Origin(spec.source, {f"{name} of {spec.source}": listing.root / name for name in names}, others)


def _on_the_hub(job: JobConfig, field: str, spec: DataFile, commit: str | None) -> Origin:
    hub = HubDataset(job, spec)
    pinned = commit or hub.commit()
    names = Repository(spec, field, hub.names(pinned), lambda name: hub.download(pinned, [name]) / name).files()
    folder = hub.download(pinned, names)
    return Origin(spec.source, {f"{spec.source}/{name}": folder / name for name in names})


def locate(job: JobConfig, field: str, commit: str | None = None) -> Origin:
    """Finds the files of the source in that field. `commit` pins a dataset on the Hub.

    It may download, so only one rank of each pod calls it.
    """
    spec = job.spec.data.files()[field]
    origin = _on_the_hub(job, field, spec, commit) if is_on_the_hub(spec) else _local(job, field, spec)
    return replace(origin, field=field, is_download=is_on_the_hub(spec) or is_s3(spec.source))
