"""A job that a test launches, changes as its error messages advise, and launches again."""

import os
import re
from dataclasses import replace
from functools import partial, reduce

import yaml

from dpojob_api.status.failures import JobError
from tests.support.manifests import overlay
from tests.support.ranks import attempt
from tests.support.unit_tier import skip_in_unit_tier

SPEC = {
    "lora": {"rank": 2},
    "training": {"globalBatchSize": 4, "maxSteps": 4, "learningRate": 2e-3},
    "checkpoint": {"everySteps": 1},
    "output": {"destination": "pvc://work/out"},
}


def follows(*reasons):
    """Declares the reasons whose advice a test follows. The `job` fixture checks that the test met them."""

    def declare(test):
        test.reasons = set(reasons)
        return test

    return declare


def find(pattern, message):
    """Returns the pattern's groups in the message, or the whole match if it has none."""
    found = re.search(pattern, message)
    assert found, f"{pattern!r} is not in: {message}"
    return found.groups() if found.re.groups > 1 else found[found.re.groups]


def nested(field, value):
    """Turns `"a.b"` and a value into `{"a": {"b": value}}`."""
    return reduce(lambda inner, name: {name: inner}, reversed(field.split(".")), value)


def _in_the_rank(env, faults, rank):
    os.environ |= env
    for fault in faults:
        fault(rank)


class Job:
    """A spec and its destination, over several attempts.

    Every launch asserts that no step is trained again once a checkpoint has it.
    """

    def __init__(self, work):
        # Here, because the `job` fixture fails a test that stops before it has met its reasons.
        skip_in_unit_tier()
        self.work, self.spec, self.ranks = work, SPEC, 1
        self.conditions = []
        """Tampers that last, such as a small memory, so that only the remedy gets the job past them."""
        self.saved = 0
        """The step of the newest checkpoint."""
        self.met = set()
        self.run = None

    def path(self, location):
        return self.work / location.removeprefix("pvc://work/")

    @property
    def out(self):
        return self.path(self.spec["output"]["destination"])

    @property
    def checkpoints(self):
        return sorted((self.out / "checkpoints").glob("step-*"))

    def change(self, **spec):
        self.spec = overlay(self.spec, spec)

    def get(self, field):
        return reduce(dict.get, field.split("."), self.spec)

    def set(self, field, value):
        """Sets a dotted field. A string is parsed as YAML, as it would be in the job's file."""
        self.change(**nested(field, yaml.safe_load(value) if isinstance(value, str) else value))

    def scale(self, field, factor):
        self.set(field, type(value := self.get(field))(value * factor))

    def set_variable(self, name, value):
        others = [variable for variable in self.spec.get("workers", {}).get("env", []) if variable["name"] != name]
        self.set("workers.env", [*others, {"name": name, "value": value}])

    def _move(self, message):
        field = find(r"(?:new|another) (output\.destination)", message)
        self.set(field, f"{self.get(field)}-next")

    def start_afresh(self, message):
        """Moves to a new destination, as the message advises, and starts from step 0."""
        self._move(message)
        self.saved = 0

    def carry_on(self, message):
        """Moves to a new destination, and resumes from the checkpoint that the message names."""
        field, location = find(r"(training\.resumeFrom)(?:: (\S+[^\s.])| set to the newest checkpoint)", message)
        self.set(field, location or str(self.checkpoints[-1]))
        self._move(message)

    def launch(self, *faults):
        """Runs one attempt, and returns its failure or None."""
        env = {
            variable["name"]: variable.get("value", "") for variable in self.spec.get("workers", {}).get("env") or ()
        }
        tamper = partial(_in_the_rank, env, [*self.conditions, *faults])
        try:
            self.run = replace(
                attempt(self.work, self.work / "attempts", self.ranks, tamper, **self.spec), out=self.out
            )
        except JobError as refusal:
            return refusal.failure
        self.trained = [int(step) for step in re.findall(r"^step +(\d+)/", self.run.log(), re.MULTILINE)]
        assert self.trained == list(range(self.saved + 1, self.saved + 1 + len(self.trained)))
        self.saved = max([self.saved, *map(int, re.findall(r"Saved \S+/step-(\d+)", self.run.log()))])
        return next(filter(None, self.run.failures), None)

    def fails(self, reason, *faults, saved=None):
        """Runs an attempt that must fail for that reason, and returns the message.

        `saved` is the step that its newest checkpoint must have, which shows that it got past earlier faults.
        """
        failure = self.launch(*faults)
        assert failure and failure.reason == reason, failure
        assert saved in (None, self.saved)
        self.met.add(reason)
        return failure.message

    @property
    def warnings(self):
        return self.run.progress().warnings or []

    def succeeds(self, *faults):
        """Runs an attempt that must train to the end and export a model."""
        assert self.launch(*faults) is None
        progress = self.run.progress()
        assert progress.step == progress.total_steps == self.saved
        assert list(self.path(progress.model).glob("*.safetensors"))
        return self.run
