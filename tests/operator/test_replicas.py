"""Two operators never both act. The API server's audit log says who wrote what, and who held the Lease then."""

import asyncio
import signal

import pytest
from kubernetes.aio import client, config

from dpojob_operator.client import Client, NotLeading, Refused
from dpojob_operator.history_store import HistoryStore, path_of
from dpojob_operator.lease import Lease
from dpojob_operator.reconcile_cache import Entry
from tests.support import kubelet
from tests.support.kube.audit import is_write, resource
from tests.support.manifests import manifest
from tests.support.operator_process import Operator
from tests.support.waiting import eventually


def writers(entries):
    """The tokens that wrote, each of which must have been the last to take or renew the Lease."""
    holder, found = None, set()
    for entry in sorted(filter(is_write, entries), key=lambda request: request["requestReceivedTimestamp"]):
        (token,) = entry["user"]["extra"]["authentication.kubernetes.io/credential-id"]
        if resource(entry) != "leases":
            assert token == holder, entry
            found.add(token)
        elif entry["responseStatus"]["code"] < 300:
            holder = token
    return found


def test_standby_takes_over_from_a_frozen_and_from_a_killed_leader(kube, plane, operator):
    def served(name):
        kube.apply(manifest(name))
        kube.await_phase(name, "Pending", 120)

    replicas = [Operator(plane, name) for name in ("first", "second")]
    operator.kill()
    kube("delete", "lease", "dpojob-operator", "--namespace=dpojob", "--ignore-not-found")
    mark = plane.audit.mark()
    try:
        for replica in replicas:
            replica.start(lease_seconds=9)
        served("calm")
        # A request that has passed the lease's check would still go out on waking.
        eventually(lambda: kube.events("calm"))
        eventually(lambda: all(replica.metric("dpojob_leader") is not None for replica in replicas))
        frozen = eventually(lambda: next((replica for replica in replicas if replica.metric("dpojob_leader")), None))
        (other,) = set(replicas) - {frozen}

        frozen.process.send_signal(signal.SIGSTOP)
        served("unseen")
        # It wakes to find this waiting in its watches, with the other replica unable to get there first.
        other.process.send_signal(signal.SIGSTOP)
        kube.apply(manifest("contested"))
        frozen.process.send_signal(signal.SIGCONT)
        other.process.send_signal(signal.SIGCONT)
        kube.await_phase("contested", "Pending", 120)
        eventually(
            lambda: (
                sorted(replica.metric("dpojob_jobs", phase="Pending") is None for replica in replicas) == [False, True]
            )
        )

        other.process.kill()
        served("last")
        assert len(writers(plane.audit.since(mark))) == 2
        assert [job["metadata"]["name"] for job in kube.get("jobs")["items"]] == [
            f"{name}-1" for name in ("calm", "contested", "last", "unseen")
        ]
    finally:
        for replica in replicas:
            replica.kill()
        kube("delete", "lease", "dpojob-operator", "--namespace=dpojob")
        operator.start()


def connected(kube, work):
    async def run():
        connection = client.Configuration()
        await config.load_kube_config(str(kube.kubeconfig), client_configuration=connection)
        async with client.ApiClient(connection) as api:
            await work(api)

    asyncio.run(run())


def test_deleted_lease_stays_its_holders_and_a_released_one_is_free_at_once(kube):
    async def work(api):
        first, second = (Lease(Client(api), kube.namespace, "lease", identity, 3600) for identity in "ab")

        async def holders(*contenders):
            for lease in contenders:
                await lease.renew(lambda: None)
            return first.is_held(), second.is_held()

        assert await holders(first, second) == (True, False)
        kube("delete", "lease", "lease")
        assert await holders(second, first, second) == (True, False)
        await first.release()
        assert await holders(second, first) == (False, True)
        with pytest.raises(NotLeading):
            await Client(api, first.is_held).patch(f"/api/v1/namespaces/{kube.namespace}", {})

    connected(kube, work)


def test_history_that_was_read_before_a_takeover_cannot_be_written_after_it(kube):
    async def work(api):
        stale = HistoryStore(Client(api), await Client(api).get(path_of(kube.namespace, "job")), Entry())
        kubelet.start_all(kube, "job", 1)
        with pytest.raises(Refused) as refusal:
            await stale.write_history(stale.history().with_(restarts=2))
        assert refusal.value.code == 422

    kube.apply(manifest())
    kube.await_phase("job", "Pending")
    connected(kube, work)
