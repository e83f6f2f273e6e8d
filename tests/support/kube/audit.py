"""The requests of the chart's ServiceAccount, as the API server itself logs them."""

import json

OPERATOR = "system:serviceaccount:dpojob:dpojob-operator"


class Audit:
    """The API server's audit log. A mark is an offset in it."""

    def __init__(self, folder):
        self._log, policy = folder / "audit.log", folder / "audit-policy.json"
        rule = {"level": "Metadata", "users": [OPERATOR], "omitStages": ["RequestReceived"]}
        policy.write_text(json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}))
        self.flags = {"audit_policy_file": policy, "audit_log_path": self._log, "audit_log_maxsize": 10000}

    def mark(self):
        return self._log.stat().st_size

    def read(self, mark):
        """Returns the requests about objects since `mark`, except watches, and the mark after them."""
        with self._log.open("rb") as file:
            file.seek(mark)
            lines = [line for line in file if line.endswith(b"\n")]
        entries = [entry for entry in map(json.loads, lines) if "objectRef" in entry and entry["verb"] != "watch"]
        return entries, mark + sum(map(len, lines))

    def since(self, mark, namespace=None):
        return [entry for entry in self.read(mark)[0] if namespace in (None, entry["objectRef"].get("namespace"))]


def resource(entry):
    return entry["objectRef"]["resource"]


def is_write(entry):
    return entry["verb"] not in ("get", "list")
