"""The report of `dpojob plan`, for people."""

import math
from collections.abc import Callable, Iterable, Iterator

from dpojob_api.reports.plan import Choice, PlanReport, as_in_yaml
from dpojob_api.spec.quantities import in_units
from dpojob_api.text import as_message
from dpojob_cli.tables import table


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    return [f"  {line}" for line in table(header, rows, align="right")]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _flag(choice: Choice) -> str:
    return "true" if choice["gradientCheckpointing"] else "false"


def _recomputing(report: PlanReport, choice: Choice) -> str:
    if kept := choice["keptLayers"]:
        return f"{report['layers'] - kept} of {report['layers']} layers"
    return "yes" if choice["gradientCheckpointing"] else "no"


def _moments(report: PlanReport) -> Iterator[str]:
    job = report["job"]
    columns = job["moments"] | ({"on the host": job["onHost"]} if job["host"] and report["device"]["isGpu"] else {})
    choices = f"microBatchTokens {job['microBatchTokens']} and gradientCheckpointing {_flag(job)}"
    sharing = [f"sequenceParallel {report['sequenceParallel']}"] * (report["sequenceParallel"] > 1)
    settings = ", ".join([job["name"], *sharing, *["offloadActivations"] * report["offloadActivations"], choices])
    yield f"Each rank, with {settings}:"
    rows = [
        [part, *(in_units(sizes[part]) if sizes[part] else "-" for sizes in columns.values())] for part in job["onHost"]
    ]
    yield from _table(["", *columns], rows)
    if job["keptLayers"]:
        yield f"Only {_recomputing(report, job)} recompute."
    largest = f"The largest micro-batch has {job['tokens']:,} tokens{' on each rank' * bool(sharing)}"
    longest = report["longestSequence"]
    if asked := report["askedPairTokens"]:
        yield f"{largest}, with pairs of {asked:,} tokens in place of the data."
    elif why := report["whyNoData"]:
        yield f"{largest}, with pairs as long as maxLength allows: {longest:,}."
        yield f"The data was not read, and may need less. {as_message(why)}"
    else:
        yield f"{largest}, with the data's longest pairs: up to {longest:,} in a prompt and its answer."
    if report["isRough"]:
        yield "This model cannot be traced without weights, so its activations are only a rough guess."


def _choices(report: PlanReport) -> Iterator[str]:
    known, on_gpus = report["device"]["memory"] is not None, report["device"]["isGpu"]
    columns: dict[str, tuple[bool, Callable[[Choice], str]]] = {
        "microBatchTokens": (True, lambda choice: str(choice["microBatchTokens"])),
        "recomputes": (True, lambda choice: _recomputing(report, choice)),
        "peak": (True, lambda choice: in_units(choice["peak"])),
        "host, each pod": (
            on_gpus,
            lambda choice: in_units(choice["host"] * report["ranksInPod"]) if choice["host"] else "-",
        ),
        "smallest GPU": (on_gpus, lambda choice: in_units(choice["leastMemory"])),
        "fits": (known, lambda choice: "yes" if choice["fits"] else "no"),
        "fewest GPUs": (known and on_gpus, lambda choice: str(choice["fewestRanks"] or "-")),
    }
    shown = {name: cell for name, (applies, cell) in columns.items() if applies}
    rows = [[choice["name"], *(cell(choice) for cell in shown.values())] for choice in report["choices"]]
    yield from _table(["ZeRO", *shown], rows)


def _long_pairs(report: PlanReport) -> Iterator[str]:
    if other := report["forLongPairs"]:
        settings = " and ".join(f"{field} {as_in_yaml(value)}" for field, value in other["settings"].items())
        ranks = f" on {_count(other['ranks'], 'GPU')}" * (other["ranks"] != report["ranks"])
        pod = other["host"] * report["ranksInPod"]
        host = f" A pod would hold {in_units(pod)} in host memory." * bool(pod)
        yield f"It would fit{ranks} with {settings}, in {in_units(other['peak'])}.{host}"
    if (longest := report["longestFitting"]) and longest["isContext"]:
        yield f"With its own settings, any pair fits within the model's context of {longest['maxLength']:,} tokens."
    elif longest and longest["tokens"]:
        yield (
            f"With its own settings, the longest pair that fits has {longest['tokens']:,} tokens in its prompt and "
            f"answers. data.maxLength {longest['maxLength']} allows no more."
        )


def _verdict(report: PlanReport) -> Iterator[str]:
    job, device = report["job"], report["device"]
    if not job["fitsOnHost"] and report["hostLimit"] is not None:
        need = in_units(job["host"] * report["ranksInPod"])
        yield f"A pod needs {need} of host memory, and its limit is {in_units(report['hostLimit'])}."
    if device["memory"] is None or device["usable"] is None:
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
    elif report["forLongPairs"]:
        yield "No ZeRO settings fit alone."
    elif not any(choice["fewestRanks"] for choice in report["choices"]):
        longest = report["longestSequence"]
        settings = "lora" if job["gradientCheckpointing"] else "gradientCheckpointing or lora"
        yield f"No ZeRO settings fit. Set data.maxLength below {longest:,}, set {settings}, or add memory."
    else:
        fewest = min(report["choices"], key=lambda choice: choice["fewestRanks"] or math.inf)
        yield f"No ZeRO settings fit. The fewest GPUs that do are {fewest['fewestRanks']:,}, with {fewest['name']}."
    if not job["fits"] and job["fewestRanks"]:
        yield f"With its own settings it needs {_count(job['fewestRanks'], 'GPU')}."
    yield from _long_pairs(report)
    if quantized := report["withNf4"]:
        yield f"It would fit as QLoRA, in {in_units(quantized['peak'])}: model.quantization nf4, {quantized['name']}."


def describe(report: PlanReport) -> str:
    model, disk = report["model"], report["disk"]
    checkpoint, export, most = map(in_units, (disk["checkpoint"], disk["export"], disk["most"]))
    ranks = _count(report["ranks"], "GPU" if report["device"]["isGpu"] else "CPU rank")
    precision = report["precision"] + (f" over {report['quantization']}" if report["quantization"] else "")
    parts: list[Iterable[str]] = [
        [f"Training {model['trained']:,} of {model['weights']:,} weights in {precision} on {ranks}."],
        _moments(report),
        _choices(report),
        [f"Disk: {checkpoint} for a checkpoint, {export} for the export, {most} at most."],
        _verdict(report),
        *([f"Warning: {warning}"] for warning in report["warnings"]),
    ]
    return "\n\n".join("\n".join(part) for part in parts)
