"""Attention over a packed row, by its definition."""

import torch

from dpojob_trainer.kernels.attention import Window, packed_attention
from dpojob_trainer.kernels.attention.layout import PackedLayout

# A prompt of one token has an empty segment, and the long pair spans several blocks.
LAYOUT = PackedLayout(3, ((4, 2, 5), (0, 1, 1), (527, 40, 600)))
# One, three and four completions, after short, empty and long prompts.
MIXED_LAYOUT = PackedLayout(3, ((4, 2), (5, 3, 1, 6), (0, 1), (0, 2, 2, 1), (200, 7), (190, 9, 70, 1, 30)))


def by_definition(query, key, value, layout, window, softcap):
    """Attention through one dense mask, written from the rule."""
    places = [(-1, 0, at) for at in range(layout.lead)]
    for example, lengths in enumerate(layout.examples):
        for part, length in enumerate(lengths):
            places += [(example, part, layout.lead + at + (lengths[0] if part else 0)) for at in range(length)]
    example, part, position = torch.tensor(places).T
    distance = position[:, None] - position
    visible = ((example[:, None] == example) | (example == -1)) & ((part[:, None] == part) | (part == 0))
    visible &= (distance >= 0) & (distance < (window or len(places)))
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = query @ key.mT * 0.3
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value).transpose(1, 2)


def assert_by_definition(
    layout, window=None, softcap=None, device="cpu", dtype=torch.float32, heads=(4, 2, 2), blocks=None, **tolerance
):
    torch.manual_seed(0)
    inputs = [torch.randn(1, count, sum(layout.lengths()), 8).to(dtype).float().requires_grad_() for count in heads]

    there, options = (tensor.to(device, dtype) for tensor in inputs), {"pair_layout": layout, "pair_blocks": blocks}
    ours, _ = packed_attention(None, *there, Window(window), scaling=0.3, softcap=softcap, **options)

    expected = by_definition(*inputs, layout, window, softcap)
    ours, direction = ours.cpu().float(), torch.randn_like(expected)
    torch.testing.assert_close(ours, expected, **tolerance)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, inputs, direction) for output in (ours, expected)), **tolerance
    )
