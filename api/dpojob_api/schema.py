"""The base of every model, built so that pydantic and the API server give the same verdict."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, GetJsonSchemaHandler, ValidationError, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema, PydanticCustomError

Json = dict[str, Any]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]


@dataclass(frozen=True)
class Rule:
    """A validation rule, written twice: `cel` runs in the API server, and `holds` runs in Python."""

    field: str
    message: str
    cel: str
    holds: Callable[[Any], bool]


class Record(BaseModel):
    """Data that dpojob writes: snake_case in Python, camelCase on the wire."""

    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, frozen=True, use_attribute_docstrings=True
    )

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Section(Record):
    """Data that users write: no unknown field, no second spelling, and no coercion."""

    model_config = ConfigDict(extra="forbid", strict=True, validate_by_name=False, allow_inf_nan=False)

    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise PydanticCustomError("rule", rule.message, {"field": rule.field})
        return self

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler) -> Json:
        schema = handler(core_schema)
        if cls.rules:
            handler.resolve_ref_schema(schema)["x-kubernetes-validations"] = [
                {"rule": rule.cel, "message": rule.message, "fieldPath": f".{rule.field}"} for rule in cls.rules
            ]
        return schema


def explain(error: ValidationError) -> str:
    """One line for each mistake, led by the field's path as kubectl would print it."""
    lines = []
    for item in error.errors():
        location = [*item["loc"], item["ctx"]["field"]] if item["type"] == "rule" else item["loc"]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
        message = {
            "extra_forbidden": "unknown field",
            "missing": "required",
            "model_type": "must be a mapping",
        }.get(item["type"], item["msg"].removeprefix("Value error, "))
        lines.append(f"{path}: {message}")
    return "\n".join(lines)


def without_nulls(value: Any) -> Any:
    """The value without its null fields, which Kubernetes reads as absent."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
