"""Whether the model got better, in plain words, and no more surely than the figures allow."""

from dataclasses import dataclass, replace

from dpojob_api.status.failures import Reason
from dpojob_api.status.status import Phase
from dpojob_trainer.reporting.page import findings
from dpojob_trainer.reporting.page.findings import Finding, Tone
from dpojob_trainer.reporting.page.stored_run import StoredRun

_MEASURES = (findings.ranking, findings.prediction, findings.judged)
_SIDE_EFFECTS = (
    findings.judged_on_new_prompts,
    findings.length_rule,
    findings.stopping,
    findings.repetition,
    findings.length,
    findings.likelihood,
)


@dataclass(frozen=True)
class Verdict:
    """What the report opens with."""

    headline: str
    tone: Tone
    summary: str
    state: str
    """How far the run has come, and which step the verdict is about."""
    findings: list[Finding]


def _listed(clauses: list[str]) -> str:
    return ", and ".join(filter(None, (", ".join(clauses[:-1]), clauses[-1])))


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def _has_degenerated(run: StoredRun) -> bool:
    failure = run.status.last_failure
    return run.status.phase == Phase.FAILED and failure is not None and failure.reason == Reason.DEGENERATED


def _collapse(run: StoredRun) -> str:
    evidence, step = findings.check_of(run).collapse, run.check_step
    sentences = [_sentence(f"Do not use the model of step {step:,}: {evidence}" if evidence else "Do not use it")]
    if sound := run.section("collapse").get("soundStep"):
        sentences.append(f"The last sound checkpoint is of step {sound}.")
    if (accuracy := findings.accuracy_of(run)) and accuracy.value > 0.5 and run.evaluation_step == step:
        sentences.append("Its held-out accuracy does not show this: a collapsed model can still rank pairs well.")
    return " ".join(sentences)


def _why_unmeasured(run: StoredRun) -> str:
    if not run.last_step:
        return "No step of training is recorded."
    if run.evaluations or run.held_out:
        return "It has not been evaluated since training began."
    return "The run has no held-out data. To measure the next one, set data.eval or data.evalFraction."


def _judgement(run: StoredRun, measures: list[Finding], side_effects: list[Finding]) -> tuple[str, Tone, str]:
    good, bad = ([found.clause for found in measures if found.tone == tone] for tone in (Tone.GOOD, Tone.BAD))
    caveats = [found.clause for found in side_effects if found.clause]
    also = f" {_sentence(f'also, {_listed(caveats)}')}" if caveats else ""
    if good and bad:
        return "The evidence is mixed", Tone.CAUTION, _sentence(f"{_listed(good)}, but {_listed(bad)}") + also
    if bad:
        return "The model got worse", Tone.BAD, _sentence(_listed(bad)) + also
    if good:
        caveats += [found.clause for found in measures if found.tone == Tone.NEUTRAL]
        if not caveats:
            return "The model got better", Tone.GOOD, _sentence(_listed(good))
        summary = f"{_sentence(_listed(good))} But {_listed(caveats)}."
        if _may_only_be_longer(run):
            return "The model may only have grown longer", Tone.CAUTION, summary
        return "The model got better, with caveats", Tone.CAUTION, summary
    tone = Tone.CAUTION if caveats else Tone.NEUTRAL
    if measures:
        summary = _sentence(_listed([found.clause for found in measures]))
        return "No evidence that the model got better", tone, f"{summary}{also} More held-out data would tell more."
    return "Not known whether the model got better", tone, _why_unmeasured(run) + also


def _may_only_be_longer(run: StoredRun) -> bool:
    """Whether its answers grew, in data where the longer answer does as well as the model."""
    rule, length = findings.length_rule(run), findings.length(run)
    favors_longer = (findings.evaluation_of(run).length_accuracy or 0) > 0.5
    return bool(favors_longer and rule and rule.clause and length and length.answer == "Yes")


def _state(run: StoredRun) -> str:
    total, failure = run.training.total_steps, run.status.last_failure
    step = f"step {run.last_step:,}" + (f" of {total:,}" if total else "")
    if run.status.phase == Phase.FAILED and failure:
        state = f"Failed ({failure.reason}) " + (f"at {step}." if run.last_step else "before its first step.")
    elif not run.has_finished:
        state = f"Not finished: it has reached {step}."
    elif any(split == "train" for split, _ in run.series):
        state = f"Finished at {step}."
    else:
        return "Evaluated against its reference, with no training. Step 0 is the starting model, and step 1 this one."
    if run.best_step is not None:
        state += f" This is about step {run.best_step:,}, the best" + (
            ", which was exported." if run.has_finished or run.training.model else " so far."
        )
        state += " It was picked on the same held-out data, so its figures flatter it a little."
        if later := [step for step, check in run.checks.items() if check.collapse and step > run.best_step]:
            state += f" The model collapsed later, at step {min(later):,}."
    elif run.evaluation_step not in (None, run.last_step):
        state += f" Its last evaluation was at step {run.evaluation_step:,}."
    return state


def verdict(run: StoredRun) -> Verdict:
    measures, side_effects = (
        [answer for question in questions if (answer := question(run))] for questions in (_MEASURES, _SIDE_EFFECTS)
    )
    found = [*measures, *side_effects, *filter(None, [findings.regressions(run)])]
    if _has_degenerated(run) or findings.check_of(run).collapse:
        # What speaks for a collapsed model comes last, and in no colour that recommends it.
        against = [finding for finding in found if finding.tone in (Tone.BAD, Tone.CAUTION)]
        rest = [replace(finding, tone=Tone.NEUTRAL) for finding in found if finding not in against]
        against.sort(key=lambda finding: finding.tone != Tone.BAD)
        return Verdict("The model collapsed", Tone.BAD, _collapse(run), _state(run), against + rest)
    headline, tone, summary = _judgement(run, measures, side_effects)
    if run.status.phase == Phase.FAILED:
        headline, tone, summary = "The job failed", Tone.BAD, f"Until then: {_lower(headline)}. {summary}"
        if not run.last_step:
            summary, found = "It trained nothing.", []
    elif not run.has_finished:
        headline = f"Not finished. So far: {_lower(headline)}"
    return Verdict(headline, tone, summary, _state(run), found)


def _lower(headline: str) -> str:
    return headline[:1].lower() + headline[1:]
