"""Upgrades or kills the operator. Each function returns once only new pods of it are left."""

from tests.support.kube.client import CHART
from tests.support.waiting import eventually

OPERATOR = ("--selector", "app.kubernetes.io/name=dpojob")


def _pods(system):
    return set(system("get", "pods", *OPERATOR, "-o", "name").split())


def _await_others(system, old):
    eventually(lambda: (pods := _pods(system)) and pods.isdisjoint(old), 180, what=f"other pods than {old}")
    system("wait", "pods", *OPERATOR, "--for=condition=Ready", "--timeout=3m")


def upgrade(system, *options):
    old = _pods(system)
    system.helm("upgrade", "dpojob", CHART, "--reuse-values", *options)
    _await_others(system, old)


def kill(system):
    old = _pods(system)
    system("delete", "pods", *OPERATOR, "--force", "--grace-period=0")
    _await_others(system, old)
