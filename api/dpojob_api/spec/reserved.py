"""Free-form mappings in which some keys are reserved for dpojob.

`reserved` maps each such key to its JSON type and the reason, or to a nested mapping of the same kind.
"""

from dpojob_api.schema import Json


def schema_without(reserved: Json | tuple[str, str]) -> Json:
    """The schema of a mapping that may hold anything but the reserved keys.

    CEL cannot see undeclared keys, so each reserved key is declared, with a rule that no value satisfies.
    """
    if isinstance(reserved, tuple):
        kind, why = reserved
        schema: Json = {"type": kind, "x-kubernetes-validations": [{"rule": "false", "message": why}]}
        if kind == "array":
            schema["items"] = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    else:
        schema = {"type": "object", "properties": {key: schema_without(item) for key, item in reserved.items()}}
    return schema | ({"x-kubernetes-preserve-unknown-fields": True} if schema["type"] == "object" else {})


def refuse_reserved(given: Json, reserved: Json, prefix: str = "") -> Json:
    """Returns `given`, or raises ValueError if it holds a reserved key."""
    for key in sorted(reserved.keys() & given.keys()):
        if isinstance(reserved[key], tuple):
            raise ValueError(f"{prefix}{key} {reserved[key][1]}")
        if not isinstance(given[key], dict):
            raise ValueError(f"{prefix}{key} must be a mapping")
        refuse_reserved(given[key], reserved[key], f"{prefix}{key}.")
    return given
