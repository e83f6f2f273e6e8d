"""The report of `dpojob plan`, for people."""

from collections.abc import Callable, Iterable, Iterator

from dpojob_api.schema import Json
from dpojob_api.spec.quantities import in_units


def _table(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        yield "  ".join(["", first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _flag(summary: Json) -> str:
    return "true" if summary["gradientCheckpointing"] else "false"


def _moments(report: Json) -> Iterator[str]:
    job = report["job"]
    columns = job["moments"] | ({"on the host": job["onHost"]} if job["host"] and report["device"]["isGpu"] else {})
    choices = f"microBatchTokens {job['microBatchTokens']} and gradientCheckpointing {_flag(job)}"
    yield f"Each rank, with {job['name']}, {choices}:"
    rows = [[part, *(in_units(it[part]) if it[part] else "-" for it in columns.values())] for part in job["onHost"]]
    yield from _table([["", *columns], *rows])
    yield f"The largest micro-batch has {job['tokens']:,} tokens, with pairs as long as maxLength allows."
    if report["isRough"]:
        yield "This model cannot be traced without weights, so its activations are only a rough guess."


def _choices(report: Json) -> Iterator[str]:
    known, on_gpus = report["device"]["memory"] is not None, report["device"]["isGpu"]
    columns: dict[str, tuple[bool, Callable[[Json], str]]] = {
        "microBatchTokens": (True, lambda it: str(it["microBatchTokens"])),
        "recomputes": (True, lambda it: "yes" if it["gradientCheckpointing"] else "no"),
        "peak": (True, lambda it: in_units(it["peak"])),
        "host, each pod": (on_gpus, lambda it: in_units(it["host"] * report["ranksInPod"]) if it["host"] else "-"),
        "smallest GPU": (on_gpus, lambda it: in_units(it["leastMemory"])),
        "fits": (known, lambda it: "yes" if it["fits"] else "no"),
        "fewest GPUs": (known and on_gpus, lambda it: str(it["fewestRanks"] or "-")),
    }
    shown = {name: cell for name, (applies, cell) in columns.items() if applies}
    rows = [[it["name"], *(cell(it) for cell in shown.values())] for it in report["choices"]]
    yield from _table([["ZeRO", *shown], *rows])


def _verdict(report: Json) -> Iterator[str]:
    job, device = report["job"], report["device"]
    if not job["fitsOnHost"]:
        need = in_units(job["host"] * report["ranksInPod"])
        yield f"A pod needs {need} of host memory, and its limit is {in_units(report['hostLimit'])}."
    if device["memory"] is None:
        yield f"It needs GPUs of {in_units(job['leastMemory'])} or more. Add --gpu-memory to see what fits yours."
        if report["gradientCheckpointing"] is None:
            yield "On a GPU with room to keep the activations, the trainer will not recompute them."
        return
    has = f"of the {in_units(device['usable'])} that tensors may take of {in_units(device['memory'])}"
    yield f"It {'fits' if job['fits'] else 'does not fit'}: it needs {in_units(job['peak'])} {has} ({device['from']})."
    if not job["fits"] and job["smallerBudget"]:
        yield f"It would fit with microBatchTokens {job['smallerBudget']}."
    if report["lightest"]:
        yield f"The lightest ZeRO settings that fit: {report['lightest']}."
    elif not any(it["fewestRanks"] for it in report["choices"]):
        settings = "lora" if job["gradientCheckpointing"] else "gradientCheckpointing or lora"
        yield f"No ZeRO settings fit. Lower data.maxLength, set {settings}, or add memory."
    else:
        fewest = min((it for it in report["choices"] if it["fewestRanks"]), key=lambda it: it["fewestRanks"])
        yield f"No ZeRO settings fit. The fewest GPUs that do are {fewest['fewestRanks']:,}, with {fewest['name']}."
    if not job["fits"] and job["fewestRanks"]:
        yield f"With its own settings it needs {_count(job['fewestRanks'], 'GPU')}."


def describe(report: Json) -> str:
    model, disk = report["model"], {name: in_units(it) for name, it in report["disk"].items()}
    ranks = _count(report["ranks"], "GPU" if report["device"]["isGpu"] else "CPU rank")
    parts: list[Iterable[str]] = [
        [f"Training {model['trained']:,} of {model['weights']:,} weights in {report['precision']} on {ranks}."],
        _moments(report),
        _choices(report),
        [f"Disk: {disk['checkpoint']} for a checkpoint, {disk['export']} for the export, {disk['most']} at most."],
        _verdict(report),
        *([f"Warning: {warning}"] for warning in report["warnings"]),
    ]
    return "\n\n".join("\n".join(it) for it in parts)
