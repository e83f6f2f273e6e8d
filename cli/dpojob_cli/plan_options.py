"""The options of `dpojob plan`, apart from the command so that `--help` stays quick."""

import argparse
from typing import Any

_MOST_PAIR_TOKENS = 2**22


def _pair_tokens(text: str) -> int:
    if not (text.isdecimal() and 3 <= int(text) <= _MOST_PAIR_TOKENS):
        raise argparse.ArgumentTypeError(f"must be a whole number from 3 to {_MOST_PAIR_TOKENS}")
    return int(text)


def _gpu_memory(text: str) -> int:
    from dpojob_api.spec.quantities import bytes_of

    try:
        size = bytes_of(text.removesuffix("B"))
    except (ValueError, ArithmeticError):
        size = 0
    if not 2**20 <= size < 2**60:
        raise argparse.ArgumentTypeError(f"{text} must be an amount of memory with its unit, such as 80Gi")
    return size


def add_plan(commands: Any) -> argparse.ArgumentParser:
    plan: argparse.ArgumentParser = commands.add_parser(
        "plan",
        help="estimate a DPOJob's memory, and say which ZeRO settings fit",
        description="Estimate a DPOJob's memory and disk from its model's config, and warn of settings that would "
        "waste the run. Reads no weights. Takes the lengths of the data where that is in reach. "
        "Exits 0 if it fits or the GPU's memory is unknown, 1 if the model cannot be read, 2 for a bad spec, "
        "and 3 if it does not fit.",
    )
    plan.add_argument(
        "--gpu-memory", type=_gpu_memory, metavar="SIZE", help="one GPU's memory, such as 80Gi; default: this machine's"
    )
    plan.add_argument(
        "--pair-tokens",
        type=_pair_tokens,
        metavar="N",
        help="plan for pairs with N tokens in their prompt and answers together, in place of the data",
    )
    plan.add_argument("--json", action="store_true", help="print the plan as JSON, in bytes")
    return plan
