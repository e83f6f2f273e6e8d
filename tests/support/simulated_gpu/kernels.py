"""Plain versions of the kernels that only CUDA has. Each checks its input as the real one does."""

import functools

import torch

from tests.support.simulated_gpu import counters
from tests.support.simulated_gpu.native import totals

_KERNELS = {}
_library = torch.library.Library("aten", "IMPL")


def access(tensor, operation, writes=False):
    """Returns a host tensor on the same memory, and notes that the current stream uses it."""
    torch._check(
        tensor.is_cuda, lambda: f"Expected all tensors to be on the same device, but {operation} got a cpu one"
    )
    return torch.ops.simulated.access(tensor.detach(), writes, operation)


def has_values(*tensors):
    return all(torch.ops.simulated.has_values(tensor.detach()) for tensor in tensors)


def _kernel(name):
    def register(function):
        @functools.wraps(function)
        def counted(*arguments, **options):
            totals.operations += 1
            counters.kernels[name] += 1
            with torch.autocast("cpu", enabled=False):
                return function(*arguments, **options)

        _KERNELS[name] = counted
        return function

    return register


def _compute(name, function, inputs, outputs):
    """Fills `outputs` with what `function` gives for the inputs on the host, floats widened to fp32."""
    given = [access(tensor, name) for tensor in inputs]
    if has_values(*inputs, *outputs):
        results = function(*(tensor.float() if tensor.is_floating_point() else tensor for tensor in given))
        for output, result in zip(outputs, results, strict=True):
            access(output, name, writes=True).copy_(result)
    return outputs


class _Attention:
    """Variable-length flash attention. A sequence's queries line up with its last keys."""

    def __init__(self, query, key, value, query_bounds, key_bounds, longest, dropout, causal, options):
        self.size, self.group = query.shape[-1], query.shape[1] // key.shape[1]
        checks = {
            "only variable lengths, with no dropout, are simulated": query_bounds is not None and not dropout,
            "paged keys are not simulated": options.get("seqused_k") is None and options.get("block_table") is None,
            "FlashAttention only support fp16 and bf16 data type": query.dtype in (torch.float16, torch.bfloat16),
            "query, key and value must have the same dtype": query.dtype == key.dtype == value.dtype,
            "the last dimension must be contiguous": query.stride(-1) == key.stride(-1) == value.stride(-1) == 1,
            "the head size must be a multiple of 8, and at most 256": self.size % 8 == 0 and self.size <= 256,
            "the key's heads must divide the query's": key.shape == value.shape and query.shape[1] % key.shape[1] == 0,
        }
        for message, holds in checks.items():
            torch._check(holds, lambda message=message: message)
        torch._check(query_bounds.dtype == key_bounds.dtype == torch.int32, lambda: "cu_seqlens must have dtype int32")
        self.lengths = [access(bounds, "flash attention").diff().tolist() for bounds in (query_bounds, key_bounds)]
        for lengths, rows, most in zip(self.lengths, (query, key), longest, strict=True):
            torch._check(
                sum(lengths) == len(rows) and max(lengths) <= most, lambda: "cu_seqlens does not fit the input"
            )
        self.scale = options.get("scale") or self.size**-0.5
        left, right = options.get("window_size_left"), 0 if causal else options.get("window_size_right")
        self.left, self.right = (longest[1] if side is None or side < 0 else side for side in (left, right))

    def _visible(self, queries, keys):
        """For each query, its first key and the one after its last."""
        own = torch.arange(keys - queries, keys)
        return (own - self.left).clamp(0, keys), (own + self.right + 1).clamp(0, keys)

    def count(self, matmuls, heads):
        ranges = map(self._visible, *self.lengths)
        totals.matmul_flops += matmuls * 2 * heads * self.size * sum(int((end - first).sum()) for first, end in ranges)

    def _sequences(self, query, key, value):
        """Each sequence's query, key, value and masked scores, with heads first."""
        key, value = (tensor.repeat_interleave(self.group, 1) for tensor in (key, value))
        lengths = zip((query, key, value), (self.lengths[0], self.lengths[1], self.lengths[1]), strict=True)
        for q, k, v in zip(*(tensor.transpose(0, 1).split(sizes, 1) for tensor, sizes in lengths), strict=True):
            (first, end), column = self._visible(q.shape[1], k.shape[1]), torch.arange(k.shape[1])
            hidden = (column < first[:, None]) | (column >= end[:, None])
            yield q, k, v, (q @ k.mT * self.scale).masked_fill(hidden, -torch.inf)

    def forward(self, query, key, value):
        parts = [
            (scores.softmax(-1) @ v, scores.logsumexp(-1)) for _, _, v, scores in self._sequences(query, key, value)
        ]
        output, log_sums = (torch.cat(column, 1) for column in zip(*parts, strict=True))
        return output.transpose(0, 1), log_sums

    def backward(self, gradient, query, key, value):
        parts, gradients = [], gradient.transpose(0, 1).split(self.lengths[0], 1)
        for g, (q, k, v, scores) in zip(gradients, self._sequences(query, key, value), strict=True):
            weights, of_weights = scores.softmax(-1), g @ v.mT
            of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * self.scale
            parts.append((of_scores @ k, of_scores.mT @ q, weights.mT @ g))
        of_query, *repeated = (torch.cat(column, 1).transpose(0, 1) for column in zip(*parts, strict=True))
        return of_query, *(tensor.unflatten(1, (-1, self.group)).sum(2) for tensor in repeated)


@_kernel("_flash_attention_forward")
def _flash_forward(query, key, value, query_bounds, key_bounds, max_q, max_k, dropout, causal, debug, **options):
    attention = _Attention(query, key, value, query_bounds, key_bounds, (max_q, max_k), dropout, causal, options)
    attention.count(2, query.shape[1])
    outputs = torch.empty_like(query), query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    _compute("flash attention", attention.forward, (query, key, value), outputs)
    return *outputs, query.new_empty(2, dtype=torch.uint64), query.new_empty(0), query.new_empty(0)


@_kernel("_flash_attention_backward")
def _flash_backward(gradient, query, key, value, output, log_sums, *settings, **options):
    query_bounds, key_bounds, max_q, max_k, dropout, causal, *_ = settings
    attention = _Attention(query, key, value, query_bounds, key_bounds, (max_q, max_k), dropout, causal, options)
    attention.count(5, query.shape[1])
    outputs = tuple(map(torch.empty_like, (query, key, value)))
    # The real kernel's workspace: the queries' gradient in fp32, and the keys' and values' for every query head.
    _workspace = (
        query.new_empty(len(query) + 128 * (len(query_bounds) - 1), *query.shape[1:], dtype=torch.float32),
        query.new_empty(2 * (attention.group > 1), len(key), *query.shape[1:]),
    )
    return _compute("flash attention's backward", attention.backward, (gradient, query, key, value), outputs)


def _check_norm(given, shape, weight):
    fits = weight is not None and tuple(weight.shape) == tuple(shape) == tuple(given.shape[-1:])
    torch._check(fits, lambda: f"Expected a weight of the input's last size, {given.shape[-1]}")


@_kernel("_fused_rms_norm")
def _norm_forward(given, shape, weight, epsilon):
    def forward(given, weight):
        factor = (given.square().mean(-1, keepdim=True) + (epsilon or torch.finfo().eps)).rsqrt()
        return given * factor * weight, factor

    _check_norm(given, shape, weight)
    outputs = given.new_empty(given.shape), given.new_empty(*given.shape[:-1], 1, dtype=torch.float32)
    return _compute("rms_norm", forward, (given, weight), outputs)


@_kernel("_fused_rms_norm_backward")
def _norm_backward(gradient, given, shape, factor, weight, wanted):
    def backward(gradient, given, factor, weight):
        unit, of_unit = given * factor, gradient * weight
        of_given = (of_unit - unit * (of_unit * unit).mean(-1, keepdim=True)) * factor
        return of_given, (gradient * unit).reshape(-1, len(weight)).sum(0)

    _check_norm(given, shape, weight)
    outputs = given.new_empty(given.shape), torch.empty_like(weight)
    _compute("rms_norm's backward", backward, (gradient, given, factor, weight), outputs)
    return tuple(output if is_wanted else None for output, is_wanted in zip(outputs, wanted, strict=True))


def _start_matmul(left, right, dtype, out):
    torch._check(left.dtype == right.dtype, lambda: "input dtypes must be the same")
    torch._check(dtype in (left.dtype, torch.float32), lambda: "out_dtype must be the inputs' dtype or fp32")
    torch._check(out is None or out.dtype == dtype, lambda: "out_dtype must be the dtype of the provided out tensor")
    totals.matmul_flops += 2 * left.numel() * right.shape[-1]
    return left.new_empty(*left.shape[:-1], right.shape[-1], dtype=dtype) if out is None else out


@_kernel("mm.dtype")
@_kernel("mm.dtype_out")
@_kernel("bmm.dtype")
@_kernel("bmm.dtype_out")
def _wide_matmul(left, right, dtype, *, out=None):
    return _compute("mm", lambda a, b: [a @ b], (left, right), [_start_matmul(left, right, dtype, out)])[0]


@_kernel("addmm.dtype")
@_kernel("addmm.dtype_out")
def _wide_addmm(added, left, right, dtype, *, beta=1, alpha=1, out=None):
    def addmm(added, left, right):
        return [torch.addmm(added, left, right, beta=beta, alpha=alpha)]

    return _compute("addmm", addmm, (added, left, right), [_start_matmul(left, right, dtype, out)])[0]


@_kernel("histc")
def _histogram(given, bins=100, min=0, max=0):
    """Unlike the CPU kernel, CUDA's also takes integers."""
    return _compute("histc", lambda values: [values.float().histc(bins, min, max)], [given], [given.new_empty(bins)])[0]


def install():
    for name, kernel in _KERNELS.items():
        _library.impl(name, kernel, "CUDA")
