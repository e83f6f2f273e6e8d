"""Attention over a packed row, by its definition."""

import torch

from dpojob_trainer.kernels.attention import Window, packed_attention
from dpojob_trainer.kernels.attention.layout import PackedLayout


def after_a_lead(lead, examples):
    """The layout of examples that share a lead. Each has the lengths of its own prompt and of its completions."""
    sequences = [(0, lead)]
    for prompt, first, *others in examples:
        sequences += [(lead, prompt + first), *((lead + prompt, other) for other in others)]
    return PackedLayout.of(sequences)


# A prompt of one token has an empty segment, and the long pair spans several blocks.
LAYOUT = after_a_lead(3, ((4, 2, 5), (0, 1, 1), (527, 40, 600)))
# One, three and four completions, after short, empty and long prompts. Then a conversation with three rejected turns.
MIXED_LAYOUT = after_a_lead(3, ((4, 2), (5, 3, 1, 6), (0, 1), (0, 2, 2, 1), (200, 7), (190, 9, 70, 1, 30)))
MIXED_LAYOUT = PackedLayout.of((*MIXED_LAYOUT.branches, (3, 9), (8, 220), (200, 4), (100, 30), (120, 2), (8, 1)))


def by_definition(query, key, value, layout, window, softcap):
    """Attention through one dense mask, written from the rule."""
    visible, sequence, start = torch.zeros(layout.tokens, layout.tokens, dtype=torch.bool), [], 0
    for shared, own in layout.branches:
        del sequence[shared:]
        for token in range(start, start := start + own):
            sequence.append(token)
            visible[token, sequence[-(window or len(sequence)) :]] = True
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = query @ key.mT * 0.3
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value).transpose(1, 2)


def assert_by_definition(
    layout, window=None, softcap=None, device="cpu", dtype=torch.float32, heads=(4, 2, 2), blocks=None, **tolerance
):
    torch.manual_seed(0)
    inputs = [torch.randn(1, count, layout.tokens, 8).to(dtype).float().requires_grad_() for count in heads]

    there, options = (tensor.to(device, dtype) for tensor in inputs), {"pair_layout": layout, "pair_blocks": blocks}
    ours, _ = packed_attention(None, *there, Window(window), scaling=0.3, softcap=softcap, **options)

    expected = by_definition(*inputs, layout, window, softcap)
    ours, direction = ours.cpu().float(), torch.randn_like(expected)
    torch.testing.assert_close(ours, expected, **tolerance)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, inputs, direction) for output in (ours, expected)), **tolerance
    )
