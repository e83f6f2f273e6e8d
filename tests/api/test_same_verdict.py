"""`kubectl apply`, on a real API server, and `dpojob run` accept and refuse the same files."""

import json
import re

import pytest

from dpojob_api.codegen.crd import spec_schema
from dpojob_api.spec.manifest import ManifestError, parse
from tests.support.manifests import manifest, overlay
from tests.support.verdicts import verdicts

HEAD = """\
apiVersion: dpojob.dev/v1alpha1
kind: DPOJob
metadata: {name: job}
spec:
  model: {source: org/model}
  data: {train: {source: train.jsonl}}
  output: {destination: pvc://work/out}
  workers:
    gpusPerReplica: 0
"""


@pytest.mark.parametrize(
    ("text", "rate"),
    [("5e-7", 5e-7), ("5E-07", 5e-7), ("5.0e-7", 5e-7), (".5", 0.5), ("1", 1), ("1e+1", 10), ("1_0", 10), ("010", 8)],
)
def test_numbers_are_read_alike(plane, tmp_path, text, rate):
    theirs, ours = verdicts(plane, tmp_path, f"{HEAD}  training: {{learningRate: {text}}}\n")
    assert theirs == ours
    assert ours.training.learning_rate == rate


SCALARS = """
    y Y n yes No ON off true tRuE ~ null 32 32.0 32.5 +32 1e3 0x20 0o17 0b11 017 089 1_000 _1 1:30 2026-01-01 1e999
    .inf .nan '32' "true" = 1.2.3 -1 0 99999999999999999999 [] {} ""
"""


@pytest.mark.parametrize("field", ["training: {globalBatchSize: %s}", "training: {packing: %s}", "  image: %s"])
def test_every_kind_of_yaml_scalar_gets_one_verdict_and_one_value(plane, tmp_path, field):
    for scalar in SCALARS.split():
        theirs, ours = verdicts(plane, tmp_path, f"{HEAD}  {field % scalar}\n")
        assert (isinstance(theirs, str) and isinstance(ours, str)) or theirs == ours, scalar


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + HEAD,
        HEAD.replace("\n", "\r\n"),
        f"---\n{HEAD}---\n",
        HEAD + "  lora:\n",
        HEAD.replace("org/model", "s3://my.bucket").replace("pvc://work/out", "s3://bucket/a b/out/"),
        HEAD.replace("train.jsonl", "'s3://bucket/data/**/part-[0-9].jsonl'"),
        HEAD + "    scratch: {persistentVolumeClaim: {claimName: cache}}\n",
        HEAD + "    scratch: {emptyDir: {}}\n",
        HEAD + "  loss: {type: exo_pair, labelSmoothing: 1e-3}\n  reference: {sync: {}}\n  lisa: {}\n",
        HEAD + "  lora: {}\n  loss: {beta: null}\n",
        HEAD + "    resources: {requests: &r {cpu: 2, memory: 1Gi}, limits: {<<: *r, cpu: 4}}\n",
        HEAD + "  zero: {overrides: {zero_optimization: {reduce_bucket_size: 5e8, offload_param: {pin_memory: no}}}}\n",
        HEAD + "  training: {resumeFrom: s3://bucket/run/checkpoints/step-00000002}\n",
        HEAD + "  surprise:\n",
        HEAD + "    resources: {limits: {cpu: null}}\n",
        HEAD + "status: {phase: Running}\n",
        HEAD.replace("{name: job}", "{name: job, labels: {a.b/c: d}, annotations: {Example.com/Note: any text}}"),
        HEAD.replace("{name: job}", "{name: job, creationTimestamp: null}"),
        HEAD.replace("{name: job}", f"{{name: {'a' * 52}}}"),
    ],
)
def test_both_accept(plane, tmp_path, text):
    theirs, ours = verdicts(plane, tmp_path, text)
    assert not isinstance(theirs, str), theirs
    assert theirs == ours


def test_only_dpojob_refuses_a_repeated_key_whose_first_value_kubectl_drops(plane, tmp_path):
    theirs, ours = verdicts(plane, tmp_path, HEAD + "  loss: {type: ipo}\n  loss: {beta: 0.3}\n")
    assert (theirs.loss.type, theirs.loss.beta) == ("sigmoid", 0.3)
    assert 'line 11: "loss" is also on line 10' in ours


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ("{name: job}", f"{{name: {'a' * 53}}}", "metadata.name"),
        ("{name: job}", "{name: 7b}", "metadata.name"),
        ("{name: job}", "{name: llama-3.1}", "metadata.name"),
        ("{name: job}", "{name: Job}", "metadata.name"),
        ("{name: job}", "{name: job, label: {a: b}}", "metadata.label"),
        ("{name: job}", "{name: job, labels: {a: not valid}}", "metadata.labels"),
        ("{name: job}", "{name: job, labels: {a: 1}}", "metadata.labels"),
        ("spec:", "specs: {}\nspec:", "specs"),
        ("gpusPerReplica: 0", "gpus_per_replica: 0", "gpus_per_replica"),
        ("gpusPerReplica: 0", "replicas: 1", "spec.workers.gpusPerReplica"),
        ("gpusPerReplica: 0", "gpusPerReplica: 0\n   replicas: 1", "line"),
    ],
)
def test_both_refuse_and_name_the_place(plane, tmp_path, old, new, field):
    for complaint in verdicts(plane, tmp_path, HEAD.replace(old, new)):
        assert isinstance(complaint, str) and field in complaint


EVAL = {"source": "eval.jsonl"}
BROKEN_RULES = [
    ("model.source", {"model": {"source": "gs://bucket/model"}}),
    ("model.source", {"model": {"source": "s3://key:secret@bucket/model"}}),
    ("model.revision", {"model": {"source": "s3://bucket/model", "revision": "main"}}),
    ("model.source", {"model": {"source": "hf://no-owner"}}),
    ("model.revision", {"model": {"revision": "main"}}),
    ("data.train.source", {"data": {"train": {"source": "hf://no-owner"}}}),
    ("data.eval.source", {"data": {"eval": {"source": "pvc://Bad_Claim/x"}}}),
    ("data.evalFraction", {"data": {"eval": EVAL, "evalFraction": 0.1}}),
    ("data.maxPromptLength", {"data": {"maxPromptLength": 8192}}),
    ("loss.beta", {"loss": {"beta": 0}}),
    ("model.adapter", {"model": {"adapter": "s3:///adapter"}}),
    ("model.chatTemplateFrom", {"model": {"chatTemplateFrom": "gs://bucket/chat.jinja"}}),
    ("model.chatTemplateFrom", {"model": {"chatTemplateFrom": "org/instruct", "chatTemplate": "{{ messages }}"}}),
    ("reference.source", {"reference": {"source": "hf://no-owner"}}),
    ("reference.sync", {"reference": {"source": "org/other", "sync": {}}, "lora": {}}),
    ("lisa", {"lisa": {}, "lora": {}}),
    ("training.offloadActivations", {"training": {"offloadActivations": True, "gradientCheckpointing": False}}),
    ("training.sequenceParallel", {"training": {"sequenceParallel": 2}}),
    (
        "training.sequenceParallel",
        {"training": {"sequenceParallel": 4}, "workers": {"replicas": 3, "gpusPerReplica": 2}},
    ),
    ("training.sequenceParallel", {"training": {"sequenceParallel": 2, "packing": False}, "workers": {"replicas": 2}}),
    ("loss.labelSmoothing", {"loss": {"labelSmoothing": 0.1}}),
    ("loss.labelSmoothing", {"loss": {"type": "exo_pair"}}),
    ("loss.labelSmoothing", {"loss": {"terms": [{"type": "sigmoid"}, {"type": "exo_pair"}]}}),
    ("loss.terms", {"loss": {"type": "ipo", "terms": [{"type": "sigmoid"}]}}),
    ("loss.sftWeight", {"loss": {"type": "kto", "sftWeight": 1}}),
    ("loss.ldAlpha", {"loss": {"type": "sft", "ldAlpha": 0.5}}),
    ("loss.ldAlpha", {"loss": {"terms": [{"type": "sigmoid"}, {"type": "orpo"}], "ldAlpha": 0}}),
    ("loss.gamma", {"loss": {"gamma": 1}}),
    ("loss.dpopLambda", {"loss": {"terms": [{"type": "simpo"}], "dpopLambda": 1}}),
    ("loss.desirableWeight", {"loss": {"desirableWeight": 2}}),
    ("loss.undesirableWeight", {"loss": {"type": "sft", "undesirableWeight": 2}}),
    ("loss", {"loss": {"type": "simpo"}, "online": {"judge": {"similarity": {"column": "a"}}}}),
    ("data.train", {"data": {"mix": [EVAL]}}),
    ("data.train", {"data": {"train": None}}),
    ("data.columns", {"data": {"train": None, "mix": [EVAL | {"columns": {}}], "columns": {"weight": "w"}}}),
    ("data.maxSamples", {"data": {"train": None, "mix": [EVAL], "maxSamples": 5}}),
    ("data.mix[1].source", {"data": {"train": None, "mix": [EVAL, {"source": "hf://no-owner"}]}}),
    ("data.columns.completion", {"data": {"columns": {"completion": "a", "chosen": "b"}}}),
    ("loss.betta", {"loss": {"betta": 1}}),
    ("lora.targetModules", {"lora": {"targetModules": ["all-linear", "lm_head"]}}),
    ("training.maxSteps", {"training": {"epochs": 1, "maxSteps": 1}}),
    ("training.warmupRatio", {"training": {"warmupSteps": 1, "warmupRatio": 0.1}}),
    ("training.evalEverySteps", {"training": {"evalEverySteps": 1}}),
    ("training.resumeFrom", {"training": {"resumeFrom": "hf://org/run"}}),
    ("training.resumeFrom", {"training": {"resumeFrom": "pvc://work/../step-00000002"}}),
    ("zero.offloadOptimizer", {"zero": {"stage": 0, "offloadOptimizer": True}}),
    ("zero.offloadParameters", {"zero": {"stage": 2, "offloadParameters": True}}),
    ("gradient_clipping", {"zero": {"overrides": {"gradient_clipping": 2}}}),
    ("bf16", {"zero": {"overrides": {"bf16": {}}}}),
    ("zero_optimization.stage", {"zero": {"overrides": {"zero_optimization": {"stage": 2}}}}),
    ("zero_optimization", {"zero": {"overrides": {"zero_optimization": True}}}),
    ("offload_param.device", {"zero": {"overrides": {"zero_optimization": {"offload_param": {"device": "nvme"}}}}}),
    ("workers.processesPerReplica", {"workers": {"gpusPerReplica": 1, "processesPerReplica": 2}}),
    ("workers.env[0].valueFrom", {"workers": {"env": [{"name": "A", "value": "", "valueFrom": {}}]}}),
    ("workers.envFrom[0].secretRef", {"workers": {"envFrom": [{}]}}),
    ("workers.resources.limits.memory", {"workers": {"resources": {"limits": {"memory": "8GB"}}}}),
    ("output.destination", {"output": {"destination": "pvc://work/../etc"}}),
    ("output.destination", {"output": {"destination": "s3://bucket/a/../b"}}),
    ("output.destination", {"output": {"destination": "s3://bucket//out"}}),
    ("workers.scratch.persistentVolumeClaim", {"workers": {"scratch": {}}}),
    ("workers.scratch.persistentVolumeClaim", {"workers": {"scratch": {"emptyDir": {}, "nfs": {"server": "a"}}}}),
    ("output.mergeAdapter", {"output": {"mergeAdapter": True}}),
    *(("output.hub.repo", {"output": {"hub": {"repo": repo}}}) for repo in ("tuned", "hf://a/b", "a/b--c", "a/b.git")),
    ("model.quantization", {"model": {"quantization": "nf4"}}),
]


@pytest.mark.parametrize(("field", "spec"), BROKEN_RULES, ids=[case[0] for case in BROKEN_RULES])
def test_both_refuse_a_broken_rule_and_name_its_field(plane, tmp_path, field, spec):
    for complaint in verdicts(plane, tmp_path, json.dumps(manifest(**spec))):
        assert isinstance(complaint, str) and field in complaint


def mutations(schema):
    """For each field at any depth, values of each type, and values on both sides of each bound."""
    yield from (1, 0.5, True, "text", "", [], {"surprise": 1})
    for bound in ("minimum", "maximum"):
        if bound in schema:
            yield from (schema[bound] + offset for offset in (-1, 0, 1))
    if 0 < schema.get("maxLength", 0) < 2000:
        yield from ("a" * (schema["maxLength"] + offset) for offset in (0, 1))
    yield from schema.get("enum", ())
    for name, field in schema.get("properties", {}).items():
        required = {key: "a" for key in schema.get("required", ()) if key in ("name", "key")}
        yield from (required | {name: value} for value in mutations(field))
    if "items" in schema:
        yield from ([value] for value in mutations(schema["items"]))
    if "additionalProperties" in schema:
        yield from ({"cpu": value} for value in mutations(schema["additionalProperties"]))


def test_both_agree_on_every_field_with_every_kind_of_value(plane):
    jobs = [overlay(manifest(f"m{n}"), {"spec": spec}) for n, spec in enumerate(mutations(spec_schema()))]
    documents = "".join(f"---\n{json.dumps(job)}\n" for job in jobs)
    result = plane.admin.attempt("apply", "--dry-run=server", "-o", "name", "-f", "-", stdin=documents)
    accepted = set(re.findall(r"dpojob.dev/(m\d+)", result.stdout))

    def we_accept(job):
        try:
            return bool(parse(job))
        except ManifestError:
            return False

    assert 100 < len(accepted) < len(jobs) - 500
    assert [job["spec"] for job in jobs if we_accept(job) != (job["metadata"]["name"] in accepted)] == []
