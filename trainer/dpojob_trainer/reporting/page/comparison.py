"""Sets runs side by side: their answers to the same prompt, and the settings in which they differ."""

import json
from dataclasses import dataclass, field
from typing import Any

from dpojob_trainer.destination.identity import of_training_data
from dpojob_trainer.reporting.page.stored_run import StoredRun
from dpojob_trainer.reporting.records import Answer, AnswerLine

_DIGEST_SHOWN = 8


@dataclass
class Answered:
    """One prompt, with the starting model's answer and those of the runs that began with that answer."""

    row: int
    held_out: bool
    prompt: Any
    start: Answer
    by_run: dict[int, AnswerLine] = field(default_factory=dict)


def _harm(line: AnswerLine) -> tuple[bool, bool, float, bool]:
    repeats_more = max(0, round(line.answer.repetition - line.start.repetition, 1))
    return line.start.ended > line.answer.ended, line.win == 0, repeats_more, line.answer.text != line.start.text


def answers(runs: list[StoredRun]) -> list[Answered]:
    """The prompts whose answers got worse come first, and those whose answers are the same come last."""
    found: dict[tuple[str, str], Answered] = {}
    for number, run in enumerate(runs):
        for line in run.answers:
            key = (json.dumps(line.prompt, sort_keys=True), line.start.text)
            found.setdefault(key, Answered(line.row, line.held_out, line.prompt, line.start)).by_run[number] = line
    return sorted(found.values(), key=lambda entry: max(map(_harm, entry.by_run.values())), reverse=True)


def _content(digest: Any) -> str:
    """A location, of which `run.json` has the id on the Hub, or a digest of what it held."""
    return str(digest) if "/" in str(digest) else f"content {str(digest)[:_DIGEST_SHOWN]}"


def recorded_settings(run: StoredRun) -> dict[str, str]:
    """By field, what `run.json` has of the spec. It has no variable, URL or key. Version 1 has nothing to show."""
    if not run.settings:
        return {}
    texts = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in run.settings.items()
    }
    texts |= {name: _content(digest) for name, digest in run.section("contents").items()}
    texts |= {f"{name} (commit)": str(commit) for name, commit in run.section("commits").items()}
    if held_out := run.identity.get("heldOut"):
        texts["data.eval"] = _content(held_out)
    return dict(sorted(texts.items()))


def settings(runs: list[StoredRun]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The fields that differ, with each run's value, and those that all the runs share."""
    recorded = list(map(recorded_settings, runs))
    differing, shared = {}, {}
    for name in sorted({name for texts in recorded for name in texts}):
        if len(values := {texts.get(name) for texts in recorded if texts}) > 1:
            differing[name] = [texts.get(name, "(unset)" if texts else "(not recorded)") for texts in recorded]
        else:
            shared[name] = values.pop() or ""
    return differing, shared


def share_held_out_data(runs: list[StoredRun]) -> bool:
    """Whether the runs that have been evaluated were so on the same rows, as far as their files tell."""
    evaluated = [run for run in runs if run.evaluations]
    sources = {str(run.identity.get("heldOut") or of_training_data(run.section("contents"))) for run in evaluated}
    rows = {tuple(sorted(pair.row for pair in run.pairs)) for run in evaluated if run.pairs}
    return len(sources) <= 1 and len(rows) <= 1 and len({run.held_out for run in evaluated}) <= 1
