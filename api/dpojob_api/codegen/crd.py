"""The CustomResourceDefinition, generated from the pydantic models."""

from collections.abc import Iterator
from typing import Any

from dpojob_api import GROUP, KIND, PLURAL, VERSION
from dpojob_api.lifecycle.changes import WHILE_SUSPENDED
from dpojob_api.schema import Json
from dpojob_api.spec.data import EARLIER_MAX_LENGTH
from dpojob_api.spec.resource import DPOJob
from dpojob_api.spec.spec import Spec
from dpojob_api.status.status import Status

_COLUMNS = (
    ("Phase", "string", ".status.phase"),
    ("Step", "integer", ".status.training.step"),
    ("Loss", "number", ".status.training.metrics.loss"),
    ("Accuracy", "number", ".status.training.metrics.rewardAccuracy"),
    ("Restarts", "integer", ".status.restarts"),
    ("Objective", "string", ".status.training.objective"),
    ("Age", "date", ".metadata.creationTimestamp"),
)
_WIDE_COLUMNS = (
    ("Total", "integer", ".status.training.totalSteps"),
    ("Perplexity", "number", ".status.training.metrics.perplexity"),
    ("Activity", "string", ".status.training.activity"),
    ("Message", "string", ".status.message"),
)


def _structural(node: Json, definitions: Json) -> Json:
    """Rewrites JSON Schema in the dialect of Kubernetes: no references, no null, and boolean exclusive bounds."""
    node = {key: value for key, value in node.items() if key != "title" and value is not None}
    if "anyOf" in node:
        (only,) = (option for option in node.pop("anyOf") if option != {"type": "null"})
        return _structural(only | node, definitions)
    if "$ref" in node:
        target = definitions[node.pop("$ref").rpartition("/")[2]]
        if isinstance(node.get("default"), dict):
            node["default"] = {}
        return _structural(target | node, definitions)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in node:
            node[inclusive], node[exclusive] = node[exclusive], True
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "properties" in node:
        node.pop("additionalProperties", None)
        node["properties"] = {name: _structural(field, definitions) for name, field in node["properties"].items()}
    for key in ("items", "additionalProperties"):
        if key in node:
            node[key] = _structural(node[key], definitions)
    return node


def _openapi(model: Any) -> Json:
    schema = model.model_json_schema()
    definitions = schema.pop("$defs")
    # A stored default would look like the user's choice, so the API server fills in none of LoRA's.
    for field in definitions.get("Lora", {}).get("properties", {}).values():
        default = str(field.pop("default")).replace("'", "")
        field["description"] += f" Default: {default}."
    return _structural(schema, definitions)


def _transition_rules(schema: Json, prefix: str = "", unless: str = "") -> Iterator[Json]:
    """The CEL rules that say which fields may change, and when.

    The API server skips the transition rule of an absent field. So all of them are put on `spec`, where they can test
    whether a field is present.
    """
    for name, field in schema["properties"].items():
        path = prefix + name
        rule = f"has(self.{path}) == has(oldSelf.{path})"
        message = "cannot change: delete the DPOJob and apply it again"
        if any(changeable.startswith(f"{path}.") for changeable in WHILE_SUSPENDED):
            if name in schema["required"] or "default" in field:
                yield from _transition_rules(field, f"{path}.")
                continue
            yield from _transition_rules(field, f"{path}.", f"!has(self.{path}) || !has(oldSelf.{path}) || ")
        else:
            rule += f" && (!has(self.{path}) || self.{path} == oldSelf.{path})"
        if path == "data.maxLength":
            # The first release's CRD wrote this value in. `kubectl replace` with the same manifest takes it out again.
            rule = f"(!has(self.{path}) && has(oldSelf.{path}) && oldSelf.{path} == {EARLIER_MAX_LENGTH}) || ({rule})"
        if path in WHILE_SUSPENDED:
            rule = f"oldSelf.runPolicy.suspend || self.runPolicy.suspend || ({rule})"
            message = "cannot change unless the job is suspended: set runPolicy.suspend to true first"
        if path != "runPolicy":
            yield {"rule": f"{unless}({rule})" if unless else rule, "message": message, "fieldPath": f".{path}"}


def spec_schema() -> Json:
    schema: Json = _openapi(Spec) | {"description": "What to train, and on what."}
    schema["x-kubernetes-validations"] += _transition_rules(schema)
    return schema


def status_schema() -> Json:
    return _openapi(Status) | {"description": "How far the job has come."}


def crd() -> Json:
    schema = {
        "description": "Tunes a language model with DPO, SFT, KTO, SimPO or ORPO, on DeepSpeed ZeRO.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object", "properties": {"name": {"type": "string"}}},
            "spec": spec_schema(),
            "status": status_schema(),
        },
        "x-kubernetes-validations": DPOJob.model_json_schema()["x-kubernetes-validations"],
    }
    columns = [
        {"name": name, "type": kind, "jsonPath": path, "priority": priority}
        for priority, group in enumerate((_COLUMNS, _WIDE_COLUMNS))
        for name, kind, path in group
    ]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Without this annotation, `helm uninstall` would delete the CRD, and every job with it.
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["dpo"]},
            "scope": "Namespaced",
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }
