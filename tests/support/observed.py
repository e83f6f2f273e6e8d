"""Jobs and pods as the operator would observe them."""

import json
from datetime import UTC, datetime, timedelta

from dpojob_api.lifecycle.restart import begin_attempt, new_history
from dpojob_api.spec.manifest import parse
from tests.support.manifests import manifest

START = datetime(2030, 1, 1, tzinfo=UTC)
SPEC = parse(manifest(timeouts={"shutdownSeconds": 55, "stallSeconds": 100}, workers={"replicas": 2})).spec
RUNNING = begin_attempt(new_history(SPEC, START), SPEC, START).noting(running_time=START, job_uid="a", queued=False)
JOB = {"metadata": {"uid": "a"}, "spec": {"completions": 2}}


def at(seconds):
    return START + timedelta(seconds=seconds)


def pod(name, phase="Running", says=None, deleted=False, ended=0, **status):
    """A pod in that phase. `says` is the reason in its termination message, and `ended` is in seconds after START."""
    report = json.dumps({"reason": says, "message": "So."}) if says else ""
    state = (
        {"terminated": {"exitCode": 1, "message": report, "finishedAt": at(ended).isoformat()}}
        if phase == "Failed"
        else {"running": {"startedAt": at(0).isoformat()}}
    )
    containers = [{"name": "trainer", "ready": False, "state": state}]
    metadata = {"name": name} | ({"deletionTimestamp": at(70).isoformat()} if deleted else {})
    return {"metadata": metadata, "spec": {}, "status": {"phase": phase, "containerStatuses": containers, **status}}
