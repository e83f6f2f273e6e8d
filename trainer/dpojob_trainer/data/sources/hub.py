"""Datasets on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from dpojob_api.spec.data import DataFile
from dpojob_api.status.failures import DOWNLOAD_REMEDY, JobError, Reason
from dpojob_trainer.data.errors import bad_data
from dpojob_trainer.runtime.diagnosis import diagnose
from dpojob_trainer.storage.local_listing import is_hidden

_TIMEOUT_SECONDS = 60


def is_on_the_hub(spec: DataFile) -> bool:
    return spec.source.startswith("hf://")


class HubDataset:
    """Lists and downloads the files of an hf:// dataset."""

    def __init__(self, spec: DataFile) -> None:
        self._spec, self._id, self._api = spec, spec.source.removeprefix("hf://"), HfApi()

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Turns the Hub's errors into the job's."""
        try:
            yield
        except Exception as error:
            if diagnose(error).reason in (Reason.STORAGE_FULL, Reason.STORAGE_ERROR):
                raise
            responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
            status = next((response.status_code for response in responses if response is not None), None)
            if status in (400, 401, 403, 404):
                raise bad_data(
                    self._spec.source,
                    f"the Hub has no such dataset or revision, or refuses it (HTTP {status}). Check the name. "
                    "For a private or gated one, set HF_TOKEN in workers.env.",
                ) from None
            raise JobError(
                Reason.DOWNLOAD_FAILED,
                f"{self._spec.source} cannot be downloaded from the Hub. {DOWNLOAD_REMEDY} "
                f"{' '.join(str(error).split())[:400]}",
            ) from None

    def commit(self) -> str:
        """The commit that the spec's revision now stands for."""
        with self._asking():
            return str(self._api.dataset_info(self._id, revision=self._spec.revision, timeout=_TIMEOUT_SECONDS).sha)

    def names(self, commit: str) -> list[str]:
        with self._asking():
            files = self._api.dataset_info(self._id, revision=commit, timeout=_TIMEOUT_SECONDS).siblings
        return sorted(file.rfilename for file in files or () if not is_hidden(file.rfilename))

    def download(self, commit: str, name: str) -> Path:
        with self._asking():
            return Path(self._api.hf_hub_download(self._id, name, repo_type="dataset", revision=commit))
