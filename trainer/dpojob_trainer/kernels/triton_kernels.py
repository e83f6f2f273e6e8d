"""The Triton kernels, and their launches. They read each number once, compute in fp32, and round once.

Only torch's CUDA builds come with Triton, so this module is imported when the first tensor on a GPU arrives.
"""

import torch
import triton
import triton.language as tl

_BLOCK = 4096


@triton.jit
def _swiglu(gates: tl.tensor, ups: tl.tensor, outputs: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    gate = tl.load(gates + at, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(outputs + at, gate * tl.sigmoid(gate) * up, mask=inside)


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    output, count = gate.new_empty(gate.shape), gate.numel()
    _swiglu[(triton.cdiv(count, _BLOCK),)](gate.contiguous(), up.contiguous(), output, count, _BLOCK, num_warps=8)
    return output


@triton.jit
def _swiglu_backward(
    gradients: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    of_gate: tl.tensor,
    of_up: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    gradient = tl.load(gradients + at, mask=inside, other=0.0).to(tl.float32)
    gate = tl.load(gates + at, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups + at, mask=inside, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(of_gate + at, gradient * up * sigmoid * (1 + gate * (1 - sigmoid)), mask=inside)
    tl.store(of_up + at, gradient * gate * sigmoid, mask=inside)


def swiglu_backward(gradient: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    of_gate, of_up, count = gate.new_empty(gate.shape), up.new_empty(up.shape), gate.numel()
    inputs = (tensor.contiguous() for tensor in (gradient, gate, up))
    _swiglu_backward[(triton.cdiv(count, _BLOCK),)](*inputs, of_gate, of_up, count, _BLOCK, num_warps=8)
    return of_gate, of_up


@triton.jit(do_not_specialize=["count"])
def _rotate(
    inputs: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    outputs: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # A row is one head of one token.
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < HALF)
    at, angle = row * (2 * HALF) + column, row // HEADS * (2 * HALF) + column
    first = tl.load(inputs + at, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(inputs + at + HALF, mask=inside, other=0.0).to(tl.float32)
    first_cos = tl.load(cosines + angle, mask=inside, other=0.0).to(tl.float32)
    second_cos = tl.load(cosines + angle + HALF, mask=inside, other=0.0).to(tl.float32)
    into_first = -tl.load(sines + angle, mask=inside, other=0.0).to(tl.float32)
    into_second = tl.load(sines + angle + HALF, mask=inside, other=0.0).to(tl.float32)
    if BACKWARD:
        into_first, into_second = into_second, into_first
    tl.store(outputs + at, first * first_cos + second * into_first, mask=inside)
    tl.store(outputs + at + HALF, second * second_cos + first * into_second, mask=inside)


def rotate(given: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, *, backward: bool) -> torch.Tensor:
    """Applies the rotary embedding, or its transpose, to a tensor of [rows, heads, tokens, size].

    A model makes that tensor token by token in memory, so the transpose below needs no copy.
    """
    rows, heads, tokens, size = given.shape
    by_token = given.transpose(1, 2).contiguous()
    cos, sin = (tensor.expand(rows, tokens, size).contiguous() for tensor in (cos, sin))
    output, count, columns = torch.empty_like(by_token), rows * tokens * heads, triton.next_power_of_2(size // 2)
    block = max(1, _BLOCK // 2 // columns)
    _rotate[(triton.cdiv(count, block),)](
        by_token, cos, sin, output, count, heads, size // 2, backward, block, columns, num_warps=8
    )
    return output.transpose(1, 2)


@triton.jit(do_not_specialize=["count"])
def _softmax_of_others(
    logits: tl.tensor,
    labels: tl.tensor,
    results: tl.tensor,
    count: tl.tensor,
    WORDS: tl.constexpr,
    FACTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = row < count
    label = tl.load(labels + row, mask=real, other=0)[:, None]
    starts = logits + row[:, None] * WORDS
    highest = tl.full((ROWS,), -float("inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    for first in range(0, WORDS, COLUMNS):
        word = first + tl.arange(0, COLUMNS)[None, :]
        logit = tl.load(starts + word, mask=real[:, None] & (word < WORDS), other=0.0).to(tl.float32)
        logit = tl.where((word < WORDS) & (word != label), logit, -float("inf"))
        higher = tl.maximum(highest, tl.max(logit, 1))
        total = total * tl.exp(highest - higher) + tl.sum(tl.exp(logit - higher[:, None]), 1)
        highest = higher
    tl.store(results + row, highest + tl.log(total), mask=real)
    if FACTOR > 0:
        for first in range(0, WORDS, COLUMNS):
            word = first + tl.arange(0, COLUMNS)[None, :]
            inside = real[:, None] & (word < WORDS)
            logit = tl.load(starts + word, mask=inside, other=0.0).to(tl.float32)
            logit = tl.where(inside & (word != label), logit, -float("inf"))
            tl.store(starts + word, tl.exp(logit - highest[:, None]) * (FACTOR / total[:, None]), mask=inside)


def softmax_of_others(logits: torch.Tensor, labels: torch.Tensor, factor: int) -> torch.Tensor:
    """Each row's log-sum-exp, with its label left out. Unless `factor` is 0, it overwrites the logits.

    They become `factor` times their softmax, again with the label left out.
    """
    count, words = logits.shape
    columns = min(triton.next_power_of_2(words), 2 * _BLOCK)
    results, rows = logits.new_empty(count, dtype=torch.float32), 2 * _BLOCK // columns
    _softmax_of_others[(triton.cdiv(count, rows),)](
        logits, labels.contiguous(), results, count, words, factor, rows, columns, num_warps=16
    )
    return results
