"""Creates, observes and removes the objects of a DPOJob's attempts."""

from dpojob_api.lifecycle.changes import has_shape, is_short
from dpojob_api.lifecycle.history import Attempt, History, Waiting
from dpojob_api.lifecycle.job_config import JOB_FILE
from dpojob_api.schema import Json
from dpojob_api.spec.resource import DPOJob
from dpojob_api.status.failures import Failure, JobError, Reason
from dpojob_api.status.status import Phase, now
from dpojob_operator import older_jobs, pods
from dpojob_operator.attempt import Observed
from dpojob_operator.client import Client, Refused, collection
from dpojob_operator.names import ATTEMPT_LABEL, attempt_name, selector
from dpojob_operator.render.defaults import Defaults
from dpojob_operator.render.objects import render_objects
from dpojob_operator.warning_events import WarningEvents

_INVALID = (400, 413, 422)


def _refused(message: str) -> Waiting:
    return Waiting(phase=Phase.PENDING, reason=Reason.REJECTED, message=message)


class Children:
    """The Kubernetes objects that one DPOJob owns."""

    def __init__(self, client: Client, job: DPOJob, defaults: Defaults, warning_events: WarningEvents) -> None:
        self._client, self._job, self._defaults, self._warning_events = client, job, defaults, warning_events
        self._namespace = job.metadata.namespace or "default"
        self._jobs = collection("batch/v1", "Job", self._namespace)
        self._config_maps = collection("v1", "ConfigMap", self._namespace)

    def _is_ours(self, resource: Json) -> bool:
        return any(owner["uid"] == self._job.metadata.uid for owner in resource["metadata"].get("ownerReferences", ()))

    async def _labelled(self, path: str, more: dict[str, str] | None = None) -> list[Json]:
        labels = selector(self._job) | (more or {})
        return await self._client.items(path, labelSelector=",".join(f"{key}={value}" for key, value in labels.items()))

    async def _ensure(self, resource: Json) -> Json | None:
        """Creates the object unless it exists. Returns it only if it is new."""
        try:
            return await self._client.create(resource)
        except Refused as error:
            if error.code != 409:
                raise
            path = collection(resource["apiVersion"], resource["kind"], self._namespace)
            found = await self._client.get(f"{path}/{resource['metadata']['name']}")
            if found is None or not self._is_ours(found):
                raise Refused(409, f"{error}, and is not this DPOJob's. Delete it, or rename the DPOJob.") from None
            # A job can change its ServiceAccount while it is suspended.
            if resource["kind"] == "RoleBinding" and found["subjects"][0]["name"] != resource["subjects"][0]["name"]:
                await self._client.delete(f"{path}/{found['metadata']['name']}", found["metadata"]["uid"])
                return await self._client.create(resource)
            return None

    async def _is_valid_without_defaults(self, history: History) -> bool:
        """Whether the API server would accept the Job without the chart's trainer values.

        If so, the mistake is the administrator's. It can be mended, and must not fail every job for good.
        """
        bare = Defaults.model_validate({"uidFromPlatform": self._defaults.uid_from_platform})
        try:
            await self._client.create(render_objects(self._job, history, bare)[-1], dryRun="All")
        except Refused as error:
            return error.code not in _INVALID
        return True

    async def launch(self, history: History) -> Observed:
        """Creates the current attempt's objects."""
        try:
            resources = render_objects(self._job, history, self._defaults)
        except JobError as error:
            return Observed(failure=error.failure)
        for resource in resources:
            try:
                created = await self._ensure(resource)
            except Refused as error:
                message = f"The API server refused the {resource['kind']}: {error}"
                # An invalid object stays invalid. A refusal by a quota, a policy or a name in use is retryable.
                if error.code in _INVALID:
                    if resource["kind"] == "Job" and await self._is_valid_without_defaults(history):
                        return Observed(obstacle=_refused(f"{message} Mend the chart's trainer values."))
                    return Observed(failure=Failure(reason=Reason.REJECTED, message=message))
                return Observed(obstacle=_refused(message))
        return Observed(job=created) if created else await self.observe(history, may_launch=False)

    async def _warning_event(self, subject: Json, *, afresh: bool) -> str:
        uid = subject["metadata"]["uid"]
        if afresh and not self._warning_events.about(uid):
            events = collection("v1", "Event", self._namespace)
            for event in await self._client.items(events, fieldSelector=f"involvedObject.uid={uid},type=Warning"):
                self._warning_events.hear(event, expired=False)
        return self._warning_events.about(uid)

    async def _obstacle(self, job: Json, its_pods: list[Json], *, afresh: bool) -> Waiting | None:
        if len(its_pods) < self._job.spec.workers.replicas:
            text = await self._warning_event(job, afresh=afresh)
            return _refused(f"The API server refused a pod: {text.removeprefix('Error creating: ')}") if text else None
        pod = next((pod for pod in its_pods if pod["spec"].get("nodeName") and not pods.has_started(pod)), None)
        if pod and "not found" in (text := await self._warning_event(pod, afresh=afresh)):
            return pods.blocked(Phase.STARTING, Reason.MISSING_VOLUME, f"Pod {pod['metadata']['name']}: {text}")
        return None

    async def is_outdated(self, attempt: Attempt) -> bool:
        """Whether the spec has changed since the attempt began."""
        if not has_shape(self._job.spec, attempt.shape):
            return True
        if not is_short(attempt.shape):
            return False
        files = await self._client.get(f"{self._config_maps}/{attempt_name(self._job, attempt.number)}")
        job_file = files.get("data", {}).get(JOB_FILE, "") if files and self._is_ours(files) else ""
        return older_jobs.has_changed_since(job_file, self._job.spec)

    async def observe(self, history: History, *, may_launch: bool, is_first: bool = False) -> Observed:
        """Reads the attempt's Job and pods. With `may_launch`, creates them if the attempt has never had a Job."""
        all_pods = collection("v1", "Pod", self._namespace)
        if not history.is_attempting:
            return Observed(pods=await self._labelled(all_pods) if history.attempts and not history.end_time else [])
        attempt = history.attempt
        label = {ATTEMPT_LABEL: str(attempt.number)}
        # Pods first: the Job then shows whatever made its controller delete them.
        its_pods = await self._labelled(all_pods, label)
        job = await self._client.get(f"{self._jobs}/{attempt_name(self._job, attempt.number)}")
        if job is None or not self._is_ours(job) or job["metadata"].get("deletionTimestamp"):
            return await self.launch(history) if may_launch and not attempt.job_uid else Observed()
        if pods.condition(job, "Failed") and not all(map(pods.has_ended, its_pods)):
            # That pod ended between the two requests, and may hold the cause.
            its_pods = await self._labelled(all_pods, label)
        waits = not attempt.running_time and not job["spec"].get("suspend")
        # The watch of Events may be behind. That matters as the operator starts, and where the attempt is about to end.
        afresh = is_first or attempt.seconds_active(now()) >= self._job.spec.timeouts.startup_seconds
        return Observed(job, its_pods, await self._obstacle(job, its_pods, afresh=afresh) if waits else None)

    async def remove_all_but(self, attempts: set[int]) -> None:
        """Deletes the Jobs and ConfigMaps of all other attempts. That sends their pods SIGTERM."""
        kept = {attempt_name(self._job, number) for number in attempts}
        for job in filter(self._is_ours, await self._labelled(self._jobs)):
            if (name := job["metadata"]["name"]) not in kept and "deletionTimestamp" not in job["metadata"]:
                path = f"{self._config_maps}/{name}"
                if (files := await self._client.get(path)) and self._is_ours(files):
                    await self._client.delete(path, files["metadata"]["uid"])
                await self._client.delete(f"{self._jobs}/{name}", job["metadata"]["uid"])
