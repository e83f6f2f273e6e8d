"""Runs one reconcile at a time for each DPOJob. kopf neither retries event handlers nor wakes a child's parent."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

Key = tuple[str, str]
GiveWay = Callable[[], Awaitable[None]]

_log = logging.getLogger(__name__)
_AT_ONCE = 16
_LONGEST_BACKOFF = 30.0


class WorkQueue:
    """Schedules reconciles, with a limit on how many run at once, and a backoff after errors."""

    def __init__(self, reconcile: Callable[[str, str, GiveWay], Awaitable[float | None]]) -> None:
        self._reconcile = reconcile
        self._workers: dict[Key, tuple[asyncio.Event, asyncio.Task[None]]] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def wake(self, key: Key) -> None:
        """Asks for a reconcile of the job. Any number of requests during a reconcile lead to one more."""
        if key in self._workers:
            self._workers[key][0].set()
        else:
            woken = asyncio.Event()
            self._workers[key] = woken, asyncio.create_task(self._work(key, woken))

    async def _give_way(self) -> None:
        """Lets the reconciles that are waiting go first."""
        self._slots.release()
        await self._slots.acquire()

    async def _work(self, key: Key, woken: asyncio.Event) -> None:
        backoff = 0.5
        while True:
            try:
                async with self._slots:
                    woken.clear()
                    delay, backoff = await self._reconcile(*key, self._give_way), 0.5
            except Exception as error:
                delay = backoff = min(2 * backoff, _LONGEST_BACKOFF)
                _log.warning("Cannot reconcile %s/%s, and will try again in %.0f s: %r", *key, delay, error)
            if delay is None and not woken.is_set():
                del self._workers[key]
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), delay)
