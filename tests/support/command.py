"""The `dpojob` command, run on a job in a file."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.manifests import manifest, overlay

DPOJOB = Path(sys.executable).with_name("dpojob")


class Job:
    """A DPOJob in a file, on the tiny model, with its output beside it."""

    def __init__(self, work, folder):
        self.work, self.file, self.out = work, folder / "job.yaml", folder / "out"
        self.write()

    def write(self, **spec):
        base = {"training": {"globalBatchSize": 8}, "output": {"destination": "out"}}
        self.file.write_text(json.dumps(manifest(**overlay(base, spec))))
        return self

    def command(self, program=DPOJOB):
        return [program, "run", self.file, "--volume", f"work={self.work}"]

    def run(self, program=DPOJOB, **options):
        result = subprocess.run(self.command(program), capture_output=True, text=True, timeout=600, **options)
        print(result.stdout, result.stderr)
        return result

    def status(self):
        return json.loads((self.out / "status.json").read_text())
