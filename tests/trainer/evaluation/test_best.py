"""`output.best` exports the best sound evaluation's weights, and stops early."""

import json
from functools import partial

import pytest
import torch

from dpojob_api.spec.evaluation import Best
from dpojob_api.status.failures import JobError
from dpojob_api.status.status import AnswerMetrics, Metrics
from dpojob_trainer.checkpoints.to_model import export_checkpoint
from dpojob_trainer.destination.checks import Check, best_check, evaluations_since, steps_to_keep
from dpojob_trainer.engine.engine import Engine
from tests.support import tiny
from tests.support.faults.sitecustomize import kill
from tests.support.manifests import overlay
from tests.support.ranks import attempt, job_config, train
from tests.support.sweeps import exhaustive
from tests.support.tampers import fault


def check(step, loss, *, is_sound=True, **others):
    return Check(step=step, is_sound=is_sound, evaluation=Metrics(loss=loss, **others))


def test_best_is_sound_and_has_a_checkpoint():
    checks = [check(0, 0.1), check(1, 0.5), check(2, 0.4), check(3, 0.4), check(4, 0.2, is_sound=False)]
    checks += [Check(step=5, is_sound=True), check(6, None), Check(step=7, is_sound=False)]
    assert best_check(checks, range(1, 8), Best()).step == 2
    assert best_check(checks, [1, 3, 4], Best()).step == 3
    assert evaluations_since(checks, 2, Best()) == 2
    assert steps_to_keep(checks, range(1, 8), Best()) == {2, 6} and steps_to_keep(checks, [1, 4, 7], None) == {1}


def test_step_that_is_slipping_is_the_best_only_if_all_are():
    checks = [check(1, 0.5), *(check(step, 1 / step).model_copy(update={"is_slipping": True}) for step in (3, 4))]
    assert [best_check(checks, saved, Best()).step for saved in ([1, 3, 4], [3, 4])] == [1, 4]


def test_other_metrics_are_better_when_higher_and_the_evaluations_judge_goes_first():
    checks = [check(1, 0, win_rate=0.9), check(2, 1, win_rate=0.6)]
    assert best_check(checks, [1, 2], Best(metric="winRate")).step == 1
    # At step 3 the evaluation's judge is down, and the online one must not stand in for it.
    judged = [
        one.model_copy(update={"answers": AnswerMetrics(win_rate=rate), "is_judged": True})
        for one, rate in zip([*checks, check(3, 1, win_rate=1.0)], (0.25, 0.5, None), strict=True)
    ]
    assert best_check(judged, [1, 2, 3], Best(metric="winRate")).step == 2


METHODS = {
    "lora": {"lora": {"rank": 2}, "training": {"learningRate": 5e-3}},
    "lisa": {
        "model": {"source": "pvc://work/deep"},
        "lisa": {"activeLayers": 1, "everySteps": 2},
        "training": {"learningRate": 3e-2},
    },
    "tr-dpo": {"reference": {"sync": {"everySteps": 4, "alpha": 0.1}}, "training": {"learningRate": 1e-2}},
}


@pytest.mark.parametrize("method", ["lora", pytest.param("lisa", marks=pytest.mark.matrix), exhaustive("tr-dpo")])
def test_best_survives_a_kill_and_a_resize_and_is_the_run_that_ends_there(work, tmp_path, method):
    # Two in five of the held-out labels are wrong, so the held-out loss falls, and then rises as the model grows sure.
    rows = tiny.text_rows(20, seed=3)
    rows[:8] = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows[:8]]
    training = {"globalBatchSize": 8, "learningRate": 1e-3, "schedule": "constant", "evalEverySteps": 1}
    data = {"eval": {"source": str(tiny.write_rows(tmp_path / "eval.jsonl", rows))}}
    plain = overlay({"data": data, "training": training, "evaluation": {"prompts": 2}}, METHODS[method])
    spec = overlay(plain, {"training": {"maxSteps": 30}, "checkpoint": {"keep": 1, "everySteps": 1}})
    spec["output"] = {"best": {"patience": 3}}

    killed = attempt(work, tmp_path, 2, partial(fault, Engine, "step", 4, 0, kill), **spec)
    assert any(killed.killed)
    said = []
    export_checkpoint(job_config(work, killed.out, **spec), None, tmp_path / "unfinished", said.append)
    other_rows = {"data": {"eval": {"source": str(tiny.write_rows(tmp_path / "other.jsonl", rows[8:]))}}}
    with pytest.raises(JobError, match=r"data.eval has changed, and output.best"):
        attempt(work, tmp_path, 1, **overlay(spec, other_rows))

    run = train(work, tmp_path, 1, **spec)
    losses = {line["step"]: line["loss"] for line in run.metrics("eval") if line["step"]}
    best, status = min(losses, key=losses.get), run.progress()
    assert f"Exporting step {best}," in said[0]
    assert best < 3 and list(losses) == list(range(1, best + 4))
    assert (status.best_step, status.step, status.eval_metrics.loss) == (best, best + 3, losses[best])
    assert {json.loads(line)["step"] for line in (run.out / "evaluation.jsonl").read_text().splitlines()} == {best}
    assert sorted(int(folder.name[5:]) for folder in (run.out / "checkpoints").iterdir()) == [best, best + 3]

    shorter = train(work, tmp_path / "shorter", 2, **overlay(plain, {"training": {"maxSteps": best}}))
    torch.testing.assert_close(run.weights(), shorter.weights(), atol=0, rtol=0)
