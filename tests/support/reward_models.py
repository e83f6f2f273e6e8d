"""Tokenizers and oracles for the tests of reward models."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    PreTrainedTokenizerFast,
)

from tests.support import tiny
from tests.support.online_jobs import completions


def words_tokenizer(added="<s> $A"):
    """As in SentencePiece, a word carries the space before it, and decoding drops a text's first space."""
    words = ["<s>", "</s>", "<unk>", *(f"▁{it}" for it in [*tiny.WORDS, "sky", "is", "."])]
    core = Tokenizer(models.WordLevel({it: n for n, it in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.post_processor = processors.TemplateProcessing(single=added, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


SHORT = {"training": {"maxSteps": 3, "microBatchTokens": 100}, "online": {"maxNewTokens": 6}}


def text_encodings(tokenizer, prompt, answer):
    """The log does not say whether an answer ended."""
    return [tokenizer(prompt + answer + it, return_tensors="pt") for it in ("", tokenizer.eos_token)]


def assert_scored_as(run, model, encode):
    """`encode` gives the inputs that an answer may have had."""
    samples = completions(run)
    assert len(samples) > 10 and run.progress().judgements.decided > 5
    for sample in samples:
        for answer, score in zip(sample["answers"], sample["scores"], strict=True):
            with torch.no_grad():
                expected = [model(**it).logits.item() for it in encode(sample["prompt"], answer)]
            assert pytest.approx(score, abs=1e-4) in expected
