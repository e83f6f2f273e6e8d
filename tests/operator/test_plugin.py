"""`kubectl dpo`, against the real API server and the operator."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from dpojob_cli.plugin import cluster, job
from dpojob_cli.plugin.job import Job
from tests.support import kubelet, log_server
from tests.support.kube.tools import BIN
from tests.support.manifests import manifest
from tests.support.plugin_process import running
from tests.support.waiting import eventually


def write_status(kube, **status):
    result = kube.patch("dpojob/job", {"status": status}, "--subresource=status")
    assert result.returncode == 0, result.stderr


def failure(reason, message, **more):
    return json.dumps({"reason": reason, "message": message, **more})


def test_status_shows_progress_and_curves_and_then_the_failure_with_its_remedy(kube, dpo):
    kube.apply(manifest(runPolicy={"maxRestarts": 0}))
    (pod,) = kubelet.start_all(kube, "job", 1)
    curve = [{"step": point * 10, "loss": 0.7 - point / 10, "rewardAccuracy": point / 4} for point in range(1, 5)]
    metrics = {"loss": 0.3, "rewardAccuracy": 1, "rewardMargin": 0.5}
    progress = {"step": 40, "totalSteps": 160, "etaSeconds": 3725, "metrics": metrics, "curve": curve}
    write_status(kube, training={"attempt": 1, "activity": "Training", **progress})

    code, out, _ = dpo("status", "job")
    assert code == 0
    assert "[#####...............] step 40/160 (25%), ETA 1h02m" in out
    assert "loss 0.3000  accuracy 1.00  margin +0.500" in out
    assert re.search(r"Phase: +Running(.|\n)*Attempt 1: +Running", out)
    # The loss is highest in the first quarter of the steps, and the accuracy in the last.
    assert re.search(r"\n +0\.6 \|█{9} +1 \| {29}█{10}\n", out)
    assert re.search(r"\n +0\.3 \|█{29}▁{10} +0\.25 \|▁{9}█{30}\n", out)

    kubelet.end(kube, pod, 1, failure("Crashed", "ZeroDivisionError", rank=0))
    kube.await_phase("job", "Failed")
    code, out, _ = dpo("status", "dpojob/job", "--watch")
    assert code == 1
    assert re.search(r"Last failure: Crashed \(rank 0.*\): ZeroDivisionError\nRemedy: .* logs job --rank 0\n", out)
    assert "ETA" not in out
    for command in ("suspend", "resume"):
        code, _, err = dpo(command, "job")
        assert (code, "has failed, so it cannot be" in err) == (1, True)
    assert kube.get("dpojob", "job")["spec"]["runPolicy"]["suspend"] is False


def test_garbage_in_the_status_neither_steers_the_terminal_nor_ends_the_job(kube, dpo):
    kube.apply(manifest())
    kube.await_phase("job", "Pending")
    curve = [{"step": step, "loss": loss} for step, loss in ((9, 1e308), (-1, 0), (5, -1e308), (2**62, 1), (3, 2))]
    training = {"attempt": 1, "step": 2**62, "totalSteps": 3, "etaSeconds": -5, "curve": curve, "activity": "Loading"}
    text = "\x1b]0;title\x07\x9b2J\u202e\nPhase: Succeeded"
    training |= {"heartbeatTime": "0000-01-01T00:00:00Z", "checkpoint": text, "warnings": [text * 99] * 12}
    write_status(kube, phase="Succeeded", training=training)

    code, out, _ = dpo("status", "job")
    assert code == 0
    assert all(line.isprintable() for line in out.split("\n"))
    assert r"\x1b]0;title\x07" in out
    assert [line.split()[1] for line in out.split("\n") if line.startswith("Phase")] != ["Succeeded:"]
    assert dpo("suspend", "job") == (0, "dpojob/job suspended\n", "")


def test_watch_and_follow_go_through_broken_connections_and_a_suspension_to_the_end(kube, dpo, tmp_path):
    kube.apply(manifest())
    # The same line twice at one instant, a line out of order, and a last one with no end.
    first = [(1.1, b"one\n"), (9.5, b"same\n"), (9.5, b"same\n"), (9.4, b"\x1b[2J\xff\n"), (9.7, b"\n")]
    with (
        log_server.serving(kube) as node,
        running(kube, tmp_path, "logs", "-f", "job") as (follower, out, err),
        running(kube, tmp_path, "status", "-w", "job") as (watcher, frames, _),
    ):
        (pod,) = kubelet.await_pods(kube, "job", 1)
        for entry in first:
            node.write(pod, *entry)
        node.cuts = [80, 70]
        kubelet.start_all(kube, "job", 1)
        eventually(lambda: out.read_text().count("\n") == 5)
        kubelet.keep_listed(kube, pod)
        assert dpo("suspend", "job")[0] == 0
        assert dpo("suspend", "job") == (0, "dpojob/job is already suspended\n", "")
        kubelet.await_deletion(kube, pod)
        node.write(pod, 20, b"saved")
        node.end(pod, 1, failure("Preempted", "Told to stop."))
        eventually(lambda: "--- Suspended" in err.read_text() and "Suspended: " in frames.read_text())

        assert dpo("resume", "job") == (0, "dpojob/job resumed\n", "")
        (pod,) = kubelet.start_all(kube, "job", 1, attempt=2)
        node.write(pod, 30, b"done\n")
        node.end(pod, 0)
        assert (follower.wait(60), watcher.wait(60)) == (0, 0)

    assert out.read_text() == "one\nsame\nsame\n\\x1b[2J\ufffd\n\nsaved\ndone\n"
    assert re.findall(r"--- (Attempt \d|Succeeded)", err.read_text()) == ["Attempt 1", "Attempt 2", "Succeeded"]
    assert re.search(r"Attempt 1: +Suspended.*\nAttempt 2: +Succeeded.*\nRestarts: +0 of 3\n$", frames.read_text())


def test_a_follower_outlasts_an_outage_and_ends_when_its_job_is_replaced(kube, monkeypatch, capsys):
    kube.apply(manifest(runPolicy={"suspend": True}))
    client = cluster.Cluster(kube.namespace, kubeconfig=str(kube.kubeconfig))
    settings, first = client._api.configuration, Job.of(client.job("job"))
    server, settings.refresh_api_key_hook = settings.host, None
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings.host = f"https://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setattr(job, "time", SimpleNamespace(sleep=lambda _: setattr(settings, "host", server)))
        assert first.again(client).metadata["uid"] == first.metadata["uid"]
    assert "Trying again" in capsys.readouterr().err

    kube("delete", "dpojob", "job")
    kube.apply(manifest(runPolicy={"suspend": True}))
    with pytest.raises(cluster.ClusterError, match="has been deleted"):
        first.again(client)


def test_rank_picks_its_pod_and_a_lost_log_does_not_hold_the_follower(kube, dpo):
    kube.apply(manifest(workers={"replicas": 2, "processesPerReplica": 2}))
    assert "Add -f to wait" in dpo("logs", "job")[2]
    with log_server.serving(kube) as node:
        pods = kubelet.start_all(kube, "job", 2)
        for index, pod in enumerate(pods):
            node.write(pod, 1, b"pod %d\n" % index)
        assert [dpo("logs", "job", "--rank", rank)[1] for rank in "12"] == ["pod 0\n", "pod 1\n"]
        assert dpo("logs", "job", "--rank=4")[::2] == (1, 'error: The DPOJob "job" has no rank 4. Its last is 3.\n')

        node.lost.add(pods[0])
        node.end(pods[0], 1, failure("BadData", "Line 3 is empty."))
        node.end(pods[1], 1, failure("BadData", "Line 3 is empty."))
        kube.await_phase("job", "Failed")
        code, out, err = dpo("logs", "job", "-f")
    assert (code, out) == (1, "")
    assert re.search(r"cannot be read.*pvc://work/out/job/logs.*\n--- Failed: Line 3 is empty", err)


def test_kubeconfig_is_read_as_kubectl_reads_it(kube, dpo, tmp_path, monkeypatch):
    kube.apply(manifest(runPolicy={"suspend": True}))
    admin = json.loads(kube.kubeconfig.read_text())
    version = "client.authentication.k8s.io/v1"
    credential = {"apiVersion": version, "kind": "ExecCredential", "status": admin["users"][0]["user"]}
    (tmp_path / "credential").write_text(json.dumps(credential))
    login = {
        "apiVersion": version,
        "command": "cat",
        "args": [str(tmp_path / "credential")],
        "interactiveMode": "Never",
    }
    mine = {
        "users": [{"name": "me", "user": {"exec": login}}],
        "contexts": [{"name": "mine", "context": {"cluster": "test", "user": "me", "namespace": kube.namespace}}],
        "current-context": "mine",
    }
    (tmp_path / "mine").write_text(json.dumps(mine))
    (tmp_path / "empty").touch()
    paths = (tmp_path / "absent", tmp_path / "empty", tmp_path / "mine", kube.kubeconfig)
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))

    assert subprocess.check_output([BIN / "kubectl", "config", "current-context"], text=True) == "mine\n"
    assert f"{kube.namespace}/job" in dpo("status", "job", flags=())[1]
    assert 'no DPOJob "job" in the namespace "default"' in dpo("status", "job", "--context=test", flags=())[2]
    assert 'no context "other". Give --context one of: mine, test' in dpo("logs", "job", "--context=other", flags=())[2]

    # Credentials that stop working are fetched again.
    client = cluster.Cluster()
    client.job("job")
    client._api.configuration.refresh_api_key_hook = None
    client._api.configuration.api_key["BearerToken"] = "Bearer expired"
    assert client.job("job")["metadata"]["name"] == "job"

    (tmp_path / "credential").unlink()
    assert "The credential plugin failed" in dpo("status", "job", flags=())[2]


def test_token_file_is_trimmed_impersonation_is_refused_and_a_pod_needs_no_kubeconfig(
    kube, plane, dpo, tmp_path, monkeypatch
):
    kube.apply(manifest(runPolicy={"suspend": True}))
    config = json.loads(kube.kubeconfig.read_text())
    token, file = config["users"][0]["user"]["token"], tmp_path / "token"

    def status(content, **user):
        file.write_text(content)
        config["users"][0]["user"] = {"tokenFile": str(file)} | user
        (tmp_path / "config").write_text(json.dumps(config))
        return dpo("status", "job", flags=(f"--kubeconfig={tmp_path / 'config'}", "-n", kube.namespace))

    assert f"{kube.namespace}/job" in status(f"{token}\n")[1]
    error = status(f"{token}\nmore")[2]
    assert "line break" in error and token not in error
    assert "impersonates" in status(token, **{"as": "viewer"})[2]

    (tmp_path / "namespace").write_text(kube.namespace)
    (tmp_path / "ca.crt").write_bytes(Path(config["clusters"][0]["cluster"]["certificate-authority"]).read_bytes())
    monkeypatch.setattr(cluster.config_file, "ACCOUNT", tmp_path)
    monkeypatch.setattr(cluster.config_file, "DEFAULT", str(tmp_path / "absent"))
    for name, value in (("SERVICE_HOST", "127.0.0.1"), ("SERVICE_PORT", plane.port)):
        monkeypatch.setenv(f"KUBERNETES_{name}", str(value))
    monkeypatch.setenv("KUBECONFIG", "")
    assert f"{kube.namespace}/job" in dpo("status", "job", flags=())[1]


def test_errors_say_what_is_wrong(kube, plane, dpo, tmp_path, monkeypatch):
    def error(*arguments):
        code, out, err = dpo("status", "job", *arguments)
        assert (code, out, err.count("\n")) == (1, "", 1)
        return err

    nobody = plane.client("nobody", kube("create", "token", "default").strip())
    assert 'cannot get resource "dpojobs"' in error(f"--kubeconfig={nobody.kubeconfig}")
    assert "Log in again" in error(f"--kubeconfig={plane.client('stranger', 'wrong').kubeconfig}")
    assert "missing or empty" in error(f"--kubeconfig={tmp_path / 'config'}")
    for text in ("token: [secret", "secret", "contexts: 3"):
        (tmp_path / "config").write_text(text)
        assert re.fullmatch(
            "error: Cannot use the kubeconfig(?!.*secret).*\n", error(f"--kubeconfig={tmp_path}/config")
        )
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        there = f"127.0.0.1:{closed.getsockname()[1]}"
        (tmp_path / "config").write_text(kube.kubeconfig.read_text().replace(f"127.0.0.1:{plane.port}", there))
        assert f"Cannot reach the cluster at https://{there}" in error(f"--kubeconfig={tmp_path / 'config'}")
    monkeypatch.setattr(cluster, "API_VERSION", "absent.dpojob.dev/v1")
    assert "has no DPOJob resource. Install the chart" in error()
    assert dpo("render", "job.yaml")[::2] == (2, "error: render uses no cluster, so it takes no --namespace\n")


def test_help_loads_no_library_and_the_plugin_needs_no_extra():
    program = (
        "import sys, dpojob_cli.main; assert not {'pydantic', 'kubernetes', 'yaml'} & set(sys.modules);"
        "from dpojob_cli.plugin import check, logs, status, suspension; import dpojob_cli.check.command;"
        "assert not {'kopf', 'psutil', 'torch', 'tqdm', 'numpy', 'filelock'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
