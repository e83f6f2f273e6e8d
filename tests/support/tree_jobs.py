"""Jobs whose rows are trees, with the pairs that the rows stand for."""

import itertools
import random

from dpojob_trainer.data.dataset import load_dataset
from dpojob_trainer.data.schedule import Schedule
from tests.support import tiny
from tests.support.compare import METHODS
from tests.support.manifests import CONVERSATIONS, overlay
from tests.support.read_examples import reply, talk


def words(chance, most):
    return " ".join(chance.choices(tiny.WORDS, k=chance.randint(2, most)))


def ranked(chance):
    """A row of four ranked answers, and its six pairs."""
    prompt, answers, ranks = words(chance, 14), [f" {words(chance, 9)}" for _ in range(4)], chance.sample(range(4), 4)
    pairs = (sorted(pair, key=ranks.__getitem__) for pair in itertools.combinations(range(4), 2))
    row = {"prompt": prompt, "answers": answers, "ranks": ranks}
    return row, [{"prompt": prompt, "chosen": answers[good], "rejected": answers[bad]} for good, bad in pairs]


def conversation(chance):
    """A conversation with a rejected answer at each of three turns, and its three pairs."""
    turns, rejected = talk(*(words(chance, 6) for _ in range(6))), {at: words(chance, 6) for at in (1, 3, 5)}
    row = {"messages": [turn | ({"rejected": rejected[at]} if at % 2 else {}) for at, turn in enumerate(turns)]}
    return row, [{"prompt": turns[:at], "chosen": [turns[at]], "rejected": reply(rejected[at])} for at in rejected]


def written(folder, make, number):
    """The settings of a file of such rows, and its pairs."""
    chance = random.Random(number)
    rows, pairs = zip(*(make(chance) for _ in range(number)), strict=True)
    return {"source": str(tiny.write_rows(folder / f"{number}.jsonl", rows))}, list(itertools.chain(*pairs))


def batches_of(job):
    schedule = Schedule(load_dataset(job, tiny.make_tokenizer()).order, job.spec.training, job.resolved.epochs)
    return [schedule.rows(step) for step in range(1, schedule.steps + 1)]


def tree_job(folder, make, changes):
    (train_file, pairs), (eval_file, held_out) = written(folder, make, 7), written(folder, make, 2)
    data = {"train": train_file, "eval": eval_file} | (CONVERSATIONS if make is conversation else {"pairing": "all"})
    training = {"globalBatchSize": 14, "microBatchTokens": 4096, "maxSteps": 4}
    return overlay(overlay(METHODS["lora"], {"data": data, "training": training}), changes), pairs, held_out
