from datetime import UTC, datetime, timedelta

from dpojob_api.history import Attempt, History
from dpojob_api.manifest import parse
from dpojob_api.resolved import resolve
from dpojob_operator.decide import Observed, decide
from tests.manifests import manifest

START = datetime(2030, 1, 1, tzinfo=UTC)


def test_pod_that_never_ends_on_a_dead_node_fails_the_job_after_its_grace_period():
    spec = parse(manifest(timeouts={"shutdownSeconds": 55})).spec
    history = History(resolved=resolve(spec), attempts=[Attempt(start_time=START, running_time=START, job_uid="a")])
    doomed = {"type": "FailureTarget", "status": "True", "lastTransitionTime": "2030-01-01T00:00:00Z"}
    pod = {"metadata": {"name": "pod", "deletionTimestamp": "2030-01-01T00:01:10Z"}, "status": {"phase": "Running"}}
    observed = Observed({"metadata": {"uid": "a"}, "status": {"conditions": [doomed]}}, [pod])

    early = decide(spec, history, observed, START + timedelta(seconds=70))
    late = decide(spec, history, observed, START + timedelta(seconds=70 + early.look_again))

    assert (early.history.status().phase, early.look_again) == ("Running", 30)
    assert late.history.status().last_failure.reason == "Preempted"
