"""Tokenizers and oracles for the tests of reward models."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests.support import tiny
from tests.support.online_jobs import completions

SHORT = {"training": {"maxSteps": 3, "microBatchTokens": 100}, "online": {"maxNewTokens": 6}}


def words_tokenizer(added="<s> $A"):
    """A tokenizer of whole words.

    As in SentencePiece, a word carries the space before it, and decoding drops a text's first space.
    """
    words = ["<s>", "</s>", "<unk>", *(f"▁{word}" for word in [*tiny.WORDS, "sky", "is", "."])]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.post_processor = processors.TemplateProcessing(single=added, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def text_encodings(tokenizer, prompt, answer):
    """The inputs for a completion with and without EOS, because the log does not say whether it ended."""
    return [tokenizer(prompt + answer + ending, return_tensors="pt") for ending in ("", tokenizer.eos_token)]


def assert_scored_as(run, model, encode):
    """Asserts that every logged score is `model`'s, for one of the inputs that `encode` gives."""
    samples = completions(run)
    assert len(samples) > 10 and run.progress().judgements.decided > 5
    for sample in samples:
        for answer, score in zip(sample["answers"], sample["scores"], strict=True):
            with torch.no_grad():
                expected = [model(**inputs).logits.item() for inputs in encode(sample["prompt"], answer)]
            assert pytest.approx(score, abs=1e-4) in expected
