"""The report of `dpojob validate`, for people."""

from collections.abc import Iterator

from dpojob_api.reports.validate import SamplePart, ValidateReport
from dpojob_api.status.dropped import explain_dropped
from dpojob_api.status.status import SourceCounts
from dpojob_api.text import as_message
from dpojob_trainer.reporting.log_lines import names, source_summary

_BAR = 40
_FILES_SHOWN = 5


def _counts(report: ValidateReport) -> Iterator[str]:
    files, data = report["files"], report["data"]
    more = f" and {len(files) - _FILES_SHOWN:,} more" if files[_FILES_SHOWN:] else ""
    yield f"Files:     {', '.join(files[:_FILES_SHOWN])}{more}"
    yield f"Layout:    {'; '.join(f'{name} ({count:,} rows)' for name, count in report['layouts'].items())}"
    if unused := report.get("unusedColumns"):
        yield f"Unused:    column{'s' * (len(unused) > 1)} {names(unused)}"
    used = f": {data['train']:,} to train on, {data['eval']:,} held out" if "train" in data else ""
    yield f"Rows:      {data['rows']:,}{used}"
    for number, source in enumerate(data.get("sources", ())):
        yield f"{'':11}data.mix[{number}]: {source_summary(SourceCounts.model_validate(source))}"
    for number, line in enumerate(explain_dropped(data["dropped"]) or ["none"]):
        yield f"{'' if number else 'Dropped:':11}{line}"


def _lengths(report: ValidateReport) -> Iterator[str]:
    lengths, cut, noun = report["lengths"], report["cut"], "rows" if "completion" in report["sample"] else "pairs"
    yield (
        f"Truncated: {report['data']['truncated']:,} at {cut['limit']:,} tokens: {cut['prompts']:,} prompts lose "
        f"their oldest turns or their start, {cut['answers']:,} {noun} the end of an answer; "
        f"{cut['tokens']:,} tokens in all"
    )
    yield f"Steps:     {report['steps']:,}"
    what = ("a prompt", "a prompt and its answer", "a prompt and its longer answer")[len(report["sample"]) - 1]
    spread = f"median {lengths['median']:,}, 95% within {lengths['p95']:,}, most {lengths['longest']:,}"
    yield f"\nTokens in {what}: {spread}"
    tallest = max(band["rows"] for band in lengths["histogram"])
    for band in lengths["histogram"]:
        bar, over = "#" * -(-_BAR * band["rows"] // tallest), "over" if band["from"] > cut["limit"] else ""
        yield f"{band['from']:>9,} to {band['to']:<9,}{band['rows']:>9,} {over:4} {bar}".rstrip()


def _sample(sample: dict[str, SamplePart]) -> Iterator[str]:
    if len(sample) > 1:
        first = "pair" if "chosen" in sample else "example"
        yield f"\nThe first {first}, as the model sees it. The tokens between [[ and ]] are scored."
    else:
        yield "\nThe first prompt, as the model sees it."
    for name, part in sample.items():
        yield f"--- {name}, {len(part['ids']):,} tokens"
        spans = (f"[[{span['text']}]]" if span["scored"] else span["text"] for span in part.get("spans", ()))
        yield "".join(spans) or part["text"]
    yield "---"


def describe(report: ValidateReport) -> str:
    lines: list[str] = []
    if "data" in report:
        lines += map(as_message, _counts(report))
    if "sample" in report:
        lines += [*_lengths(report), *_sample(report["sample"])]
    lines += [as_message(f"Note: {note}") for note in report.get("notes", ())]
    lines += [as_message(f"Warning: {warning}") for warning in report["warnings"]]
    lines += [as_message(f"Not checked: {reason}") for reason in report["notChecked"]]
    if report["valid"]:
        lines.append(f"Valid. Checked: {', '.join(report['checked'])}.")
    return "\n".join(lines)
