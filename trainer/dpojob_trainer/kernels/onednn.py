"""Matmuls through oneDNN where that is quicker than torch's own choice.

On x86 torch gives fp32 matmuls to MKL, which leaves AVX-512 unused on AMD's processors.
"""

import torch

from dpojob_trainer.distributed.torch_patches import onednn_linear

_ON_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and torch.backends.mkldnn.is_available()
# oneDNN compiles a kernel for each new shape, which a smaller matmul does not repay.
_MULTIPLICATIONS = 2**20


def _suits(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    return (
        _ON_X86
        and rows.is_cpu
        and rows.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and len(rows) * weight.numel() >= _MULTIPLICATIONS
        and (weight.is_contiguous() or weight.T.is_contiguous())
        # The operator would ignore its stride.
        and (bias is None or bias.is_contiguous())
    )


def can_block(weight: torch.Tensor) -> bool:
    """Whether oneDNN can keep this weight in its own format."""
    return _ON_X86 and weight.is_cpu and weight.dtype == torch.float32


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """As `F.linear` for two matrices, but with no gradient."""
    if _suits(rows, weight, bias):
        return onednn_linear(rows, weight, bias)
    # ZeRO-3 replaces `F.linear` with a function whose overhead on the host is longer than a thin matmul on a GPU.
    return rows @ weight.T if bias is None else torch.addmm(bias, rows, weight.T)
