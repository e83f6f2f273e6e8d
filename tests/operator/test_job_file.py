"""A job keeps its trainer image through an upgrade, and that trainer refuses a key of job.json that it does not know.

So a new field of the spec must stay out of job.json while it is unset. `training.reportTo` shows how.
"""

import json
from pathlib import Path

import yaml

from tests.support.rendered import render

RELEASED = yaml.safe_load((Path(__file__).parent / "stored" / "job_keys.yaml").read_text())
JUDGES = [
    {"similarity": {"column": "answer"}},
    {"rewardModel": {"source": "org/reward"}},
    {"python": {"function": "judges.py:score"}},
    {"http": {"url": "http://judge/v1", "model": "judge", "apiKeySecret": {"name": "judge", "key": "key"}}},
]
# Together these have every section of that release, and set no newer field.
SPECS = [
    {"lora": {}, "reference": {"sync": {}}, "workers": {"resources": {}}},
    {"lisa": {}, "data": {"eval": {"source": "pvc://work/eval.jsonl"}, "columns": {}, "filters": [{"column": "a"}]}},
    *({"online": {"judge": judge}} for judge in JUDGES),
]


def keys_in(value, path=()):
    """The path and the keys of each object, at any depth."""
    if isinstance(value, list):
        for item in value:
            yield from keys_in(item, path)
    elif isinstance(value, dict):
        yield ".".join(path), set(value)
        for key, item in value.items():
            yield from keys_in(item, (*path, key))


def test_job_file_has_no_key_that_the_first_releases_trainer_would_refuse():
    files = [json.loads(render(**spec)["ConfigMap"]["data"]["job.json"]) for spec in SPECS]
    objects = [(path, keys) for path, keys in keys_in(files) if path in RELEASED]
    assert {path for path, _ in objects} == RELEASED.keys()
    assert {f"{path}.{key}" for path, keys in objects for key in keys.difference(RELEASED[path])} == set()
