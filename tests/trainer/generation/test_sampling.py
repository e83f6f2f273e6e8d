from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from transformers import DynamicCache

from dpojob_trainer.generation.cache import make_room
from dpojob_trainer.generation.sampling import Sampler

LOGITS = torch.tensor([2.0, 1.0, 0.0, -1.0, -torch.inf])


def test_tokens_come_as_often_as_the_temperature_says():
    sampler = Sampler(SimpleNamespace(), 1.5, 5, (), bool)
    padded = torch.cat((LOGITS, torch.tensor([3.0])))
    generators = [torch.Generator().manual_seed(seed) for seed in range(8000)]
    tokens, log_probabilities = sampler._draw(padded.expand(8000, -1), generators)
    counts = Counter(tokens)
    assert [counts[token] / 8000 for token in range(5)] == pytest.approx((LOGITS / 1.5).softmax(0).tolist(), abs=0.015)
    assert counts[4] == counts[5] == 0 and log_probabilities == pytest.approx(padded.log_softmax(0)[tokens].tolist())


def test_cache_with_room_holds_what_transformers_own_does():
    torch.manual_seed(0)
    ours, theirs, rows = DynamicCache(), DynamicCache(), 3
    for step in range(80):
        keys, values = torch.randn(rows, 2, 1 if step else 5, 4), torch.randn(rows, 2, 1 if step else 5, 6)
        torch.testing.assert_close(ours.update(keys, values, 0), theirs.update(keys, values, 0), atol=0, rtol=0)
        make_room(ours)
        if step == 40:
            rows = 2
            for cache in (ours, theirs):
                cache.reorder_cache(torch.tensor([2, 0]))
    assert ours.get_seq_length() == 84 and not ours.layers[0].keys.is_contiguous()
