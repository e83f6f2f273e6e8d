"""Migrates version 1 of `run.json`, which kept one digest for each section of the spec, without its defaults.

A digest cannot be reversed. But if the job's own section gives that digest, the run had the job's settings there.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.schema import Json
from dpojob_api.spec.data import EARLIER_MAX_LENGTH
from dpojob_trainer.destination.fingerprint import digest, held_out_of, settings_of

_SECTIONS = ("model", "reference", "data", "loss", "lora", "lisa", "online", "training")
_LEFT_OUT: Any = {
    "model": {"source", "adapter"},
    "reference": {"source"},
    "data": {"train": {"source"}, "eval": {"source"}},
    "online": {
        "gather_weights": True,
        "judge": {
            "reward_model": {"source"},
            "python": True,
            "http": {"url", "api_key_secret", "timeout_seconds", "retries", "concurrency"},
        },
    },
    "training": {"micro_batch_tokens", "offload_activations", "report_to", "resume_from", "sequence_parallel"},
    "output": {"destination"},
}
# Version 1 also hashed these fields, which may have changed since. So each likely value is tried; None is unset.
_GUESSES: dict[str, dict[str, list[Any]]] = {
    "training": {
        "evalEverySteps": [None, *range(1, 1001), *range(1100, 20001, 100)],
        "gradientCheckpointing": [None, True, False],
        "packing": [None, False],
    },
    "data": {"eval": [None, {}, *({"split": name} for name in ("test", "validation", "test_prefs"))]},
}


def _sections(job: JobConfig) -> Json:
    sections = job.spec.model_dump(mode="json", by_alias=True, exclude=_LEFT_OUT, exclude_defaults=True)
    if job.spec.data.max_length == EARLIER_MAX_LENGTH:
        del sections["data"]["maxLength"]
    resolved = {"learningRate": job.resolved.learning_rate, "epochs": job.resolved.epochs}
    sections["training"] = sections.get("training", {}) | resolved
    if job.spec.online and (python := job.spec.online.judge.python):
        sections["online"]["judge"]["python"] = python.name
    return sections


def _digests(name: str, section: Json | None) -> Iterator[str | None]:
    """The digests that a run with the same result may have stored for a section."""
    yield None if section is None else digest(section)
    if guesses := _GUESSES.get(name):
        rest = {field: value for field, value in (section or {}).items() if field not in guesses}
        for values in itertools.product(*([(section or {}).get(field), *guesses[field]] for field in guesses)):
            yield digest(
                rest | {field: guess for field, guess in zip(guesses, values, strict=True) if guess is not None}
            )


def migrate(stored: Json, job: JobConfig) -> Json:
    """Converts a stored run to version 2. The sections that differ from the job's are listed as `unknown`."""
    fingerprint, sections = stored["fingerprint"], _sections(job)
    unknown = [name for name in _SECTIONS if fingerprint.get(f"spec.{name}") not in _digests(name, sections.get(name))]
    contents = {field: content for field, content in fingerprint.items() if not field.startswith("spec.")}
    held_out = contents.pop("data.eval.source", None)
    is_same_split = fingerprint.get("spec.data") == digest(sections["data"])
    held_out = held_out and ((is_same_split and held_out_of(job, held_out)) or "unknown")
    dtypes = {
        digest({name: value for name, value in (("dtype", dtype), ("mergeAdapter", merge)) if value is not None}): dtype
        for dtype, merge in itertools.product((None, "bf16", "fp16", "fp32"), (None, True, False))
    }
    return {name: stored.get(name) for name in ("trackerId", "finished")} | {
        "commits": stored.get("commits", {}),
        "settings": settings_of(job),
        "unknown": unknown,
        "contents": contents,
        "heldOut": held_out,
        "hasCheckpoint": "finished" in stored,
        "startRounding": "nearest",
        "export": {"dtype": dtypes.get(fingerprint.get("spec.output")) or "auto", "heldOut": held_out},
    }
