"""The fields that can change while a job is suspended, because none of them changes what the model learns.

An attempt's shape is four digests of these fields, joined by slashes. When the spec's shape no longer matches, the
attempt is replaced. A short shape, which the first release's operator stored, has only the first two digests.
"""

import hashlib
import json
from typing import Any

from dpojob_api.spec.spec import Spec

_MEMORY = ("zero", "training.gradientCheckpointing", "training.packing", "online.gatherWeights")
# output.destination is not among them: with another, the job would leave its checkpoints behind.
_REPORTING = ("data.eval", "training.evalEverySteps", "training.reportTo", "output.dtype", "output.mergeAdapter")
# These count in a shape only when set, because the shapes of running jobs were made without them.
_MEMORY_IF_SET = ("training.offloadActivations", "training.sequenceParallel")
_REPORTING_IF_SET = ("output.hub", "evaluation")
WHILE_SUSPENDED = (
    *("workers", "timeouts", "checkpoint", "training.microBatchTokens"),
    *(*_MEMORY, *_MEMORY_IF_SET, *_REPORTING, *_REPORTING_IF_SET),
)


def _value(settings: Any, field: str) -> Any:
    for name in field.split("."):
        settings = (settings or {}).get(name)
    return settings


def differ_only_in_what_may_change(before: Spec, after: Spec) -> bool:
    """Whether both can be specs of one DPOJob."""

    def fixed(spec: Spec) -> Any:
        settings = spec.model_dump(mode="json", by_alias=True)
        # An attempt's job.json fills in the length.
        for field in (*WHILE_SUSPENDED, "runPolicy", *(() if after.data.max_length else ("data.maxLength",))):
            section, _, name = field.rpartition(".")
            ((_value(settings, section) or {}) if section else settings).pop(name, None)
        return settings

    return bool(fixed(before) == fixed(after))


def shape_of(spec: Spec) -> str:
    """The spec's shape. Defaults are left out, so that a release that adds a field restarts no job."""
    settings = spec.model_dump(mode="json", by_alias=True, exclude_defaults=True)

    workers, *timing = (
        section.model_dump(mode="json", exclude_defaults=True)
        for section in (spec.workers, spec.timeouts, spec.checkpoint)
    )
    memory, reporting = (
        [_value(settings, field) for field in always]
        + [{field: value} for field in if_set if (value := _value(settings, field)) is not None]
        for always, if_set in ((_MEMORY, _MEMORY_IF_SET), (_REPORTING, _REPORTING_IF_SET))
    )
    parts = ([workers, spec.training.micro_batch_tokens], timing, memory, reporting)
    return "/".join(hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:12] for part in parts)


def has_shape(spec: Spec, shape: str) -> bool:
    """Whether the spec matches a stored shape. A short shape is compared only as far as it goes."""
    return shape_of(spec).startswith(shape)


def is_short(shape: str) -> bool:
    return shape.count("/") == 1


def beyond_a_short_shape(spec: Spec) -> list[str]:
    """The digests of the spec's shape that a short shape lacks."""
    return shape_of(spec).split("/")[2:]


def need_the_same_memory(shape: str, other: str) -> bool:
    """Whether two shapes agree in the first and third digests, which cover all that affects memory."""
    return all(ours == theirs for ours, theirs in zip(shape.split("/")[::2], other.split("/")[::2], strict=False))
