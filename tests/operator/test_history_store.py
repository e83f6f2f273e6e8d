from datetime import UTC, datetime

import pytest

from dpojob_operator.history_store import HistoryStore
from dpojob_operator.reconcile_cache import Entry


@pytest.mark.parametrize(("minute", "counts"), [("00", True), ("34", True), ("36", False)])
def test_heartbeat_from_the_future_cannot_excuse_a_frozen_pod(minute, counts):
    status = {"training": {"heartbeatTime": f"2030-01-01T00:{minute}:00Z"}}
    store = HistoryStore(None, {"metadata": {"namespace": "a", "name": "b"}, "status": status}, Entry())
    assert bool(store.heartbeat(datetime(2030, 1, 1, 0, 30, tzinfo=UTC))) == counts
