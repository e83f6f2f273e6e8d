"""What `dpojob evaluate` prints."""

from dpojob_api.reports.evaluate import EvaluateReport
from dpojob_api.schema import Json
from dpojob_api.spec.loss import pairs_need_reference
from dpojob_api.spec.spec import Spec
from dpojob_api.text import as_message
from dpojob_cli.tables import table
from dpojob_trainer.reporting.log_lines import number
from dpojob_trainer.runtime.redaction import redact

_HELD_OUT = (
    ("Judge's score", "score", ".3f"),
    ("Ties", "tieRate", ".0%"),
    ("KL from the reference", "kl", "+.2f"),
    ("Loss", "loss", ".4f"),
    ("Perplexity", "perplexity", ".4g"),
    ("Reward margin", "rewardMargin", "+.3f"),
    ("Reward, chosen", "rewardChosen", "+.3f"),
    ("Reward, rejected", "rewardRejected", "+.3f"),
    ("Log-probability, chosen", "logpChosen", ".1f"),
    ("Log-probability, rejected", "logpRejected", ".1f"),
    ("Likelihood accuracy", "likelihoodAccuracy", ".0%"),
)
_ANSWERS = (
    ("Answers that end", "endRate", ".0%"),
    ("Repetition", "repetition", ".0%"),
    ("Tokens in an answer", "answerLength", ".0f"),
    ("Log-probability of a chosen token", "tokenLogp", ".2f"),
)


def notes_on(spec: Spec, held_out: int, metrics: Json) -> list[str]:
    """What a reader must know of this job, to read its figures."""
    if not held_out:
        return ["No data is held out, so only the answers are evaluated, on training prompts."]
    source = spec.reference.source if spec.reference else None
    has_reference = pairs_need_reference(spec.loss.types) and "perplexity" not in metrics
    notes = {
        f"The reference is {source or 'the starting model'}.": has_reference,
        "Under TR-DPO the run's reference moved and this one does not, so rewards differ from the run's.": spec.sync,
        "The job is online: each model samples two answers to a held-out prompt, and online.judge orders them.": (
            spec.online
        ),
    }
    return [note for note, applies in notes.items() if applies]


def _headline(metrics: Json, held_out: int, *, is_online: bool) -> str:
    if is_online:
        wins = number(metrics.get("winRate"), ".0%")
        return f"Win rate against the starting model on {held_out:,} held-out prompts: {wins}."
    value, low, high = (number(metrics.get(f"rewardAccuracy{end}"), ".0%") for end in ("", "Low", "High"))
    if "rewardAccuracy" not in metrics:
        return f"Loss on {held_out:,} held-out answers: {number(metrics.get('loss'), '.4f')}."
    if "lengthAccuracy" not in metrics:
        return f"Reward accuracy on {held_out:,} held-out answers: {value} (95% interval: {low} to {high})."
    longer = number(metrics.get("lengthAccuracy"), ".0%")
    return (
        f"Reward accuracy on {held_out:,} held-out pairs: {value} (95% interval: {low} to {high}). "
        f'"The longer answer wins" gets {longer}.'
    )


def _rows(figures: tuple[tuple[str, str, str], ...], start: Json, now: Json) -> list[tuple[str, str, str]]:
    return [
        (name, number(start.get(key), style), number(now[key], style)) for name, key, style in figures if key in now
    ]


def _on_answers(answers: Json) -> list[str]:
    lines = []
    if prompts := answers.get("prompts"):
        lines += [f"Each model answered {prompts:,} prompts greedily, in up to {answers['maxNewTokens']:,} tokens."]
    if "winRate" in answers:
        lines += [f"By evaluation.judge, the model's win rate against the starting model is {answers['winRate']:.0%}."]
    if collapse := answers.get("collapse"):
        return [*lines, f"The model has collapsed: {collapse}. Do not serve it."]
    is_checked = prompts or "tokenLogp" in answers
    return [
        *lines,
        "The model has not collapsed." if is_checked else "To check for a collapse, raise evaluation.prompts.",
    ]


def describe(report: EvaluateReport, *, is_online: bool) -> str:
    metrics, answers = report.get("evalMetrics", {}), report["answerMetrics"]
    at_the_start = {key: answers.get(f"start{key[0].upper()}{key[1:]}") for _, key, _ in _ANSWERS}
    rows = _rows(_HELD_OUT, report.get("startEvalMetrics", {}), metrics) + _rows(_ANSWERS, at_the_start, answers)
    before = {source["mix"]: source for source in report.get("startEvalMetrics", {}).get("sources", ())}
    for source in metrics.get("sources", ()):
        figures = tuple((f"data.mix[{source['mix']}]: {name}", key, style) for name, key, style in _HELD_OUT)
        rows += _rows(figures, before.get(source["mix"], {}), source)
    page = [f"The report is in {report['report']}"] if "report" in report else []
    paragraphs = (
        [f"Evaluated {report['model']}", *report["notes"]],
        [_headline(metrics, report["heldOut"], is_online=is_online)] if metrics else [],
        table(("", "Start", "Model"), rows, align="right") if rows else [],
        [*_on_answers(answers), *page],
    )
    return "\n\n".join("\n".join(as_message(redact(line)) for line in lines) for lines in paragraphs if lines)
