"""Merges `workers.podTemplate` over the rendered pod."""

from typing import Any

# Lists whose items have an identity. An item replaces or extends its namesake; any other list is replaced whole.
_IDENTITY = {
    "containers": "name",
    "initContainers": "name",
    "volumes": "name",
    "env": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}


def merge(base: Any, override: Any, field: str = "") -> Any:
    if isinstance(base, dict) and isinstance(override, dict):
        return base | {key: merge(base.get(key), value, key) for key, value in override.items()}
    if field not in _IDENTITY or not isinstance(base, list) or not isinstance(override, list):
        return override
    key, merged = _IDENTITY[field], list(base)
    for item in override:
        matches = [at for at, existing in enumerate(base) if isinstance(item, dict) and existing[key] == item.get(key)]
        if not matches:
            merged.append(item)
        else:
            # A volume or a variable has one source, so two of them cannot be blended.
            merged[matches[0]] = merge(base[matches[0]], item) if field == "containers" else item
    return merged
