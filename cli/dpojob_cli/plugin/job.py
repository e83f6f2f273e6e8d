"""A DPOJob as the plugin reads it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

from pydantic import ValidationError

from dpojob_api.lifecycle.history import History
from dpojob_api.schema import Json, Record
from dpojob_api.status.status import Phase, Status, TrainingStatus
from dpojob_cli.plugin.cluster import Cluster, ClusterError, Outage
from dpojob_cli.terminal import note
from dpojob_operator.names import HISTORY_ANNOTATION

POLL_SECONDS = 1.0
_R = TypeVar("_R", bound=Record)
_T = TypeVar("_T")


def _readable_part(kind: type[_R], given: Json) -> _R:
    """The model, without any field that does not validate."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        bad = {mistake["loc"][0] for mistake in error.errors()}
        return kind.model_validate({key: value for key, value in given.items() if key not in bad})


@dataclass(frozen=True)
class Job:
    """One reading of a DPOJob."""

    metadata: Json
    spec: Json
    status: Status
    training: TrainingStatus
    history: History | None
    """None until the operator has seen the job."""

    @classmethod
    def of(cls, resource: Json) -> Self:
        """Reads a resource. Pods can write anything to the status, so the history decides how the job ended."""
        metadata, given = resource["metadata"], dict(resource.get("status") or {})
        training = _readable_part(TrainingStatus, given.pop("training", {}))
        status = _readable_part(Status, given)
        try:
            history = History.model_validate_json(metadata.get("annotations", {}).get(HISTORY_ANNOTATION, ""))
        except ValidationError:
            history = None
        if not history or history.uid != metadata["uid"]:
            return cls(metadata, resource["spec"], status, training, None)
        if history.end_time or status.phase in (None, Phase.SUCCEEDED, Phase.FAILED):
            status = history.status()
        return cls(metadata, resource["spec"], status, training, history)

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    @property
    def is_over(self) -> bool:
        return bool(self.history and self.history.end_time)

    @property
    def exit_code(self) -> int:
        return int(bool(self.history and self.history.failed))

    def again(self, cluster: Cluster) -> "Job":
        """Reads the same job again. Raises ClusterError if it has been deleted or replaced."""
        try:
            job = Job.of(patiently(lambda: cluster.job(self.name)))
            if job.metadata["uid"] == self.metadata["uid"]:
                return job
        except ClusterError as error:
            if error.code != 404:
                raise
        raise ClusterError(f'The DPOJob "{self.name}" has been deleted.')


def patiently(request: Callable[[], _T]) -> _T:
    """Retries a request for as long as the API server is out, because training goes on meanwhile."""
    complained = False
    while True:
        try:
            return request()
        except Outage as error:
            if not complained:
                note(f"{error}. Trying again.")
            complained = True
            time.sleep(POLL_SECONDS)
