"""Reward functions for the tests' jobs."""

import os
import time
from pathlib import Path


def by_ids(completion_ids, salt, **_):
    """A score that depends on every token and on the `salt` column. It is coarse, so that some pairs tie."""
    return [(sum(ids) + offset) % 4 for ids, offset in zip(completion_ids, salt, strict=True)]


def always_ties(completions, **_):
    return [0.5] * len(completions)


def picky(completion_ids, salt, **_):
    """Like `by_ids`, but it raises for one prompt and gives no score for another."""
    if 3 in salt:
        raise KeyError("no marks for 3")
    return [None if offset == 5 else score for offset, score in zip(salt, by_ids(completion_ids, salt), strict=True)]


def breaks_down(completion_ids, salt, trainer_state, **_):
    """Like `by_ids`, but after two steps it raises while a file called `outage` is beside it."""
    if trainer_state.global_step >= 2 and Path(__file__).with_name("outage").exists():
        raise ConnectionError("the grader is away")
    return by_ids(completion_ids, salt)


def one_short(completions, **_):
    return [1.0] * (len(completions) - 1)


def hangs(completion_ids, salt, trainer_state, **_):
    if trainer_state.global_step == 1 and os.environ["RANK"] == "1":
        time.sleep(3600)
    return by_ids(completion_ids, salt)


def with_a_model(completion_ids, **_):
    """Runs a model on one rank only, which would hang if ZeRO-3 had sharded that model."""
    import torch
    from transformers import AutoModelForCausalLM

    if os.environ["RANK"] == "1":
        AutoModelForCausalLM.from_pretrained(Path(__file__).with_name("model")).generate(
            torch.tensor([[5, 6]]), max_new_tokens=2
        )
    return [sum(ids) % 4 for ids in completion_ids]
