"""The objects that the operator makes for a spec."""

import json

from dpojob_api.lifecycle.restart import begin_attempt, new_history
from dpojob_api.spec.manifest import parse
from dpojob_api.status.status import now
from dpojob_operator.render.defaults import Defaults
from dpojob_operator.render.objects import render_objects
from tests.support.manifests import manifest


def render(defaults=None, **spec):
    job = parse(manifest(**spec))
    history = begin_attempt(new_history(job.spec, now(), None, "trainer:test"), job.spec, now())
    return {it["kind"]: it for it in render_objects(job, history, Defaults.model_validate(defaults or {}))}


def pod_of(**spec):
    return render(**spec)["Job"]["spec"]["template"]["spec"]


def mounted(pod):
    volumes = {it["name"]: {k: v for k, v in it.items() if k != "name"} for it in pod["volumes"]}
    return {it["mountPath"]: volumes[it["name"]] for it in pod["containers"][0]["volumeMounts"]}


def job_file(kube, attempt):
    return json.loads(kube.get("configmap", f"job-{attempt}")["data"]["job.json"])
