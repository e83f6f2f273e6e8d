"""Online DPO in plain PyTorch: one answer at a time, with no cache, no padding and a second model as the reference.

It takes the job's settings, its order of prompts, its draws of layers and its seeds.
"""

import copy
import json
from dataclasses import dataclass
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

from dpojob_trainer.data.schedule import Schedule, stable_hash
from tests.support.compare import assert_weights
from tests.support.online_jobs import STOPS, completions
from tests.support.plain_loop import draw_layers, log_probabilities
from tests.support.trl_oracle import starting_model


@dataclass
class Expected:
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
    def write(self, prompt, *key):
        seed = int.from_bytes(stable_hash(self.spec.training.seed, "answer", *key)[:7])
        generator, answer = torch.Generator(self.device).manual_seed(seed), []
        while len(answer) < self.spec.online.max_new_tokens and not set(answer) & set(STOPS):
            logits = self.model(torch.tensor([prompt + answer]), use_cache=False).logits[0, -1]
            odds = (logits.double() / self.spec.online.temperature).softmax(0)
            # The first of these exponential clocks to ring is a draw from `odds`.
            uniform = torch.rand(len(odds), generator=generator, device=self.device).cpu()
            answer.append(int((-uniform.double().log() / odds).argmin()))
        return answer

    def text(self, ids):
        return self.tokenizer.decode([it for it in ids if it not in STOPS], clean_up_tokenization_spaces=False)

    def loss(self, policy, reference, lengths):
        gaps, beta = [it[:, 0] - it[:, 1] for it in (policy, reference)], self.spec.loss.beta
        ours, theirs = (it.sort().values for it in gaps) if self.spec.loss.type == "aot" else gaps
        likelihood = -policy[:, 0].sum() / lengths[:, 0].sum()
        return -(beta * (ours - theirs)).sigmoid().log().mean() + self.spec.loss.sft_weight * likelihood

    def play(self, data, rows, step):
        prompts = [self.prompt(data[it]) for it in rows]
        answers = [[self.write(it, step, row, side) for side in (0, 1)] for it, row in zip(prompts, rows, strict=True)]
        scores = [
            [self.score(data[row], it, self.text(it)) for it in two] for row, two in zip(rows, answers, strict=True)
        ]
        failed = [None in it for it in scores]
        decided = [n for n, it in enumerate(scores) if not failed[n] and it[0] != it[1]]
        ordered = [two[::-1] if n in decided and scores[n][1] > scores[n][0] else two for n, two in enumerate(answers)]
        pairs = [(len(it), it + first, it + second) for it, (first, second) in zip(prompts, ordered, strict=True)]
        policy, reference = log_probabilities(self.model, pairs), log_probabilities(self.reference, pairs).detach()
        lengths = torch.tensor([[len(it) for it in two] for two in ordered])
        loss = self.loss(policy[decided], reference[decided], lengths[decided]) if decided else None
        known = [score for it in scores if None not in it for score in it]
        line = {
            "loss": None if loss is None else loss.item(),
            "score": fmean(known) if known else None,
            "kl": (policy - reference).mean().item(),
            "tieRate": 1 - (len(decided) + sum(failed)) / len(rows),
            "failureRate": fmean(failed),
            "answerLength": lengths.double().mean().item(),
            "endRate": fmean(it[-1] in STOPS for two in answers for it in two),
        }
        return loss, line, [[self.text(it) for it in two] for two in answers], scores


def plain_online_run(job, score, device="cpu"):
    """`score` takes a row, an answer's tokens and its text. Only the random numbers come from `device`."""
    spec, training, run = job.spec, job.spec.training, _Run(job, score, device)
    train, held_out = ([*map(json.loads, job.path(it.source).open())] for it in (spec.data.train, spec.data.eval))
    trained = [it for it in run.model.parameters() if it.requires_grad]
    groups = [
        {"params": [it for it in trained if (it.ndim > 1) == big], "weight_decay": training.weight_decay * big}
        for big in (True, False)
    ]
    optimizer, schedule = torch.optim.AdamW(groups, lr=job.resolved.learning_rate), Schedule(len(train), training, None)
    rates = get_scheduler(training.schedule, optimizer, 0, schedule.steps)
    lines, answers, first_scores = {}, {}, None
    for step in range(schedule.steps + 1):
        if step:
            if spec.lisa:
                draw_layers(run.model, optimizer, spec, step)
            loss, lines[step, "train"], answers[step, "train"], _ = run.play(train, schedule.rows(step), step)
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
            _, lines[step, "eval"], answers[step, "eval"], scores = run.play(held_out, range(len(held_out)), None)
            first_scores = first_scores or scores
            both = [it for now, then in zip(scores, first_scores, strict=True) for it in zip(now, then, strict=True)]
            if not any(None in it for it in both):
                lines[step, "eval"]["winRate"] = fmean((now > then) + (now == then) / 2 for now, then in both)
    return Expected(lines, answers, (run.model.merge_and_unload() if spec.lora else run.model).state_dict())


def assert_matches(run, expected):
    lines = {(it["step"], split): it for split in ("train", "eval") for it in run.metrics(split)}
    assert lines.keys() == expected.lines.keys()
    written = completions(run)
    for key, line in expected.lines.items():
        samples = [it["answers"] for it in written if (it["step"], it["split"]) == key]
        assert samples and samples == expected.answers[key][: len(samples)], key
        # kl is a difference of sums that are near 50 each.
        assert lines[key]["kl"] == pytest.approx(line["kl"], abs=1e-4), key
        assert {it: lines[key][it] for it in line} == pytest.approx(
            line | {"kl": lines[key]["kl"]}, abs=1e-5, rel=1e-5
        ), key
    exported = AutoModelForCausalLM.from_pretrained(run.out / "model").state_dict()
    assert_weights(exported, expected.model)
