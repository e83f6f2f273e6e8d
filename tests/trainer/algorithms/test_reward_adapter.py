"""A LoRA reward model scores as it does in PEFT, and one that cannot work is refused from its config."""

import json
import shutil
import threading
from functools import partial
from http.server import ThreadingHTTPServer

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForSequenceClassification

from dpojob_api.status.failures import JobError
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.plan.report import report
from dpojob_trainer.preflight.validate import examine
from tests.support import tiny
from tests.support.faults.sitecustomize import before, kill
from tests.support.hub_server import FIRST, SECOND, TOKEN, HubHandler, as_in_a_pod
from tests.support.online_jobs import change_json, online
from tests.support.ranks import attempt, job_config, train
from tests.support.reward_models import SHORT, assert_scored_as, text_encodings
from tests.support.rope_models import save as save_scaled

EACH_STEP = {"checkpoint": {"everySteps": 1}}
THIRD = "3" * 40


def save_adapter(folder, base, tokenizer=None, **settings):
    """With a tokenizer, it is set up and saved as TRL's RewardTrainer does."""
    torch.manual_seed(2)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    if tokenizer:
        model.resize_token_embeddings(len(tokenizer))
        model.config.pad_token_id = tokenizer.pad_token_id
        tokenizer.save_pretrained(folder)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2, target_modules="all-linear", **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def judged_by(source, *changes):
    return online(SHORT, *changes, judge={"rewardModel": {"source": str(source)}})


def test_adapter_with_an_added_token_under_zero3_on_a_base_whose_scaling_follows_the_length(work, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    model = save_adapter(tmp_path / "reward", save_scaled(tmp_path / "base", "longrope"), tokenizer)
    change_json(tmp_path / "reward" / "adapter_config.json", base_model_name_or_path="base")
    run = train(work, tmp_path, **judged_by(tmp_path / "reward"))
    assert_scored_as(run, model, partial(text_encodings, tokenizer))
    assert "MISSING" not in run.log() and "Warning" not in run.log()


def killed_in_step_2(_rank):
    before(Engine, "step", 2, kill)


def replacing(base, other, _rank):
    """Once the reward model has loaded, and before the policy has."""
    start = Engine.start

    def replace_and_start(*arguments):
        shutil.copytree(other, base, dirs_exist_ok=True)
        return start(*arguments)

    Engine.start = replace_and_start


def test_base_in_a_folder_is_part_of_the_run_and_stays_out_of_the_card(work, tmp_path):
    base = shutil.copytree(work / "model", tmp_path / "private-base")
    model = save_adapter(tmp_path / "reward", base)
    spec = judged_by(tmp_path / "reward", EACH_STEP)

    failure = attempt(work, tmp_path, 1, partial(replacing, base, work / "other"), **spec).failures[0]
    assert failure.reason == "BadModel" and f"{base} changed" in failure.message
    shutil.copytree(work / "model", base, dirs_exist_ok=True)
    assert any(attempt(work, tmp_path, 1, killed_in_step_2, **spec).killed)

    shutil.copytree(work / "other", base, dirs_exist_ok=True)
    with pytest.raises(JobError, match=r"rewardModel\.source\.base was .* training\.resumeFrom") as error:
        attempt(work, tmp_path, 1, **spec)
    assert error.value.failure.reason == "DestinationInUse"

    shutil.copytree(work / "model", base, dirs_exist_ok=True)
    run = train(work, tmp_path, 1, **spec)
    assert "Resuming from step 1" in run.log()
    # This adapter has no tokenizer of its own.
    assert_scored_as(run, model, partial(text_encodings, tiny.make_tokenizer()))
    assert not [file for file in (run.out / "model").iterdir() if b"private-base" in file.read_bytes()]


class _TwoRepositories(HubHandler):
    """The adapter is at one commit, and `main` is the base's. It also says that a file is missing as the Hub does."""

    def _answer(self):
        self.path = self.path.replace("/main", f"/{self.server.main if '/base/' in self.path else FIRST}")
        commit = next((known for known in self.server.commits if known in self.path), FIRST)
        name = self.path.rpartition("/")[2]
        if "/resolve/" in self.path and not (self.server.commits[commit] / name).exists():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return super()._answer()


@pytest.fixture
def hub(work, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), _TwoRepositories) as hub:
        hub.commits = {FIRST: tmp_path / "reward", SECOND: work / "other", THIRD: work / "model"}
        hub.main, hub.served = SECOND, []
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        yield hub
        hub.shutdown()


def test_adapter_on_the_hub_keeps_trls_padding_and_the_first_commit_of_its_base(work, hub, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    model = save_adapter(tmp_path / "reward", work / "other", tokenizer)
    spec = judged_by("hf://gated/reward", EACH_STEP, {"zero": {"stage": 2}})

    def in_a_pod(name, ranks, kill_at=None):
        pod = partial(as_in_a_pod, hub.server_port, tmp_path / name, TOKEN, kill_at)
        return attempt(work, tmp_path, ranks, pod, **spec)

    # So far its config names a folder on this machine.
    refused = in_a_pod("a", 1).failures[0]
    assert refused.reason == "BadModel" and "not a Hub id" in refused.message

    change_json(tmp_path / "reward" / "adapter_config.json", base_model_name_or_path="gated/base")
    assert any(in_a_pod("b", 1, kill_at=2).killed)
    hub.main = THIRD
    run = in_a_pod("c", 2)
    assert run.failures == [None, None] and "Resuming from step 1" in run.log()
    assert_scored_as(run, model, partial(text_encodings, tokenizer))
    assert sorted(json.loads((run.out / "run.json").read_text())["commits"].values()) == [FIRST, SECOND]
    assert "gated/base" not in (run.out / "model" / "README.md").read_text()


def validated(work, tmp_path):
    found = {"checked": [], "notChecked": []}
    examine(job_config(work, tmp_path, **judged_by(tmp_path / "reward")), found)
    return found


@pytest.mark.heavy
def test_validate_and_plan_read_the_adapters_base(work, tmp_path):
    model = save_adapter(tmp_path / "reward", work / "deep")
    (tmp_path / "reward" / "adapter_model.safetensors").unlink()
    assert "reward model" in validated(work, tmp_path)["checked"]
    plan = report(job_config(work, tmp_path, **judged_by(tmp_path / "reward", {"zero": {"stage": 0}})), None)
    reward = sum(param.numel() for name, param in model.named_parameters() if "original_module" not in name)
    # The reference is a copy of the policy.
    assert plan["job"]["moments"]["pass"]["reference"] == 4 * (plan["model"]["weights"] + reward)
    assert not plan["isRough"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"task_type": "CAUSAL_LM"}, "is not a LoRA adapter for sequence classification"),
        ({"use_dora": True}, "is not plain LoRA: it has use_dora=True"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": 7}, "names no base model"),
        (
            {"base_model_name_or_path": "/no/such/base"},
            r"its base /no/such/base \(base_model_name_or_path .* not exist",
        ),
        ({"base_model_name_or_path": "pvc://other/base"}, "whose claim is not mounted"),
        ({"target_modules": ["nothing"]}, "No modules were targeted"),
    ],
)
def test_validate_refuses_an_adapter_that_cannot_work(work, tmp_path, changes, words):
    LoraConfig(task_type="SEQ_CLS", base_model_name_or_path=str(work / "model")).save_pretrained(tmp_path / "reward")
    change_json(tmp_path / "reward" / "adapter_config.json", **changes)
    with pytest.raises(JobError, match=f"online.judge.rewardModel.source: .*{words}"):
        validated(work, tmp_path)


@pytest.mark.parametrize(
    ("architecture", "settings", "words"),
    [
        ("llama", {"num_labels": 1, "architectures": ["LlamaForCausalLM"]}, "is a language model"),
        ("llama", {"num_labels": 3}, "has 3 outputs"),
        ("vit", {"num_labels": 1}, "is of type vit"),
        ("llama", {"num_labels": 1, "quantization_config": {"quant_method": "awq"}}, "is quantized"),
        ("llama", {"num_labels": 1}, "tokenizer"),
    ],
)
def test_validate_refuses_a_model_that_cannot_work(work, tmp_path, architecture, settings, words):
    if words != "tokenizer":
        shutil.copytree(work / "model", tmp_path / "reward")
    AutoConfig.for_model(architecture, **settings).save_pretrained(tmp_path / "reward")
    with pytest.raises(JobError, match=f"online.judge.rewardModel.source: .*{words}"):
        validated(work, tmp_path)
