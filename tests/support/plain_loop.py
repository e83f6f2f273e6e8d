"""DPO in plain PyTorch, one completion at a time: the oracle for LISA, DPOP and TR-DPO with LoRA, which TRL lacks."""

import copy
import json

import torch
from transformers import AutoTokenizer, get_scheduler

from dpojob_api.spec.loss import Loss
from dpojob_trainer.data.schedule import Schedule
from dpojob_trainer.model.lisa import drawn_layers
from tests.support.trl_oracle import result, starting_model


def read_pairs(job, source):
    """Yields each pair as the prompt's length, and the tokens of the chosen and the rejected sequence."""
    tokenizer = AutoTokenizer.from_pretrained(job.path(job.spec.model.source))
    for row in map(json.loads, job.path(source).read_text().splitlines()):
        answers = (tokenizer(row["prompt"] + row[side] + "</s>")["input_ids"] for side in ("chosen", "rejected"))
        yield len(tokenizer(row["prompt"])["input_ids"]), *answers


def log_probabilities(model, pairs):
    def one(start, ids):
        logits = model(torch.tensor([ids])).logits[0, start - 1 : -1].float()
        return logits.log_softmax(-1).gather(1, torch.tensor(ids[start:])[:, None]).sum()

    return torch.stack([torch.stack([one(start, ids) for ids in answers]) for start, *answers in pairs])


def sides(policy, reference, beta):
    """The mean rewards and log-probabilities of the chosen and of the rejected answers, by TRL's names."""
    kinds = {"rewards": beta * (policy - reference), "logps": policy}
    return {
        f"{kind}/{side}": values[:, column].mean().item()
        for kind, values in kinds.items()
        for column, side in enumerate(("chosen", "rejected"))
    }


def losses(model, reference, pairs, loss):
    """Each pair's loss and margin, and the means of each side. DPOP is equation 3 of Pal et al. (2024)."""
    with torch.no_grad():
        before = log_probabilities(reference, pairs)
    now = log_probabilities(model, pairs)
    ratios = now - before
    margin = loss.beta * (ratios[:, 0] - ratios[:, 1])
    penalty = torch.where(ratios[:, 0] < 0, -ratios[:, 0], 0) * loss.dpop_lambda if loss.type == "dpop" else 0
    return -(margin - loss.beta * penalty).sigmoid().log(), margin, sides(now, before, loss.beta)


def margins(model, reference, pairs, beta):
    return losses(model, reference, pairs, Loss(beta=beta))[1]


def draw_layers(model, optimizer, spec, step):
    """Unfreezes LISA's layers for that step. A new set of layers starts with a fresh optimizer state."""
    layers = model.model.layers
    now, before = (drawn_layers(spec.lisa, spec.training.seed, len(layers), when) for when in (step, max(1, step - 1)))
    for number, layer in enumerate(layers):
        layer.requires_grad_(number in now)
    for parameter in layers.parameters() if now != before else ():
        optimizer.state.pop(parameter, None)


def plain_run(job):
    """Trains a job, and returns what the trainer must match.

    It takes only the job's settings, its order of pairs and its draws of layers.
    """
    spec, training = job.spec, job.spec.training
    pairs, model = list(read_pairs(job, spec.data.train.source)), starting_model(job)
    reference, schedule = copy.deepcopy(model), Schedule(len(pairs), training, job.resolved.epochs)
    groups = [
        {
            "params": [param for param in model.parameters() if param.requires_grad and (param.ndim > 1) == big],
            "weight_decay": decay,
        }
        for big, decay in ((True, training.weight_decay), (False, 0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=job.resolved.learning_rate)
    rates, steps = get_scheduler(training.schedule, optimizer, training.warmup_steps, schedule.steps), []
    for step in range(1, schedule.steps + 1):
        if spec.lisa:
            draw_layers(model, optimizer, spec, step)
        each, margin, means = losses(model, reference, [pairs[row] for row in schedule.rows(step)], spec.loss)
        loss = each.mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), training.max_grad_norm)
        found = {"loss": loss.item(), "grad_norm": norm.item(), "rewards/margins": margin.mean().item()}
        steps.append(found | means | {"step": step, "learning_rate": rates.get_last_lr()[0]})
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
        if spec.sync and step % spec.sync.every_steps == 0:
            for old, new in zip(reference.parameters(), model.parameters(), strict=True):
                old.data = spec.sync.alpha * new.data + (1 - spec.sync.alpha) * old.data
    each, margin, means = losses(model, reference, list(read_pairs(job, spec.data.eval.source)), spec.loss)
    means |= {"loss": each.mean().item(), "rewards/accuracies": (margin > 0).float().mean().item()}
    return result(model, steps, {f"eval_{name}": value for name, value in means.items()})
