"""Compiles the Triton kernels for real GPUs. The compiler needs no GPU, and is stricter than the interpreter."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dpojob_trainer.kernels import triton_kernels

# The oldest GPU that the default image supports, and the H100.
TARGETS = {75: "*fp16", 90: "*bf16"}
TYPES = {"count": "i32", "labels": "*i64", "results": "*fp32"}
CONSTANTS = {
    "_swiglu": {"BLOCK": 4096},
    "_swiglu_backward": {"BLOCK": 4096},
    "_rotate": {"HEADS": 28, "HALF": 40, "BACKWARD": True, "ROWS": 32, "COLUMNS": 64},
    "_softmax_of_others": {"WORDS": 152064, "FACTOR": 256, "ROWS": 1, "COLUMNS": 8192},
}

if __name__ == "__main__":
    for name, kernel in vars(triton_kernels).items():
        for capability, floats in TARGETS.items() if isinstance(kernel, triton.JITFunction) else ():
            types = {
                argument: "constexpr" if argument in CONSTANTS[name] else TYPES.get(argument, floats)
                for argument in kernel.arg_names
            }
            source, target = ASTSource(kernel, types, CONSTANTS[name]), GPUTarget("cuda", capability, 32)
            assert triton.compile(source, target, {"num_warps": 16}).asm["cubin"]
            print(name, capability)
