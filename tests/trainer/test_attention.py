import pytest
import torch

from dpojob_trainer.scoring.attention import Window, packed_attention


def by_definition(query, key, value, segments, window, softcap):
    """Attention through one dense mask, written from the rule."""
    places = []
    for pair in range(len(segments) // 3):
        prompt = segments[3 * pair]
        for part in range(3):
            places += [(pair, part, at + (prompt if part else 0)) for at in range(segments[3 * pair + part])]
    pair, part, position = torch.tensor(places).T
    distance = position[:, None] - position
    visible = (pair[:, None] == pair) & ((part[:, None] == part) | (part == 0)) & (distance >= 0)
    visible &= distance < (window or len(places))
    key, value = (it.repeat_interleave(2, dim=1) for it in (key, value))
    scores = query @ key.mT * 0.3
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value).transpose(1, 2)


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("window", [None, 3, 600])
def test_output_and_gradients_match_a_dense_mask(window, softcap):
    # A prompt of one token has an empty segment, and the long pair spans several blocks.
    segments = [4, 2, 5, 0, 1, 1, 530, 40, 600]
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, sum(segments), 8, requires_grad=True) for heads in (4, 2, 2)]

    ours, _ = packed_attention(None, *inputs, Window(window), pair_segments=segments, scaling=0.3, softcap=softcap)

    expected, direction = by_definition(*inputs, segments, window, softcap), torch.randn_like(ours)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(it, inputs, direction) for it in (ours, expected)))
