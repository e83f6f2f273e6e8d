"""A job in the hands of a user who does what its messages say."""

import os
import re
from dataclasses import replace
from functools import partial, reduce

import yaml

from dpojob_api.status.failures import JobError
from tests.support.manifests import overlay
from tests.support.ranks import attempt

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
    """What the message names, in the pattern's groups."""
    found = re.search(pattern, message)
    assert found, f"{pattern!r} is not in: {message}"
    return found.groups() if found.re.groups > 1 else found[found.re.groups]


def nested(field, value):
    return reduce(lambda inner, name: {name: inner}, reversed(field.split(".")), value)


def _in_the_rank(env, faults, rank):
    os.environ |= env
    for fault in faults:
        fault(rank)


class Job:
    """Every launch is held to the promise that it trains no step that a checkpoint already has."""

    def __init__(self, work):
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
        """Text is read as it would be in the job's file."""
        self.change(**nested(field, yaml.safe_load(value) if isinstance(value, str) else value))

    def scale(self, field, factor):
        self.set(field, type(value := self.get(field))(value * factor))

    def set_variable(self, name, value):
        others = [it for it in self.spec.get("workers", {}).get("env", []) if it["name"] != name]
        self.set("workers.env", [*others, {"name": name, "value": value}])

    def _move(self, message):
        field = find(r"(?:new|another) (output\.destination)", message)
        self.set(field, f"{self.get(field)}-next")

    def start_afresh(self, message):
        self._move(message)
        self.saved = 0

    def carry_on(self, message):
        """In a new destination, from the checkpoint that the message names."""
        field, location = find(r"(training\.resumeFrom)(?:: (\S+[^\s.])| set to the newest checkpoint)", message)
        self.set(field, location or str(self.checkpoints[-1]))
        self._move(message)

    def launch(self, *faults):
        """One attempt. Returns its failure, if it has one."""
        env = {it["name"]: it.get("value", "") for it in self.spec.get("workers", {}).get("env") or ()}
        tamper = partial(_in_the_rank, env, [*self.conditions, *faults])
        try:
            self.run = replace(
                attempt(self.work, self.work / "attempts", self.ranks, tamper, **self.spec), out=self.out
            )
        except JobError as refusal:
            return refusal.failure
        self.trained = [int(it) for it in re.findall(r"^step +(\d+)/", self.run.log(), re.MULTILINE)]
        assert self.trained == list(range(self.saved + 1, self.saved + 1 + len(self.trained)))
        self.saved = max([self.saved, *map(int, re.findall(r"^Saved \S+/step-(\d+)", self.run.log(), re.MULTILINE))])
        return next(filter(None, self.run.failures), None)

    def fails(self, reason, *faults, saved=None):
        """Returns the message. `saved` says how far the job must have come, past the faults that it had before."""
        failure = self.launch(*faults)
        assert failure and failure.reason == reason, failure
        assert saved in (None, self.saved)
        self.met.add(reason)
        return failure.message

    @property
    def warnings(self):
        return self.run.progress().warnings or []

    def succeeds(self, *faults):
        assert self.launch(*faults) is None
        progress = self.run.progress()
        assert progress.step == progress.total_steps == self.saved
        assert list(self.path(progress.model).glob("*.safetensors"))
        return self.run
