"""`dpojob render`."""

import json
import sys
from datetime import UTC, datetime

import yaml

from dpojob_api.lifecycle.restart import begin_attempt, new_history
from dpojob_api.spec.manifest import ManifestError
from dpojob_api.spec.resource import DPOJob
from dpojob_api.status.failures import JobError
from dpojob_operator.render.objects import render_objects


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Unquoted, kubectl would take text such as 1e3 or y for a number or a boolean.
        style = "|" if "\n" in data else '"' if len(data) == 1 or data[:1] in "+-.0123456789" else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def render(job: DPOJob, image: str) -> int:
    # A fixed time, so that the same file always renders the same.
    time = datetime.fromtimestamp(0, UTC)
    history = begin_attempt(new_history(job.spec, time, job.metadata.uid, image), job.spec, time)
    try:
        objects = render_objects(job, history)
    except JobError as error:
        raise ManifestError(str(error)) from None
    # The trip through JSON unshares repeated values, which YAML would write as aliases.
    yaml.dump_all(json.loads(json.dumps(objects)), sys.stdout, _Dumper, sort_keys=False)
    return 0
