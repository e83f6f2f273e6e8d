"""Tells the trainer which of its values come from Secrets, so that it can hide them."""

import json
from typing import Any

from dpojob_api.lifecycle.secrets import SECRET_PATHS_VARIABLE, SECRET_PREFIX
from dpojob_api.schema import Json


def mappings_in(value: Any) -> list[Json]:
    """The mappings in a list. Anything else in a pod template is skipped, for the API server to refuse."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _has(value: Any, key: str) -> bool:
    return isinstance(value, dict) and bool(value.get(key))


def _holds_a_secret(volume: Json) -> bool:
    sources = volume["projected"]["sources"] if _has(volume.get("projected"), "sources") else []
    driver = volume["csi"]["driver"] if _has(volume.get("csi"), "driver") else None
    return driver == "secrets-store.csi.k8s.io" or any(_has(part, "secret") for part in (volume, *mappings_in(sources)))


def mark_secrets(pod: Json) -> None:
    """Repeats each variable that comes from a Secret under a prefix, and lists the Secrets' mount paths.

    Only the kubelet knows the keys of a Secret in `envFrom`, so the kubelet has to do the repeating.
    """
    container = pod["containers"][0]
    variables = [entry for entry in mappings_in(container["env"]) if _has(entry.get("valueFrom"), "secretKeyRef")]
    sources = [entry for entry in mappings_in(container.get("envFrom")) if _has(entry, "secretRef")]
    volumes = [volume.get("name") for volume in mappings_in(pod["volumes"]) if _holds_a_secret(volume)]
    paths = [mount.get("mountPath") for mount in mappings_in(container["volumeMounts"]) if mount.get("name") in volumes]
    added = {
        "env": [variable | {"name": f"{SECRET_PREFIX}0_{variable.get('name')}"} for variable in variables],
        "envFrom": [source | {"prefix": f"{SECRET_PREFIX}{number}_"} for number, source in enumerate(sources, 1)],
    }
    if paths:
        added["env"].append({"name": SECRET_PATHS_VARIABLE, "value": json.dumps(paths).replace("$", "$$")})
    for field, entries in added.items():
        if entries and isinstance(container[field], list):
            container[field] = [*container[field], *entries]
