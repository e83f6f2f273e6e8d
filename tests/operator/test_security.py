"""What the real API server's admission and RBAC make of the operator's objects and rights."""

import json

import pytest

from tests.support import kubelet
from tests.support.manifests import manifest
from tests.support.waiting import eventually

RESTRICTED = "pod-security.kubernetes.io/enforce=restricted"
RBAC = "rbac.authorization.k8s.io"


def test_pods_pass_the_restricted_level_with_a_read_only_root_and_any_uid(kube):
    kube("label", "namespace", kube.namespace, RESTRICTED)
    user = {"securityContext": {"runAsUser": 1000680000, "runAsGroup": 0, "fsGroup": 1000680000}}
    kube.apply(manifest(workers={"podTemplate": {"spec": user}}))
    kubelet.await_pods(kube, "job", 1)
    trainer = kube.pods("job")[0]["spec"]
    operator = kube.get("deployment", "dpojob-operator", "--namespace=dpojob")["spec"]["template"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "operator"}}
    kube(
        "create",
        "--dry-run=server",
        "-f",
        "-",
        stdin=json.dumps(pod | {"spec": operator | {"serviceAccountName": "default"}}),
    )

    assert all(pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"] for pod in (trainer, operator))
    assert "runAsUser" not in json.dumps(operator)
    (container,) = trainer["containers"]
    empty = {volume["name"] for volume in trainer["volumes"] if "emptyDir" in volume}
    home = next(variable["value"] for variable in container["env"] if variable["name"] == "HOME")
    writable = {mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] in empty}
    assert writable == {home, container["workingDir"], "/tmp", "/var/tmp", "/dev/shm"}


def test_network_policy_selects_the_jobs_own_pods_and_opens_only_the_probes_port_to_others(kube):
    kube.apply(manifest(workers={"replicas": 2}), manifest("other"))
    own = kubelet.await_pods(kube, "job", 2)
    kubelet.await_pods(kube, "other", 1)
    policy = kube.get("networkpolicy", "job-trainer")["spec"]

    def selected(selector):
        labels = ",".join(f"{key}={value}" for key, value in selector["matchLabels"].items())
        return [pod["metadata"]["name"] for pod in kube.get("pods", "-l", labels)["items"]]

    inside, outside = policy["ingress"]
    (peer,) = inside.pop("from")
    assert selected(policy["podSelector"]) == selected(peer.pop("podSelector")) == own and inside == peer == {}
    probe = kube.pods("job")[0]["spec"]["containers"][0]["readinessProbe"]["httpGet"]["port"]
    assert (outside, policy["policyTypes"]) == ({"ports": [{"protocol": "TCP", "port": probe}]}, ["Ingress"])


@pytest.mark.parametrize(
    ("version", "kind", "body"),
    [
        ("v1", "ServiceAccount", {}),
        ("v1", "Service", {"spec": {"clusterIP": "None"}}),
        (f"{RBAC}/v1", "Role", {"rules": []}),
        (f"{RBAC}/v1", "RoleBinding", {"roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "view"}}),
        ("networking.k8s.io/v1", "NetworkPolicy", {"spec": {"podSelector": {}}}),
    ],
)
def test_object_of_someone_else_is_neither_changed_nor_used_even_with_the_jobs_label(kube, version, kind, body):
    metadata = {"name": "job-trainer", "labels": {"dpojob.dev/name": "job"}}
    kube.apply({"apiVersion": version, "kind": kind, "metadata": metadata, **body})
    before = kube.get(kind, "job-trainer")
    kube.apply(manifest())
    kube.await_status(
        "job", lambda status: f"refused the {kind}:" in status["message"] and "not this DPOJob's" in status["message"]
    )
    assert (kube.get(kind, "job-trainer"), kube.get("jobs")["items"]) == (before, [])
    kube("delete", "dpojob", "job")


def test_operator_is_refused_secrets_and_the_inside_of_pods(kube, operator):
    for request in (["get", "secrets", "--all-namespaces"], ["get", "secret", "any"], ["get", "configmaps"]):
        assert "Forbidden" in operator.kube.attempt(*request).stderr
    for action in ("create pods", "create pods --subresource=exec", "create serviceaccounts --subresource=token"):
        assert operator.kube.attempt("auth", "can-i", *action.split()).stdout.strip() == "no"


def test_view_and_edit_roles_take_in_dpojobs_and_neither_may_write_a_status(kube):
    def rights(role):
        actions = ("list dpojobs", "create dpojobs", "patch dpojobs --subresource=status")
        return [kube.attempt("auth", "can-i", *action.split(), f"--as={role}").stdout.strip() for action in actions]

    for role in ("view", "edit"):
        kube("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    eventually(lambda: (rights("view"), rights("edit")) == (["yes", "no", "no"], ["yes", "yes", "no"]))
