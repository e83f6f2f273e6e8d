"""Creates, observes and stops the objects of a DPOJob's current attempt."""

from dpojob_api.failures import Failure, JobError, Reason
from dpojob_api.history import History
from dpojob_api.resource import DPOJob
from dpojob_api.schema import Json
from dpojob_operator.client import Client, Refused, collection
from dpojob_operator.decide import Observed
from dpojob_operator.names import ATTEMPT_LABEL, attempt_name, selector
from dpojob_operator.render.objects import render_objects


class Children:
    def __init__(self, client: Client, job: DPOJob, history: History) -> None:
        self._client, self._job, self._history = client, job, history
        self._namespace, self._attempt = job.metadata.namespace or "default", len(history.attempts)
        self._job_path = f"{collection('batch/v1', 'Job', self._namespace)}/{attempt_name(job, self._attempt)}"

    def _is_ours(self, resource: Json) -> bool:
        return any(it["uid"] == self._job.metadata.uid for it in resource["metadata"].get("ownerReferences", ()))

    async def _read_job(self) -> Json | None:
        found = await self._client.get(self._job_path)
        return found if found and self._is_ours(found) and not found["metadata"].get("deletionTimestamp") else None

    async def _ensure(self, resource: Json) -> Json:
        try:
            return await self._client.create(resource)
        except Refused as error:
            if error.code != 409:
                raise
            path = collection(resource["apiVersion"], resource["kind"], self._namespace)
            found = await self._client.get(f"{path}/{resource['metadata']['name']}")
            if found is None or not self._is_ours(found):
                raise Refused(409, f"{error}, and is not this DPOJob's. Delete it, or rename the DPOJob.") from None
            return found

    async def _launch(self) -> Observed:
        try:
            resources = render_objects(self._job, self._history.resolved, self._attempt)
        except JobError as error:
            return Observed(failure=error.failure)
        for resource in resources:
            try:
                created = await self._ensure(resource)
            except Refused as error:
                message = f"The API server refused the {resource['kind']}: {error}"
                # The spec cannot change, so what is invalid stays so. A quota, a policy or a clash can pass.
                if error.code in (400, 413, 422):
                    return Observed(failure=Failure(reason=Reason.REJECTED, message=message))
                return Observed(refusal=message)
        return Observed(job=created)

    async def _pod_refusal(self, job: Json) -> str | None:
        """The Job controller reports a refused pod only in an Event."""
        about = f"involvedObject.uid={job['metadata']['uid']},reason=FailedCreate"
        events = await self._client.items(collection("v1", "Event", self._namespace), fieldSelector=about)
        latest = max(events, key=lambda it: it.get("lastTimestamp") or "", default=None)
        if latest is None:
            return None
        return f"The API server refused a pod: {latest['message'].removeprefix('Error creating: ')}"

    async def observe(self) -> Observed:
        """Creates the attempt's objects first, unless it has had a Job."""
        attempt, job = self._history.attempt, await self._read_job()
        if job is None:
            return Observed() if attempt.job_uid else await self._launch()
        labels = selector(self._job) | {ATTEMPT_LABEL: str(self._attempt)}
        pods = await self._client.items(
            collection("v1", "Pod", self._namespace), labelSelector=",".join(f"{k}={v}" for k, v in labels.items())
        )
        short = len(pods) < self._job.spec.workers.replicas and not attempt.running_time
        return Observed(job, pods, await self._pod_refusal(job) if short else None)

    async def stop(self) -> None:
        if job := await self._read_job():
            await self._client.delete(self._job_path, job["metadata"]["uid"])
