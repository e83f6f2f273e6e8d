"""Finds the model's folder, and downloads it from the Hub once for each pod."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError

from dpojob_api.failures import JobError, Reason
from dpojob_api.handoff import Handoff
from dpojob_api.locations import hub_id_of
from dpojob_trainer.diagnosis import diagnose
from dpojob_trainer.gang import Gang

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
_WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]


def hub_id(job: Handoff) -> str | None:
    source = job.spec.model.source
    return hub_id_of(source) if source.startswith("hf://") or not job.path(source).exists() else None


def _download_weights(name: str, commit: str, folder: Path) -> None:
    """Only the files that transformers will read: a repository often holds the weights in several formats."""
    for file in _WEIGHT_FILES:
        index = folder / f"{file}.index.json"
        shards = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {file}
        snapshot_download(name, revision=commit, allow_patterns=sorted(shards))
        if all((folder / shard).exists() for shard in shards):
            return


def _explain(name: str, error: Exception) -> Exception:
    if diagnose(error).reason == Reason.STORAGE_FULL:
        return error
    cause: BaseException | None = error
    while cause and not isinstance(cause, HfHubHTTPError | HFValidationError | RemoteEntryNotFoundError):
        cause = cause.__cause__
    status = getattr(getattr(cause, "response", None), "status_code", 400)
    if cause and status in (400, 401, 403, 404):
        return JobError(
            Reason.BAD_MODEL,
            f"model.source: {name} is not a folder, and the Hub has no such model or revision, or refuses it "
            f"(HTTP {status}). Check the name. For a private or gated model, set HF_TOKEN in workers.env.",
        )
    return JobError(
        Reason.DOWNLOAD_FAILED,
        f"model.source: {name} is not a folder, and cannot be downloaded from the Hub. Check the network, or put the "
        f"model on a volume. {' '.join(str(error).split())[:400]}",
    )


def _download(job: Handoff, gang: Gang, name: str, *, weights: bool) -> Path:
    def pin() -> str:
        return Path(hf_hub_download(name, "config.json", revision=job.spec.model.revision)).parent.name

    def download() -> str:
        folder = Path(snapshot_download(name, revision=commit, allow_patterns=_SMALL_FILES, ignore_patterns="*/*"))
        if weights:
            _download_weights(name, commit, folder)
        return str(folder)

    try:
        # Every pod takes the commit that rank 0 saw first, even if the branch moves meanwhile.
        commit = gang.share("commit", pin, leader=gang.rank == 0 and not weights)
        return Path(gang.share(f"model/{gang.node}", download, leader=gang.local_rank == 0))
    except Exception as error:
        raise (error if diagnose(error).is_echo else _explain(name, error)) from None


def fetch_model(job: Handoff, gang: Gang, *, weights: bool) -> Path:
    """The model's folder. Call it without `weights` first, for the config and the tokenizer."""
    model = job.spec.model
    if name := hub_id(job):
        return _download(job, gang, name, weights=weights)
    folder = job.path(model.source)
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.exists() else "does not exist"
        raise JobError(
            Reason.BAD_MODEL,
            f"model.source: {model.source} {problem} ({folder}). Give a model's folder, or a Hub id as OWNER/NAME.",
        )
    if model.revision:
        raise JobError(Reason.BAD_SPEC, f"model.revision applies only to the Hub, and {model.source} is a folder.")
    # Ranks arrive here at their own pace, and loading starts with a collective.
    gang.wait_for_all()
    return folder
