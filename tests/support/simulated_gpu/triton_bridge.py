"""Runs Triton kernels on device tensors in Triton's interpreter, and corrects it where it differs from a GPU."""

from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import autotuner, interpreter

from tests.support.simulated_gpu import counters
from tests.support.simulated_gpu.kernels import access
from tests.support.simulated_gpu.native import settings, totals

_Builder, _Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
# In the interpreter these return None.
_LIBDEVICE = {name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log1p", "log2", "sqrt", "tanh")}
_LIBDEVICE["rsqrt"] = lambda values: 1 / np.sqrt(values)


def _launch(interpret):
    def run(kernel, *arguments, grid, warmup, **options):
        name, given = kernel.fn.__name__, dict(zip(kernel.arg_names, arguments, strict=False)) | options
        tensors = {key: value for key, value in given.items() if torch.is_tensor(value)}
        for key, tensor in tensors.items():
            if not tensor.is_cuda:
                raise ValueError(f"Pointer argument ({key}) cannot be accessed from Triton (cpu tensor?)")
        totals.operations += 1
        counters.kernels[name] += 1
        if settings.count_only:
            return
        on_host = {key: access(tensor, name) for key, tensor in tensors.items()}
        before = {key: _bits(tensor).clone() for key, tensor in on_host.items()}
        # A GPU raises nothing for the lanes that a mask leaves out.
        with np.errstate(all="ignore"):
            interpret(kernel, grid=grid, warmup=warmup, **given | on_host)
        # A kernel's signature does not say which arguments it writes to.
        for key, tensor in tensors.items():
            if not torch.equal(before[key], _bits(on_host[key])):
                access(tensor, name, writes=True)

    return run


def _bits(tensor):
    """The tensor's bits as integers, because NaN differs from itself."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return _Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(handle):
    values = torch.from_numpy(np.array(handle.data, dtype=np.float32))
    return _Handle(values.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def _compute_bf16_as_floats():
    """NumPy has no bf16. The interpreter holds it in integers, adds those, and truncates where a GPU rounds."""
    cast, binary, dot = _Builder.cast_impl, _Builder.binary_op, _Builder.create_dot

    def cast_impl(builder, source, to):
        return _rounded(_widened(source)) if to.scalar == tl.bfloat16 else cast(builder, _widened(source), to)

    def binary_op(builder, left, right, operation):
        result = binary(builder, _widened(left), _widened(right), operation)
        return _rounded(result) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    _Builder.cast_impl, _Builder.binary_op = cast_impl, binary_op
    _Builder.create_dot = lambda builder, left, right, *rest: dot(builder, _widened(left), _widened(right), *rest)
    _Builder.get_bf16 = lambda builder, value: _rounded(_Handle(np.array([value], dtype=np.float32), tl.float32))


def _patch_the_language_once():
    """The interpreter would patch all of `triton.language` anew in each `tl.sum`, which is most of its time."""
    patch, modules = interpreter._patch_lang, set()

    def once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = once


def _elementwise(function):
    return lambda given: tl.tensor(_Handle(function(given.handle.data), given.handle.dtype), given.type)


def install():
    interpreter.InterpretedFunction.run = _launch(interpreter.InterpretedFunction.run)
    # The arguments are on the host already.
    interpreter.GridExecutor._init_args_hst = lambda executor, arguments, options: (arguments, options)
    interpreter.GridExecutor._restore_args_dev = lambda *arguments: None
    # There is nothing to time, so the first configuration wins.
    autotuner.Autotuner._bench = lambda *arguments, **options: [0.0, 0.0, 0.0]
    vars(libdevice).update({name: _elementwise(function) for name, function in _LIBDEVICE.items()})
    _compute_bf16_as_floats()
    _patch_the_language_once()
