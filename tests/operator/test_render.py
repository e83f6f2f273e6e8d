import json

import pytest

from dpojob_api.status.failures import JobError
from tests.support.rendered import mounted, pod_of, render


def test_trainer_is_told_its_node():
    env = render()["Job"]["spec"]["template"]["spec"]["containers"][0]["env"]
    assert {"name": "DPOJOB_NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}} in env


def test_gpu_pod_gets_its_gpus_shared_memory_a_home_and_its_timeouts():
    workers = {"gpusPerReplica": 8, "resources": {"limits": {"memory": "1Ti"}}}
    pod = pod_of(workers=workers, timeouts={"stallSeconds": 600, "shutdownSeconds": 45})
    (container,) = pod["containers"]
    env = {variable["name"]: variable.get("value") for variable in container["env"]}

    assert container["resources"] == {"limits": {"memory": "1Ti", "nvidia.com/gpu": 8}}
    assert mounted(pod)["/dev/shm"] == {"emptyDir": {"medium": "Memory"}}
    assert mounted(pod)[env["HOME"]] == {"emptyDir": {}}
    assert (env["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"], pod["terminationGracePeriodSeconds"]) == ("660", 60)


def test_each_claim_is_mounted_once_and_only_the_destinations_is_writable():
    volumes = mounted(pod_of(output={"destination": "pvc://results/a"}))
    assert {path: volume for path, volume in volumes.items() if path.startswith("/mnt")} == {
        "/mnt/pvc/results": {"persistentVolumeClaim": {"claimName": "results"}},
        "/mnt/pvc/work": {"persistentVolumeClaim": {"claimName": "work", "readOnly": True}},
    }


def test_claim_of_the_checkpoint_to_resume_from_is_mounted_read_only():
    objects = render(training={"resumeFrom": "pvc://earlier/run/checkpoints/step-00000002"})
    path = json.loads(objects["ConfigMap"]["data"]["job.json"])["volumes"]["earlier"]
    volume = mounted(objects["Job"]["spec"]["template"]["spec"])[path]
    assert volume == {"persistentVolumeClaim": {"claimName": "earlier", "readOnly": True}}


def test_job_with_only_s3_locations_mounts_no_claim_and_its_keys_stay_in_their_secret():
    objects = render(
        model={"source": "s3://b/model"},
        data={"train": {"source": "s3://b/pairs.jsonl"}},
        output={"destination": "s3://b/out"},
        workers={"replicas": 2, "envFrom": [{"secretRef": {"name": "s3-keys"}}]},
    )
    pod = objects["Job"]["spec"]["template"]["spec"]
    assert "persistentVolumeClaim" not in json.dumps(pod) and "s3-keys" not in json.dumps(objects["ConfigMap"])
    assert pod["containers"][0]["envFrom"][0] == {"secretRef": {"name": "s3-keys"}}


@pytest.mark.parametrize("scratch", [{"hostPath": {"path": "/nvme"}}, {"persistentVolumeClaim": {"claimName": "work"}}])
def test_scratch_holds_the_caches_and_a_claim_that_is_also_read_stays_one_volume(scratch):
    pod = pod_of(workers={"scratch": scratch}, output={"destination": "s3://b/out"})
    (container,) = pod["containers"]
    env = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert mounted(pod)["/mnt/scratch"] == scratch and json.dumps(pod["volumes"]).count('"work"') == 1
    assert all(env[name].startswith("/mnt/scratch/") for name in ("DPOJOB_CACHE", "HF_HUB_CACHE"))
    modes = {mount["mountPath"]: mount.get("readOnly", False) for mount in container["volumeMounts"]}
    assert (modes["/mnt/pvc/work"], modes["/mnt/scratch"]) == (True, False)


def test_users_variables_win_stay_literal_and_keep_out_of_the_config_map():
    objects = render(workers={"env": [{"name": "USER", "value": "hunter$(HOME)"}]})
    env = objects["Job"]["spec"]["template"]["spec"]["containers"][0]["env"]
    assert [variable["value"] for variable in env if variable["name"] == "USER"] == ["hunter$$(HOME)"]
    assert "hunter" not in json.dumps(objects["ConfigMap"])


def test_config_map_holds_the_spec_and_the_zero_config():
    data = render(zero={"stage": 2}, loss={"beta": 0.3})["ConfigMap"]["data"]
    assert json.loads(data["job.json"])["spec"]["loss"]["beta"] == 0.3
    assert json.loads(data["deepspeed.json"])["zero_optimization"]["stage"] == 2


def test_role_is_bound_to_a_borrowed_service_account():
    objects = render(workers={"serviceAccountName": "cloud"})
    assert "ServiceAccount" not in objects
    assert objects["RoleBinding"]["subjects"] == [{"kind": "ServiceAccount", "name": "cloud"}]
    assert objects["Job"]["spec"]["template"]["spec"]["serviceAccountName"] == "cloud"


def test_pod_template_adds_to_the_pod_and_can_supply_the_destination():
    trainer = {"name": "trainer", "volumeMounts": [{"name": "nfs", "mountPath": "/shared"}]}
    nfs, shm = {"nfs": {"server": "files", "path": "/"}}, {"emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}}
    template = {
        "tolerations": [{"operator": "Exists"}],
        "containers": [trainer],
        "volumes": [{"name": "nfs", **nfs}, {"name": "shm", **shm}],
    }
    pod = pod_of(workers={"podTemplate": {"spec": template}}, output={"destination": "/shared/out"})
    assert pod["tolerations"] == [{"operator": "Exists"}]
    assert pod["containers"][0]["image"] == "trainer:test"
    assert (mounted(pod)["/shared"], mounted(pod)["/dev/shm"]) == (nfs, shm)


@pytest.mark.parametrize("destination", ["out", "/out", "~/out", "/tmp/out", "/mnt/pvc/work/../x", "/mnt/pvc/workshop"])
def test_destination_off_a_lasting_volume_is_refused(destination):
    with pytest.raises(JobError, match="would vanish"):
        render(output={"destination": destination})


@pytest.mark.parametrize(
    "template",
    [
        {"spec": {"restartPolicy": "OnFailure"}},
        {"spec": {"containers": [{"name": "main"}]}},
        {"spec": {"containers": "trainer"}},
        {"spec": {"containers": [7]}},
        {"spec": []},
        {"metadata": {"labels": {"dpojob.dev/name": "other"}}},
    ],
)
def test_pod_template_that_would_break_the_job_is_refused(template):
    with pytest.raises(JobError, match=r"workers\.podTemplate"):
        render(workers={"podTemplate": template})


def test_gpus_in_resources_are_refused():
    with pytest.raises(JobError, match="gpusPerReplica"):
        render(workers={"resources": {"limits": {"nvidia.com/gpu": 1}}})


@pytest.mark.parametrize(
    ("pod", "container", "read_only"),
    [
        ({}, {"capabilities": {"add": ["IPC_LOCK"]}}, True),
        ({}, {"readOnlyRootFilesystem": False}, False),
        ({"runAsUser": 0, "runAsNonRoot": False}, {}, False),
        ({}, {"runAsUser": 0, "runAsNonRoot": False}, False),
        ({"runAsUser": 0, "runAsNonRoot": False}, {"runAsUser": 7}, True),
        ({"runAsUser": 0, "runAsNonRoot": False}, {"readOnlyRootFilesystem": True}, True),
    ],
)
def test_root_file_system_is_read_only_unless_the_template_asks_for_root_or_says_otherwise(pod, container, read_only):
    template = {"securityContext": pod, "containers": [{"name": "trainer", "securityContext": container}]}
    context = pod_of(workers={"podTemplate": {"spec": template}})["containers"][0]["securityContext"]
    assert context.get("readOnlyRootFilesystem", False) == read_only
    assert context["capabilities"] == {"drop": ["ALL"], **container.get("capabilities", {})}


def test_template_that_mounts_var_tmp_itself_replaces_that_mount():
    trainer = {"name": "trainer", "volumeMounts": [{"name": "var-tmp", "mountPath": "/var/tmp"}]}
    template = {"containers": [trainer], "volumes": [{"name": "var-tmp", "hostPath": {"path": "/nvme"}}]}
    assert mounted(pod_of(workers={"podTemplate": {"spec": template}}))["/var/tmp"] == {"hostPath": {"path": "/nvme"}}


def test_users_text_reaches_neither_a_command_nor_an_expansion():
    text = "$(HOME); `id`"
    pod = pod_of(
        model={"source": f"pvc://work/{text}", "chatTemplate": text},
        output={"destination": f"pvc://work/out/{text}"},
        workers={"env": [{"name": "A", "value": text}]},
    )
    assert pod["containers"][0]["env"].pop() == {"name": "A", "value": "$$(HOME); `id`"}
    assert "`id`" not in json.dumps(pod)


def test_clusters_defaults_fill_in_and_the_jobs_own_settings_win():
    def variables(**values):
        return [{"name": name, "value": value} for name, value in values.items()]

    defaults = {
        "env": variables(NCCL_DEBUG="WARN", NCCL_IB_HCA="$(A)", TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC="1"),
        "tolerations": [{"key": "gpu"}],
        "nodeSelector": {"pool": "gpu", "zone": "a"},
        "imagePullSecrets": [{"name": "shared"}],
    }
    assert pod_of(defaults=defaults)["tolerations"] == [{"key": "gpu"}]

    own = {"tolerations": [{"key": "spot"}], "nodeSelector": {"pool": "spot"}, "imagePullSecrets": [{"name": "mine"}]}
    workers = {"gpusPerReplica": 1, "env": variables(NCCL_DEBUG="INFO"), "podTemplate": {"spec": own}}
    pod = pod_of(defaults=defaults, workers=workers)
    expected = variables(NCCL_DEBUG="INFO", NCCL_IB_HCA="$$(A)", TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC="360")
    assert [
        variable for variable in pod["containers"][0]["env"] if variable["name"] in json.dumps(expected)
    ] == expected
    assert (pod["tolerations"], pod["nodeSelector"]) == ([{"key": "spot"}], {"pool": "spot", "zone": "a"})
    assert pod["imagePullSecrets"] == [{"name": "shared"}, {"name": "mine"}]


def test_cluster_can_do_without_the_network_policy_and_assign_the_user_itself():
    objects = render({"networkPolicy": False, "uidFromPlatform": True})
    context = objects["Job"]["spec"]["template"]["spec"]["securityContext"]
    assert "NetworkPolicy" not in objects and context["runAsNonRoot"]
    assert not context.keys() & {"runAsUser", "runAsGroup", "fsGroup"}
