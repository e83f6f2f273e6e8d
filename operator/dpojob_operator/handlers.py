"""The kopf handlers. They only wake the reconcile."""

from typing import Any

import kopf

from dpojob_api import GROUP, PLURAL, VERSION
from dpojob_operator.names import HISTORY_ANNOTATION, NAME_LABEL
from dpojob_operator.reconcile import operators_part
from dpojob_operator.wakeups import Wakeups

_CHILDREN = (("batch", "v1", "jobs"), ("", "v1", "pods"))


def register(registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings, wakeups: Wakeups) -> None:
    async def on_dpojob(event: Any, memo: Any, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        history = metadata.get("annotations", {}).get(HISTORY_ANNOTATION)
        state = metadata["generation"], history, operators_part(event["object"].get("status"))
        # A trainer's progress changes none of this. A fresh listing may hide a child that came and went.
        if event["type"] != "MODIFIED" or memo.get("state") != state:
            memo["state"] = state
            wakeups.wake((metadata["namespace"], metadata["name"]))

    async def on_child(event: Any, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        if name := metadata.get("labels", {}).get(NAME_LABEL):
            wakeups.wake((metadata["namespace"], name))

    kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)(on_dpojob)
    for group, version, plural in _CHILDREN:
        kopf.on.event(group, version, plural, registry=registry, id=plural)(on_child)
        settings.watching.label_selectors[group, version, plural] = NAME_LABEL
