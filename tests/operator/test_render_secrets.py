"""The trainer hides every value that the rendered pod takes from a Secret."""

import os

from dpojob_trainer.runtime.redaction import redact
from tests.support.rendered import pod_of

SECRETS = {name: {"k": f"{name}-value"} for name in ("named", "whole", "template", "judge")}


def environment_of(container):
    """By Kubernetes' rules, with one key in each object."""
    environment = {}
    for source in container["envFrom"]:
        data = SECRETS[source["secretRef"]["name"]] if "secretRef" in source else {"k": "public-value"}
        environment |= {source.get("prefix", "") + key: value for key, value in data.items()}
    for variable in container["env"]:
        reference = variable.get("valueFrom", {}).get("secretKeyRef")
        literal = variable.get("value", "").replace("$$", "$")
        environment[variable["name"]] = SECRETS[reference["name"]][reference["key"]] if reference else literal
    return environment


def test_values_from_secrets_are_hidden_under_any_name_and_others_stay(tmp_path, monkeypatch):
    def variable(name, secret):
        return {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": "k"}}}

    sources = {
        "mounted": {"secret": {"secretName": "any"}},
        "projected": {"projected": {"sources": [{"secret": {"name": "any"}}]}},
        "settings": {"configMap": {"name": "any"}},
    }
    for name in sources:
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(f"{name}-value\n")
    mounts = [{"name": name, "mountPath": str(tmp_path / name)} for name in sources]
    template = {
        "containers": [{"name": "trainer", "env": [variable("B", "template")], "volumeMounts": mounts}],
        "volumes": [{"name": name, **source} for name, source in sources.items()],
    }
    env_from = [{"secretRef": {"name": "whole"}, "prefix": "MY_"}, {"configMapRef": {"name": "any"}}]
    http = {"url": "http://judge/v1", "model": "wise", "apiKeySecret": {"name": "judge", "key": "k"}}
    pod = pod_of(
        workers={"env": [variable("A", "named")], "envFrom": env_from, "podTemplate": {"spec": template}},
        online={"judge": {"http": http}},
    )

    monkeypatch.setattr(os, "environ", environment_of(pod["containers"][0]))
    text = " ".join(f"{name}-value" for name in (*SECRETS, *sources, "public"))
    assert redact(text) == "<A> <k> <B> <DPOJOB_JUDGE_API_KEY> <file> <file> settings-value public-value"
