"""The chart on the cluster that --kubeconfig names, in namespaces of the tests' own."""

import secrets
import subprocess
from pathlib import Path

import pytest

from tests.cluster.identity import STRANGER
from tests.support import faults
from tests.support.kube.client import CHART, Kube


@pytest.fixture(scope="session")
def images(request):
    found = {role: request.config.getoption(f"--{role}-image") for role in ("operator", "trainer")}
    if not (request.config.getoption("--kubeconfig") and all(found.values())):
        pytest.fail("Run these with make test-cluster. With CLUSTER, also give OPERATOR_IMAGE and TRAINER_IMAGE.")
    return found


def restricted_namespace(admin, name):
    kube = admin.new_namespace(f"dpojob-{name}-{secrets.token_hex(3)}")
    kube("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=restricted")
    return kube


@pytest.fixture(scope="session")
def system(request, images, tmp_path_factory):
    """The operator's namespace."""
    admin = Kube(Path(request.config.getoption("--kubeconfig")), tmp_path_factory.mktemp("kube"))
    if admin("get", "crd", "dpojobs.dpojob.dev", "--ignore-not-found"):
        pytest.fail("This cluster already has dpojob. The tests install and remove it, so give them one that has not.")
    kube = restricted_namespace(admin, "system")
    try:
        values = [f"--set={name}.image={image}" for name, image in images.items()]
        kube.helm("install", "dpojob", CHART, *values, "--wait", "--timeout=3m")
        yield kube
    finally:
        print(kube.attempt("get", "events").stdout[-4000:])
        print(kube.attempt("logs", "deployment/dpojob-operator", "--tail=200").stdout)
        kube.helm("uninstall", "dpojob", "--ignore-not-found")
        admin("delete", "crd", "dpojobs.dpojob.dev", "--ignore-not-found")
        admin("delete", "namespace", kube.namespace, "--wait=false")


@pytest.fixture(scope="session")
def kube(system):
    """The jobs' namespace."""
    kube = restricted_namespace(system, "jobs")
    yield kube
    print(kube.attempt("get", "events").stdout[-4000:])
    kube("delete", "namespace", kube.namespace, "--wait=false")


class Volume:
    """pvc://work, reached through a pod that mounts it."""

    def __init__(self, kube):
        self._kube = kube

    def _tar(self, *arguments, stdin=None):
        command = self._kube.command("exec", "-i", "files", "-c", "files", "--", "tar", "-C", "/work", *arguments)
        return subprocess.run(command, input=stdin or b"", stdout=subprocess.PIPE, check=True).stdout

    def upload(self, folder, *names):
        self._tar("-x", stdin=subprocess.check_output(["tar", "-C", folder, "--mode=a+rX", "-c", *names]))

    def download(self, name, folder):
        subprocess.run(["tar", "-C", folder, "-x"], input=self._tar("-c", name), check=True)
        return folder / name


@pytest.fixture(scope="session")
def volume(kube, images, work):
    mode = "ReadWriteOnce" if len(kube.get("nodes")["items"]) == 1 else "ReadWriteMany"
    claim = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
    sealed = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}, "readOnlyRootFilesystem": True}
    idle = {"image": images["trainer"], "command": ["sleep", "infinity"]}
    mounts = [{"name": "home", "mountPath": "/home/dpojob"}, {"name": "tmp", "mountPath": "/tmp"}]
    containers = [
        idle | {"name": "files", "volumeMounts": [{"name": "work", "mountPath": "/work"}], "securityContext": sealed},
        idle | {"name": "stranger", "volumeMounts": mounts, "securityContext": sealed | STRANGER},
    ]
    pod = {
        "securityContext": {"runAsNonRoot": True, "fsGroup": 10001, "seccompProfile": {"type": "RuntimeDefault"}},
        "terminationGracePeriodSeconds": 1,
        "containers": containers,
        "volumes": [
            {"name": "work", "persistentVolumeClaim": {"claimName": "work"}},
            *({"name": mount["name"], "emptyDir": {}} for mount in mounts),
        ],
    }
    kube.apply(
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "work"}, "spec": claim},
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "files"}, "spec": pod},
    )
    kube("wait", "pod/files", "--for=condition=Ready", "--timeout=10m")
    files = Volume(kube)
    files.upload(work, "model", "deep", "train.jsonl", "eval.jsonl")
    files.upload(faults.FOLDER.parent, "faults/sitecustomize.py")
    return files


@pytest.fixture(autouse=True)
def _no_jobs_left(kube):
    yield
    print(kube.attempt("logs", "-l", "dpojob.dev/name", "--prefix", "--tail=40").stdout)
    kube("delete", "dpojobs", "--all", "--cascade=foreground")
