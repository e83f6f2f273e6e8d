"""One reconcile of one DPOJob. It is safe to run twice, or after a crash at any point."""

from dataclasses import dataclass, replace
from time import monotonic

from dpojob_api.lifecycle.history import History
from dpojob_api.lifecycle.restart import new_history
from dpojob_api.spec.manifest import ManifestError, parse
from dpojob_api.status.status import now
from dpojob_operator.announce import announce, headline
from dpojob_operator.children import Children
from dpojob_operator.client import Client, Refused
from dpojob_operator.decide import attempts_to_keep, decide
from dpojob_operator.history_store import HistoryStore, path_of
from dpojob_operator.metrics import Metrics
from dpojob_operator.reconcile_cache import ReconcileCache
from dpojob_operator.render.defaults import Defaults
from dpojob_operator.warning_events import WarningEvents
from dpojob_operator.work_queue import GiveWay


@dataclass(frozen=True)
class Reconciler:
    """Observes a job, decides, stores the decision, acts on it, and writes the status."""

    client: Client
    default_image: str
    defaults: Defaults
    cache: ReconcileCache
    warning_events: WarningEvents
    metrics: Metrics

    async def __call__(self, namespace: str, name: str, give_way: GiveWay) -> float | None:
        """Reconciles one job. Returns the seconds until it should run again, if it should."""
        # Nothing is missed: a replica that becomes the leader reconciles every job.
        if not self.client.may_write():
            return None
        start = monotonic()

        async def untimed() -> None:
            nonlocal start
            spent = monotonic() - start
            await give_way()
            start = monotonic() - spent

        try:
            with self.metrics.errors.count_exceptions():
                return await self._reconcile(namespace, name, untimed)
        finally:
            self.metrics.reconciles.observe(monotonic() - start)

    async def _note(self, store: HistoryStore, before: History | None, after: History) -> None:
        if after != before:
            await store.write_history(after)
            if before and before.is_attempting and not after.end_time and (failure := after.attempt.failure):
                self.metrics.restarts.labels(failure.reason).inc()

    async def _reconcile(self, namespace: str, name: str, give_way: GiveWay) -> float | None:
        try:
            resource = await self.client.get(path_of(namespace, name))
        except Refused as error:
            # Deleting a namespace also deletes the operator's rights in it.
            if error.code != 403 or (namespace, name) in self.cache:
                raise
            resource = None
        if resource is None or resource["metadata"].get("deletionTimestamp"):
            self.cache.pop((namespace, name), None)
            return None
        entry = self.cache[namespace, name]
        store = HistoryStore(self.client, resource, entry)
        await store.make_room()
        try:
            job = parse(resource | {"status": None})
        except ManifestError as error:
            message = f"The operator cannot read this DPOJob, and may be older than the CRD: {error}"
            await store.write_status(store.status | {"message": message})
            return None

        stored = store.history()
        history = stored or new_history(job.spec, now(), job.metadata.uid, self.default_image)
        children = Children(self.client, job, self.defaults, self.warning_events)
        outdated = history.is_attempting and await children.is_outdated(history.attempt)
        may_launch = not outdated and not job.spec.run_policy.suspend
        observed = await children.observe(history, may_launch=may_launch, is_first=entry.phase is None)
        observed = replace(
            observed, heartbeat=store.heartbeat(now()), is_outdated=outdated, default_image=self.default_image
        )
        decision = decide(job.spec, history, observed, now())
        if decision.expired:
            await self.client.delete(path_of(namespace, name), resource["metadata"]["uid"])
            return None

        # Store the decision before acting on it, so that a crash in between loses nothing.
        await self._note(store, stored, after := decision.history)
        if after.is_attempting and not history.is_attempting:
            decision = decide(job.spec, after, await children.launch(after), now())
            # Under load, create all pending Jobs first, and write statuses afterwards.
            await give_way()
            await self._note(store, after, after := decision.history)
        last = after.attempt if after.attempts else None
        if last and (last.abandoned or (last.number > 1 and not last.running_time)):
            await children.remove_all_but(attempts_to_keep(after))
        status, shown = after.status(decision.waiting, resource["metadata"]["generation"]), headline(store.status)
        entry.phase, entry.restarts = status.phase, after.restarts
        await store.write_status(status.to_json())
        if headline(store.status) != shown:
            await announce(self.client, job, store.status)
        return decision.requeue_after
