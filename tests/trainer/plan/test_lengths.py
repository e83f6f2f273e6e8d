"""The plan follows the data's longest pair where it can read the data, and says where its lengths come from."""

from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer

from dpojob_cli.plan_text import describe
from dpojob_trainer.data.example import Example
from dpojob_trainer.distributed.device import Device
from dpojob_trainer.kernels.attention import cpu_short
from dpojob_trainer.model.source import Sources
from dpojob_trainer.plan.advice import Advisor
from dpojob_trainer.plan.estimate import Estimator
from dpojob_trainer.plan.skeleton import Configs
from dpojob_trainer.runtime.ranks import Alone
from tests.support import tiny
from tests.support.ranks import job_config

pytestmark = pytest.mark.heavy

ONE_PAIR = {"training": {"globalBatchSize": 1}}


@pytest.fixture(autouse=True)
def only_the_jobs_own_settings(monkeypatch):
    monkeypatch.setattr(Advisor, "choices", lambda *_: [])


def test_plan_takes_the_lengths_of_the_data(plan, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny.save_model(tmp_path / "model"))
    longest = {"prompt": "why" + " cat" * 30, "chosen": " dog" * 20, "rejected": " no"}
    tiny.write_rows(tmp_path / "train.jsonl", [*tiny.text_rows(5), longest])
    length = len(tokenizer(longest["prompt"] + longest["chosen"] + "</s>")["input_ids"])

    _, report = plan("--json", **ONE_PAIR, data={"applyChatTemplate": False})
    assert (report["whyNoData"], report["longestSequence"], report["longestPair"]) == (None, length, length + 2)
    assert f"the data's longest pairs: up to {length} " in describe(report)


def test_plan_counts_one_answer_for_single_answers_and_every_answer_of_a_tree(plan, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny.save_model(tmp_path / "model"))
    prompt, answers = "why" + " cat" * 30, [f" {word}" * 20 for word in ("dog", "sun", "the", "rain")]
    shared, *lengths = (len(tokenizer(prompt + end)["input_ids"]) for end in ("", *(f"{end}</s>" for end in answers)))

    def tokens(row, pairs, data, **spec):
        tiny.write_rows(tmp_path / "train.jsonl", [{"prompt": prompt} | row])
        spec |= {"training": {"globalBatchSize": pairs}, "data": {"applyChatTemplate": False} | data}
        return plan("--json", **spec)[1]["job"]["tokens"]

    # A sequence's last token is not computed.
    assert tokens({"completion": answers[0]}, 1, {}, loss={"type": "sft"}) == lengths[0] - 1
    tree = shared - 1 + sum(length - shared for length in lengths)
    assert tokens({"answers": answers, "ranks": [1, 2, 3, 4]}, 6, {"pairing": "all"}) == tree


@pytest.mark.parametrize(
    ("data", "length", "why"),
    [
        ({"train": {"source": "pvc://other/a.jsonl"}}, 48, "Add --volume other=DIR"),
        ({"maxLength": 64}, 64, "tokenizer"),
    ],
)
def test_without_the_data_it_takes_max_length_or_the_context_and_says_why(plan, configure, data, length, why):
    configure(max_position_embeddings=48)
    code, report = plan("--json", **ONE_PAIR, data=data)
    assert (code, report["longestSequence"], report["longestPair"]) == (0, length, 2 * length - 1)
    assert why in report["whyNoData"] and f"as long as maxLength allows: {length}." in describe(report)


def test_data_that_overruns_a_table_of_positions_is_named(plan, tmp_path):
    tiny.save_model(tmp_path / "model", "gpt2", n_positions=16)
    tiny.write_rows(tmp_path / "train.jsonl", [{"prompt": "why" + " cat" * 30, "chosen": " dog", "rejected": " no"}])
    _, report = plan("--json", **ONE_PAIR, data={"maxLength": 512})
    assert report["longestSequence"] == 16 and "Set data.maxLength to 16 or less" in report["whyNoData"]


def test_attention_kernel_on_cpus_follows_the_longest_pair_and_not_max_length(configure, tmp_path):
    job, pair = job_config(tmp_path, tmp_path, data={"maxLength": 8192}), Example(range(4), (range(4), range(4)))
    configs, used = Configs(Sources(job, Alone(), {})), []
    for longest in (1024, 1025):
        estimator = Estimator(job, configs, Device(torch.device("cpu"), "fp32"), [pair], longest_sequence=longest)
        with mock.patch.object(cpu_short, "attend", wraps=cpu_short.attend) as attend:
            estimator.least_budget()
        used.append(attend.called)
    assert used == [True, False]
