"""Who a container runs as, seen from inside."""

import json

# As OpenShift would assign: a uid that the image has never heard of, in the root group.
STRANGER = {"runAsUser": 1000660000, "runAsGroup": 0}
_PROBE = """
import importlib.util, json, os
sealed = bool(os.statvfs("/").f_flag & os.ST_RDONLY)
print(json.dumps({"uid": os.getuid(), "readOnlyRoot": sealed, "torch": bool(importlib.util.find_spec("torch"))}))
"""


def identity(kube, *container):
    return json.loads(kube("exec", *container, "--", "python", "-c", _PROBE))
