"""Elects the one replica that may write.

The client library's election goes on acting after a freeze until a renewal fails, and ends at the first network error.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from time import monotonic

from dpojob_api.schema import Json
from dpojob_operator.client import Client, collection

_log = logging.getLogger(__name__)
_KIND = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}


class Lease:
    """Leader election on a Kubernetes Lease.

    Each replica measures time on its own clock. The holder stops writing after two thirds of the lease's duration, well
    before another would take over.
    """

    def __init__(self, client: Client, namespace: str, name: str, identity: str, seconds: int) -> None:
        self._client, self._identity, self._seconds = client, identity, seconds
        self._metadata = {"namespace": namespace, "name": name}
        self._path = f"{collection(_KIND['apiVersion'], _KIND['kind'], namespace)}/{name}"
        self._version = ""
        self._held_until = self._free_from = 0.0

    def is_held(self) -> bool:
        return monotonic() < self._held_until

    def _may_take(self, found: Json | None) -> bool:
        """Whether the Lease is ours or free. A deleted Lease stays its last holder's until it would have expired."""
        if found and found["spec"].get("holderIdentity") in (None, "", self._identity):
            return True
        if found and found["metadata"]["resourceVersion"] != self._version:
            self._version, self._held_until = found["metadata"]["resourceVersion"], 0
            self._free_from = monotonic() + found["spec"].get("leaseDurationSeconds", self._seconds)
        return monotonic() >= self._free_from

    async def _write(self, found: Json, spec: Json) -> None:
        unchanged = {"resourceVersion": found["metadata"]["resourceVersion"]}
        await self._client.patch(self._path, {"metadata": unchanged, "spec": spec})

    async def renew(self, on_gain: Callable[[], None]) -> None:
        start, found = monotonic(), await self._client.get(self._path)
        if not self._may_take(found):
            return
        time = datetime.now(UTC).isoformat(timespec="microseconds")
        spec = {"holderIdentity": self._identity, "leaseDurationSeconds": self._seconds, "renewTime": time}
        await (
            self._write(found, spec)
            if found
            else self._client.create(_KIND | {"metadata": self._metadata, "spec": spec})
        )
        was_held, self._held_until = self.is_held(), start + self._seconds * 2 / 3
        if not was_held:
            _log.info("%s leads", self._identity)
            on_gain()

    async def contend(self, on_gain: Callable[[], None]) -> None:
        """Keeps trying to take or renew the Lease, until cancelled. Calls `on_gain` on becoming the leader."""
        while True:
            try:
                await asyncio.wait_for(self.renew(on_gain), self._seconds / 3)
            except Exception as error:
                _log.warning("Cannot take or renew the Lease: %r", error)
            await asyncio.sleep(self._seconds / 7.5)

    async def release(self) -> None:
        """Gives up the Lease, so that the next leader need not wait for it to expire."""
        self._held_until = 0
        with contextlib.suppress(Exception):
            async with asyncio.timeout(5):
                found = await self._client.get(self._path)
                if found and found["spec"].get("holderIdentity") == self._identity:
                    await self._write(found, {"holderIdentity": None})
