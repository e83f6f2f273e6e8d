"""`dpojob evaluate` gives a run's own figures for its export, and those of plain transformers for any other model."""

import gc
import json
import shutil
import subprocess
import weakref
from functools import partial
from statistics import fmean

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from dpojob_api.reports.evaluate import EvaluateReport
from dpojob_api.spec.loss import Loss
from dpojob_cli import evaluate as command
from tests.support import chat_models, fluent, online_jobs, tiny
from tests.support.command import DPOJOB
from tests.support.compare import OBJECTIVES
from tests.support.evaluate_command import evaluate, write_job
from tests.support.hub_server import TOKEN, as_in_a_pod
from tests.support.manifests import CONVERSATIONS, PLAIN_TEXT, overlay, read_metrics
from tests.support.plain_loop import losses, read_pairs
from tests.support.ranks import SHARD_EVERYTHING, job_config, train
from tests.support.sweeps import exhaustive

TRAINING = {"training": {"globalBatchSize": 4, "maxSteps": 3, "learningRate": 1e-3}}
HELD_OUT = {"data": PLAIN_TEXT | {"eval": {"source": "pvc://work/eval.jsonl"}}}
JUDGED = {"evaluation": {"judge": {"similarity": {"column": "chosen"}}}}
LORA = {"lora": {"rank": 2, "alpha": 32}}
SHARDED = {"zero": {"stage": 3, "overrides": SHARD_EVERYTHING}}
FRACTION = {"data": {"eval": None, "evalFraction": 0.3}}


def merged(*specs):
    return overlay(merged(*specs[:-1]), specs[-1]) if specs else {}


def lines(folder, name):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def files(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in (folder, *folder.rglob("*"))}


def assert_is_the_runs_last(report, run, tolerance=1e-4):
    assert report.keys() <= EvaluateReport.__annotations__.keys() and not report["collapsed"]
    evaluations, checks = run.metrics("eval"), run.metrics("answers")
    assert evaluations[-1]["loss"] != pytest.approx(evaluations[0]["loss"], abs=10 * tolerance)
    expected = {"startEvalMetrics": evaluations[0], "evalMetrics": evaluations[-1], "answerMetrics": checks[-1]}
    for key, line in expected.items():
        figures = {name: value for name, value in line.items() if name not in ("step", "split") and value is not None}
        assert report[key] == pytest.approx(figures, abs=tolerance, rel=1e-6), key


def allowing_only(most, _rank):
    """Fails a rank that makes an optimizer, or loads a model while it holds `most` already."""
    from dpojob_trainer.engine import engine
    from dpojob_trainer.model.loader import ModelLoader

    load, loaded = ModelLoader.load, []

    def counting_load(*arguments):
        gc.collect()
        assert sum(weight() is not None for weight in loaded) < most
        model = load(*arguments)
        loaded.append(weakref.ref(model.model.layers[0].mlp.up_proj.weight))
        return model

    ModelLoader.load, engine.Optimizer = counting_load, None


ONE_AT_A_TIME = partial(allowing_only, 1)
FINISHED = merged(fluent.SPEC, TRAINING, LORA, JUDGED, SHARDED, FRACTION)


@pytest.fixture(scope="module")
def finished(fluent_work, tmp_path_factory):
    return train(fluent_work, tmp_path_factory.mktemp("finished"), 1, **FINISHED)


def test_command_gives_the_runs_last_evaluation_and_leaves_its_destination_alone(fluent_work, finished, tmp_path):
    # It would neither report to a tracker, upload, nor wait to be resumed.
    unused = {
        "training": {"reportTo": ["tensorboard"]},
        "output": {"hub": {"repo": "org/name"}},
        "runPolicy": {"suspend": True},
        "workers": {"env": [{"name": "HF_HUB_OFFLINE", "value": "1"}]},
    }
    file = write_job(finished.out.parent, overlay(FINISHED, unused))
    before, options = files(finished.out), ["--volume", f"work={fluent_work}", "--json", "--to", "kept"]
    done = subprocess.run([DPOJOB, "evaluate", file, *options], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report, kept = json.loads(done.stdout), tmp_path / "kept"
    assert_is_the_runs_last(report, finished)
    assert (report["model"], report["report"]) == (str(finished.out / "model"), str(kept / "report.html"))
    assert "winRate" in report["answerMetrics"] and not report["warnings"] and files(finished.out) == before

    ours, theirs = (lines(folder, "evaluation.jsonl") for folder in (kept, finished.out))
    assert ours == [pytest.approx(pair | {"step": 1}, abs=1e-4) for pair in theirs] and len(ours) == report["heldOut"]
    ours, theirs = (lines(folder, "answers.jsonl") for folder in (kept, finished.out))
    assert ours == [line | {"step": min(line["step"], 1)} for line in theirs if line["step"] in (0, 3)]
    assert [line["step"] for line in read_metrics(kept, "eval")] == [0, 1]
    assert "with no training" in (kept / "report.html").read_text()


def test_adapter_gives_the_same_on_sharded_ranks_that_hold_one_model_and_no_optimizer(fluent_work, finished):
    options = ("--json", "--model", finished.out / "adapter")
    result = evaluate(fluent_work, finished.out.parent, FINISHED, *options, ranks=2, tamper=ONE_AT_A_TIME)
    assert result.code == 0
    assert_is_the_runs_last(result.report, finished)


@pytest.mark.parametrize("name", ["sft", "kto", exhaustive("simpo"), exhaustive("orpo")])
@pytest.mark.matrix
def test_other_objectives_give_their_runs_last_evaluation_and_a_report(work, tmp_path, name):
    spec = merged(TRAINING, LORA, HELD_OUT, OBJECTIVES[name])
    run = train(work, tmp_path, 1, **spec)
    assert_is_the_runs_last(evaluate(work, tmp_path, spec, "--json").report, run)
    result = evaluate(work, tmp_path, spec, "--to", tmp_path / "kept")
    for text in (result.printed, (tmp_path / "kept" / "report.html").read_text()):
        assert ("perplexity" in text.lower()) == (name == "sft") != ("reward accuracy" in text.lower())


def test_rows_that_the_run_trained_on_are_not_evaluated_even_with_its_checkpoints_gone(fluent_work, finished, tmp_path):
    shutil.copytree(finished.out, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoints"))
    result = evaluate(fluent_work, tmp_path, FINISHED, "--json", "--set", "data.evalFraction=0.5")
    report = result.report
    assert (result.code, report["heldOut"]) == (0, 0) and "evalMetrics" not in report
    assert "data.evalFraction was 0.3, and is now 0.5" in report["warnings"][0]
    assert "may have trained on the rows" in report["warnings"][1]


@pytest.mark.exhaustive
def test_run_that_split_its_rows_by_its_own_seed_keeps_that_split(fluent_work, tmp_path, monkeypatch):
    with monkeypatch.context() as as_an_earlier_release:
        as_an_earlier_release.setattr("dpojob_trainer.destination.identity.SPLIT_SEED", None)
        run = train(fluent_work, tmp_path, 1, **(spec := overlay(FINISHED, {"training": {"seed": 7}})))
    assert_is_the_runs_last(evaluate(fluent_work, tmp_path, spec, "--json").report, run)


def test_another_models_figures_are_those_of_plain_transformers(work, tmp_path, monkeypatch):
    """Under TR-DPO, against reference.source, from model.adapter, and for a job that has never run."""
    other, adapter = tiny.save_model(tmp_path / "other", "qwen3", 3), tiny.save_adapter(tmp_path / "a", work / "model")
    reference = {"source": str(tiny.save_model(tmp_path / "reference", seed=2)), "sync": {}}
    spec = HELD_OUT | {"model": {"adapter": str(adapter)}, "reference": reference, "zero": {"stage": 1}}
    monkeypatch.chdir(tmp_path)
    result = evaluate(work, tmp_path, spec, "--model", "other", "--to", "kept", tamper=ONE_AT_A_TIME)
    assert result.code == 0 and not (tmp_path / "out").exists()

    load = AutoModelForCausalLM.from_pretrained
    pairs = list(read_pairs(job_config(work, "out"), "pvc://work/eval.jsonl"))
    models = PeftModel.from_pretrained(load(work / "model"), adapter), load(other)
    for line, model in zip(read_metrics(tmp_path / "kept", "eval"), models, strict=True):
        _, margins, sides = losses(model, load(tmp_path / "reference"), pairs, Loss())
        accuracy = (margins > 0).float().mean().item()
        expected = [-margins.sigmoid().log().mean().item(), accuracy, sides["rewards/chosen"], sides["logps/rejected"]]
        ours = [line[name] for name in ("loss", "rewardAccuracy", "rewardChosen", "logpRejected")]
        assert ours == pytest.approx(expected, abs=1e-4)
    answers, check = lines(tmp_path / "kept", "answers.jsonl")[8:], read_metrics(tmp_path / "kept", "answers")[-1]
    expected = fluent.greedy_answers(other, [line["prompt"] for line in answers], check["maxNewTokens"])
    assert [line["answer"]["tokens"] for line in answers] == [answer["tokens"] for answer in expected]
    assert [line["answer"]["text"] for line in answers] == [answer["text"] for answer in expected]

    longer = fmean((len(chosen) > len(rejected)) + (len(chosen) == len(rejected)) / 2 for _, chosen, rejected in pairs)
    for words in (
        f"Reward accuracy on 7 held-out pairs: {accuracy:.0%} (95% interval: ",
        f'"The longer answer wins" gets {longer:.0%}.',
        f"The reference is {tmp_path / 'reference'}.\nUnder TR-DPO",
        "The model has not collapsed.",
    ):
        assert words in result.printed


def test_collapsed_model_exits_1_and_needs_no_held_out_data(fluent_work, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(fluent_work / "fluent", tmp_path / "wrecked"))
    # With no layer's output, and the head tied to the embedding, it repeats the prompt's last token.
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_(), layer.mlp.down_proj.weight.data.zero_()
    model.save_pretrained(tmp_path / "wrecked")
    spec = overlay(fluent.SPEC, {"data": {"eval": None}, "evaluation": {"onDegeneration": "continue"}})
    result = evaluate(fluent_work, tmp_path, spec, "--model", tmp_path / "wrecked")
    assert result.code == 1 and "The model has collapsed: 0 of 16 answers end (16 at the start)" in result.printed
    assert "only the answers are evaluated" in result.printed and "accuracy" not in result.printed


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(online_jobs.LORA, marks=pytest.mark.matrix),
        exhaustive({"reference": {"source": "pvc://work/other"}, "training": {"learningRate": 1e-3}}),
    ],
)
def test_online_job_gets_its_judges_figures_with_two_models_at_most(tmp_path, changes):
    work, spec = online_jobs.fill(tmp_path / "work"), online_jobs.online(changes)
    run = train(work, tmp_path, 1, **spec)
    ranks = 2 if "reference" in changes else 1
    result = evaluate(work, tmp_path, spec, "--to", tmp_path / "kept", ranks=ranks, tamper=partial(allowing_only, 2))
    first, last = read_metrics(tmp_path / "kept", "eval")
    assert first == pytest.approx(run.metrics("eval")[0], abs=1e-4) and last["kl"] != first["kl"]
    assert last == pytest.approx(run.metrics("eval")[-1] | {"step": 1}, abs=1e-4)
    assert f"Win rate against the starting model on 5 held-out prompts: {last['winRate']:.0%}" in result.printed


def with_a_borrowed_template(folder):
    chat_models.save_base(folder / "base"), chat_models.save_instruct(folder / "instruct")
    rows = tiny.write_rows(folder / "chats.jsonl", map(tiny.as_chat, tiny.text_rows(12)))
    return {
        "model": {"source": str(folder / "base"), "chatTemplateFrom": str(folder / "instruct")},
        "data": CONVERSATIONS | {"train": {"source": str(rows)}, "eval": None, "evalFraction": 0.3},
    }


def from_an_adapter(folder):
    base = tiny.save_model(folder / "base")
    return {"model": {"source": str(base), "adapter": str(tiny.save_adapter(folder / "sft", base))}}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("changes", "prepare", "parts"),
    [
        (LORA | {"model": {"quantization": "nf4"}}, None, ("adapter", "model")),
        (LORA | {"output": {"mergeAdapter": False}, "zero": {"stage": 0}}, None, ("adapter",)),
        (LORA, with_a_borrowed_template, ("model", "adapter")),
        ({"zero": {"stage": 2}}, with_a_borrowed_template, ("model",)),
        ({"lora": {}}, from_an_adapter, ("model", "adapter")),
        ({"zero": {"offloadParameters": True, "offloadOptimizer": True}}, from_an_adapter, ("model",)),
        ({"reference": {"source": "pvc://work/deep"}, "loss": {"type": "ipo"}}, None, ("model",)),
        ({"output": {"best": {}}, "training": {"evalEverySteps": 3, "precision": "bf16"}}, None, ("model",)),
    ],
)
def test_each_export_of_each_kind_of_job_gives_the_runs_last_evaluation(work, tmp_path, changes, prepare, parts):
    spec = merged(HELD_OUT, TRAINING, SHARDED, changes, prepare(tmp_path) if prepare else {})
    run = train(work, tmp_path, **spec)
    for part in parts:
        options = ("--model", run.out / part) * (part != parts[0])
        report = evaluate(work, tmp_path, spec, "--json", *options, ranks=2, tamper=ONE_AT_A_TIME).report
        assert report["model"] == str(run.out / part)
        assert_is_the_runs_last(report, run)


@pytest.mark.exhaustive
def test_model_may_be_on_the_hub(work, tmp_path, hub):
    at_the_hub = partial(as_in_a_pod, hub.server_port, tmp_path / "home", TOKEN, None)
    report = evaluate(work, tmp_path, HELD_OUT, "--json", "--model", "org/gated", tamper=at_the_hub).report
    assert report["evalMetrics"]["rewardMargin"] == 0 and any(".safetensors" in path for _, path in hub.served)


def with_other_ids(folder, _work):
    tokenizer = json.loads((file := tiny.save_model(folder) / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["cat"], vocabulary["Ġplease"] = vocabulary["Ġplease"], vocabulary["cat"]
    file.write_text(json.dumps(tokenizer))


def for_another_base(folder, _work):
    tiny.save_adapter(folder, tiny.save_model(folder.with_name("wide"), hidden_size=16))


def not_finite(folder, _work):
    weights = load_file(file := tiny.save_model(folder) / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * torch.nan}, file, {"format": "pt"})


@pytest.mark.parametrize(
    ("save", "problem"),
    [
        (with_other_ids, "has another vocabulary than the model: the data holds"),
        exhaustive(for_another_base, "does not fit"),
        exhaustive(not_finite, "gives probabilities that are not finite"),
        exhaustive(lambda *_: None, "does not exist"),
    ],
)
def test_model_that_cannot_be_evaluated_is_named(work, tmp_path, save, problem):
    save(given := tmp_path / "given", work)
    result = evaluate(work, tmp_path, HELD_OUT, "--json", "--model", given)
    assert result.code == 1 and result.report["error"]["reason"] == "BadModel"
    assert f"No evaluation (BadModel): --model: {given} {problem}" in result.errors


def test_job_with_no_export_says_how_to_get_a_model(work, tmp_path):
    result = evaluate(work, tmp_path, HELD_OUT)
    assert result.code == 1 and f"The job has no export in {tmp_path / 'out/model'}. Run the job" in result.errors


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--set", "loss.beta=high"], 2, "loss.beta"),
        (["--model", "https://example.com/model"], 2, "--model must be a folder, a Hub id"),
        (["--model", ""], 2, "--model must be a folder, a Hub id"),
        (["--model", "pvc://models/mine"], 2, "add --volume models=DIR"),
        (["--to", "out"], 1, "metrics.jsonl already exists"),
        (["--to", "job.yaml"], 1, "Check that you can write to --to"),
    ],
)
def test_bad_arguments_are_refused_before_any_rank_starts(work, tmp_path, monkeypatch, options, code, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/metrics.jsonl").touch()
    result = evaluate(work, tmp_path, HELD_OUT, "--json", *options)
    assert result.code == code and message in result.report["error"]["message"] and message in result.errors
    assert not list(tmp_path.glob("attempt-*"))


@pytest.mark.parametrize(("found", "expected"), [(0, (1, 0)), (3, (1, 3)), (8, (2, 4))])
def test_it_uses_as_many_of_the_jobs_gpus_as_the_machine_has(work, monkeypatch, found, expected):
    monkeypatch.setattr(command, "count_gpus", lambda: found)
    spec = job_config(work, "out", workers={"replicas": 2, "gpusPerReplica": 4}).spec
    workers = command._writing_only_to("scratch", spec).workers
    assert (workers.replicas, workers.gpus_per_replica) == expected
