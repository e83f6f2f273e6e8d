"""Failures that only the real supervisor gives."""

import re

import pytest

from dpojob_api.status.failures import Reason
from tests.support.advised_job import SPEC, find, follows, nested
from tests.support.command import Job
from tests.support.faults import FOLDER, fault_env
from tests.support.manifests import overlay


@pytest.mark.slow
@follows(Reason.STALLED, Reason.DEADLINE_EXCEEDED)
def test_slow_job_ends_once_it_has_more_time(work, tmp_path):
    env = [*fault_env(), {"name": "TEST_TAMPER", "value": f"{FOLDER}/sitecustomize.py:take_long_over_step_2"}]
    limits = {"timeouts": {"stallSeconds": 10}, "runPolicy": {"maxRestarts": 0}}
    spec, job, trained = SPEC | limits | {"workers": {"env": env}, "output": {}}, Job(work, tmp_path), []

    def run(**changes):
        result = job.write(**overlay(spec, changes)).run()
        trained.extend(re.findall(r"^step (\d)/", result.stdout, re.MULTILINE))
        return result

    spec = overlay(spec, nested(find(r"Failed \(Stalled\).* only slow, raise ([\w.]+)\.", run().stderr), 60))
    message = run(runPolicy={"activeDeadlineSeconds": 1}).stderr
    field = find(r"Failed \(DeadlineExceeded\).* used its (\S+) .* Run it again, with a higher limit", message)
    assert run(**nested(field, 600)).returncode == 0
    assert trained == list("1234")
