"""The operator, as a process beside the tests."""

import re
import sys
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.ports import free_ports


class Operator:
    """The operator as a process, with the arguments of the chart's Deployment and the token of its ServiceAccount."""

    def __init__(self, plane, name="operator"):
        self._plane, self.name = plane, name
        token = plane.admin("create", "token", "dpojob-operator", "--namespace=dpojob", "--duration=2h").strip()
        self.kube = plane.client(name, token)

    def start(self, image=None, **flags):
        deployment = self._plane.admin.get("deployment", "dpojob-operator", "--namespace=dpojob")
        arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
        # As the kubelet would.
        arguments = [re.sub(r"\$(\$)|\$\(POD_NAME\)", lambda found: found[1] or self.name, it) for it in arguments]
        self.health, self.metrics = (f"127.0.0.1:{it}" for it in free_ports(2))
        flags |= {
            "liveness": f"http://{self.health}/healthz",
            "metrics": self.metrics,
            "kubeconfig": self.kube.kubeconfig,
        }
        flags |= {"trainer_image": image} if image else {}
        self._plane.spawn(self.name, sys.executable, "-m", "dpojob_operator", *arguments, **flags)
        self.process = self._plane.process(self.name)

    def kill(self):
        self._plane.stop(self.name)

    def fetch(self, address, headers=None):
        """Empty until it listens, and if it refuses."""
        request = urllib.request.Request(f"http://{address}", headers=headers or {})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return response.read().decode()
        except OSError:
            return ""

    def samples(self):
        families = text_string_to_metric_families(self.fetch(f"{self.metrics}/metrics"))
        return [it for family in families for it in family.samples]

    def metric(self, metric, /, **labels):
        found = [it.value for it in self.samples() if it.name == metric and it.labels == labels]
        return found[0] if found else None
