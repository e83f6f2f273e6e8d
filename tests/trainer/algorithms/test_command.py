import json

import pytest

from tests.support.command import Job
from tests.support.online_jobs import online

pytestmark = pytest.mark.slow


def test_judge_that_hangs_is_named_and_its_config_map_comes_from_the_jobs_file(work, tmp_path):
    limits = {"timeouts": {"stallSeconds": 8}, "runPolicy": {"maxRestarts": 0}, "workers": {"processesPerReplica": 2}}
    judge = {"python": {"function": "mine.py:hangs", "configMap": "judges"}}
    job = Job(work, tmp_path).write(**online(limits, judge=judge))
    files = {"mine.py": (work / "judges.py").read_text()}
    config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "judges"}, "data": files}
    job.file.write_text(f"{json.dumps(config_map)}\n---\n{job.file.read_text()}")

    result = job.run()

    failure = job.status()["lastFailure"]
    assert (result.returncode, failure["reason"], failure["rank"]) == (1, "Stalled", 1)
    assert "Training step 2, in the judge" in failure["message"] and "in hangs" in result.stdout
