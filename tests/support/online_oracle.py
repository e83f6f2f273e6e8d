"""Online DPO in plain PyTorch: one completion at a time, with no cache or padding, and a second model as reference.

It takes the job's settings, its order of prompts, its draws of layers and its seeds.
"""

import copy
import json
from dataclasses import dataclass
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

from dpojob_trainer.data.order import stable_hash
from dpojob_trainer.data.schedule import Schedule
from tests.support.compare import SIDES, assert_weights
from tests.support.online_jobs import STOPS, completions
from tests.support.plain_loop import draw_layers, log_probabilities, sides
from tests.support.trl_oracle import starting_model


@dataclass
class Expected:
    """The metrics and the completions of each (step, split), and the final weights."""

    lines: dict
    answers: dict
    model: dict


class _Run:
    def __init__(self, job, score, device):
        self.device = device
        self.spec, self.score, self.model = job.spec, score, starting_model(job)
        self.tokenizer = AutoTokenizer.from_pretrained(job.path(job.spec.model.source))
        other = job.spec.locations().get("reference.source")
        self.reference = AutoModelForCausalLM.from_pretrained(job.path(other)) if other else copy.deepcopy(self.model)

    def prompt(self, row):
        bos, *ids = self.tokenizer(row["prompt"])["input_ids"]
        return [bos, *ids[1 - self.spec.data.max_length + self.spec.online.max_new_tokens :]]

    @torch.no_grad()
    def generate(self, prompt, *key):
        seed = int.from_bytes(stable_hash(self.spec.training.seed, "answer", *key)[:7])
        generator, answer = torch.Generator(self.device).manual_seed(seed), []
        while len(answer) < self.spec.online.max_new_tokens and not set(answer) & set(STOPS):
            logits = self.model(torch.tensor([prompt + answer]), use_cache=False).logits[0, -1]
            odds = (logits.double() / self.spec.online.temperature).softmax(0)
            # The argmin of exponential draws, each divided by its token's probability, is a sample from `odds`.
            uniform = torch.rand(len(odds), generator=generator, device=self.device).cpu()
            answer.append(int((-uniform.double().log() / odds).argmin()))
        return answer

    def text(self, ids):
        return self.tokenizer.decode([token for token in ids if token not in STOPS], clean_up_tokenization_spaces=False)

    def loss(self, policy, reference, lengths):
        gaps, beta = [logps[:, 0] - logps[:, 1] for logps in (policy, reference)], self.spec.loss.beta
        ours, theirs = (gap.sort().values for gap in gaps) if self.spec.loss.type == "aot" else gaps
        likelihood = -policy[:, 0].sum() / lengths[:, 0].sum()
        return -(beta * (ours - theirs)).sigmoid().log().mean() + self.spec.loss.sft_weight * likelihood

    def roll_out(self, data, rows, step):
        """Generates and judges two completions for each row. Returns the loss, metrics, texts and scores."""
        prompts = [self.prompt(data[row]) for row in rows]
        answers = [
            [self.generate(prompt, step, row, side) for side in (0, 1)]
            for prompt, row in zip(prompts, rows, strict=True)
        ]
        scores = [
            [self.score(data[row], answer, self.text(answer)) for answer in two]
            for row, two in zip(rows, answers, strict=True)
        ]
        failed = [None in two for two in scores]
        decided = [n for n, two in enumerate(scores) if not failed[n] and two[0] != two[1]]
        ordered = [two[::-1] if n in decided and scores[n][1] > scores[n][0] else two for n, two in enumerate(answers)]
        pairs = [
            (len(prompt), prompt + first, prompt + second)
            for prompt, (first, second) in zip(prompts, ordered, strict=True)
        ]
        policy, reference = log_probabilities(self.model, pairs), log_probabilities(self.reference, pairs).detach()
        lengths = torch.tensor([[len(answer) for answer in two] for two in ordered])
        loss = self.loss(policy[decided], reference[decided], lengths[decided]) if decided else None
        known = [score for two in scores if None not in two for score in two]
        means = sides(policy[decided], reference[decided], self.spec.loss.beta) if decided else {}
        line = {
            "loss": None if loss is None else loss.item(),
            **{ours: means.get(theirs) for ours, theirs in SIDES.items()},
            "score": fmean(known) if known else None,
            "kl": (policy - reference).mean().item(),
            "tieRate": 1 - (len(decided) + sum(failed)) / len(rows),
            "failureRate": fmean(failed),
            "answerLength": lengths.double().mean().item(),
            "endRate": fmean(answer[-1] in STOPS for two in answers for answer in two),
        }
        return loss, line, [[self.text(answer) for answer in two] for two in answers], scores


def plain_online_run(job, score, device="cpu"):
    """Trains an online job, and returns what the trainer must match.

    `score` takes a row, a completion's tokens and its text. Only the random numbers come from `device`.
    """
    spec, training, run = job.spec, job.spec.training, _Run(job, score, device)
    train, held_out = (
        [*map(json.loads, job.path(dataset.source).open())] for dataset in (spec.data.train, spec.data.eval)
    )
    trained = [param for param in run.model.parameters() if param.requires_grad]
    groups = [
        {"params": [param for param in trained if (param.ndim > 1) == big], "weight_decay": training.weight_decay * big}
        for big in (True, False)
    ]
    optimizer, schedule = torch.optim.AdamW(groups, lr=job.resolved.learning_rate), Schedule(len(train), training, None)
    rates = get_scheduler(training.schedule, optimizer, 0, schedule.steps)
    lines, answers, first_scores = {}, {}, None
    for step in range(schedule.steps + 1):
        if step:
            if spec.lisa:
                draw_layers(run.model, optimizer, spec, step)
            loss, lines[step, "train"], answers[step, "train"], _ = run.roll_out(train, schedule.rows(step), step)
            if loss is not None:
                loss.backward()
                lines[step, "train"]["gradNorm"] = torch.nn.utils.clip_grad_norm_(
                    trained, training.max_grad_norm
                ).item()
            optimizer.step()
            optimizer.zero_grad()
            rates.step()
        if step and spec.sync and step % spec.sync.every_steps == 0:
            for old, new in zip(run.reference.parameters(), run.model.parameters(), strict=True):
                old.data = spec.sync.alpha * new.data + (1 - spec.sync.alpha) * old.data
        if step in (0, schedule.steps):
            _, lines[step, "eval"], answers[step, "eval"], scores = run.roll_out(held_out, range(len(held_out)), None)
            first_scores = first_scores or scores
            both = [two for now, then in zip(scores, first_scores, strict=True) for two in zip(now, then, strict=True)]
            if not any(None in two for two in both):
                lines[step, "eval"]["winRate"] = fmean((now > then) + (now == then) / 2 for now, then in both)
    return Expected(lines, answers, (run.model.merge_and_unload() if spec.lora else run.model).state_dict())


def assert_matches(run, expected):
    """Asserts that a run has the oracle's completions, metrics and weights."""
    lines = {(line["step"], split): line for split in ("train", "eval") for line in run.metrics(split)}
    assert lines.keys() == expected.lines.keys()
    logged = completions(run)
    for key, line in expected.lines.items():
        samples = [sample["answers"] for sample in logged if (sample["step"], sample["split"]) == key]
        assert samples and samples == expected.answers[key][: len(samples)], key
        # kl is a difference of sums that are near 50 each.
        assert lines[key]["kl"] == pytest.approx(line["kl"], abs=1e-4), key
        assert {name: lines[key][name] for name in line} == pytest.approx(
            line | {"kl": lines[key]["kl"]}, abs=1e-5, rel=1e-5
        ), key
    exported = AutoModelForCausalLM.from_pretrained(run.out / "model").state_dict()
    assert_weights(exported, expected.model)
