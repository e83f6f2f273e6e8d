"""Numbers and lists as the log shows them."""

import json
from collections.abc import Sequence

from dpojob_api.status.status import AnswerMetrics, Metrics, SourceCounts, Upload

_NAMES_SHOWN = 50


def names(given: Sequence[str]) -> str:
    """The names of columns, each in quotes. They are the user's, and may hold commas or line breaks."""
    more = f" and {len(given) - _NAMES_SHOWN:,} more" if given[_NAMES_SHOWN:] else ""
    return ", ".join(json.dumps(name, ensure_ascii=False) for name in given[:_NAMES_SHOWN]) + more


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _accuracy(metrics: Metrics) -> str:
    """The reward accuracy. In an evaluation its interval follows, and the accuracy that length alone would get."""
    text = f"accuracy {number(metrics.reward_accuracy, '.2f')}"
    if metrics.reward_accuracy_low is not None:
        text += f" ({metrics.reward_accuracy_low:.2f} to {number(metrics.reward_accuracy_high, '.2f')})"
    return text if metrics.length_accuracy is None else f"{text}  longer wins {metrics.length_accuracy:.2f}"


def source_summary(counts: SourceCounts) -> str:
    """What became of one source of a mix."""
    dropped = "".join(f", {count:,} dropped as {reason}" for reason, count in counts.dropped.items())
    return (
        f"{counts.rows:,} rows: {counts.train:,} to train on ({counts.per_epoch:,} in an epoch), "
        f"{counts.eval:,} held out{dropped}"
    )


def summary(metrics: Metrics) -> str:
    if metrics.perplexity is not None:
        return f"loss {number(metrics.loss, '.4f')}  perplexity {metrics.perplexity:.4g}"
    line = f"loss {number(metrics.loss, '.4f')}  {_accuracy(metrics)}  margin {number(metrics.reward_margin, '+.3f')}"
    for name, chosen, rejected, style in (
        ("rewards", metrics.reward_chosen, metrics.reward_rejected, "+.2f"),
        ("logps", metrics.logp_chosen, metrics.logp_rejected, ".1f"),
    ):
        if (chosen, rejected) != (None, None):
            line += f"  {name} {number(chosen, style)}/{number(rejected, style)}"
    online = (
        ("score", metrics.score, ".3f"),
        ("wins", metrics.win_rate, ".2f"),
        ("kl", metrics.kl, "+.2f"),
        ("ties", metrics.tie_rate, ".2f"),
        ("failed", metrics.failure_rate or None, ".2f"),
        ("length", metrics.answer_length, ".0f"),
    )
    return line + "".join(f"  {name} {value:{style}}" for name, value, style in online if value is not None)


def answer_summary(metrics: AnswerMetrics) -> str:
    """A check's figures, each with the starting model's in parentheses."""
    figures = (
        ("ended", metrics.end_rate, metrics.start_end_rate, ".2f"),
        ("repetition", metrics.repetition, metrics.start_repetition, ".2f"),
        ("length", metrics.answer_length, metrics.start_answer_length, ".0f"),
        ("token logp", metrics.token_logp, metrics.start_token_logp, ".2f"),
        ("wins", metrics.win_rate, None, ".2f"),
    )
    return "  ".join(
        f"{name} {value:{style}}" + ("" if start is None else f" (was {start:{style}})")
        for name, value, start, style in figures
        if value is not None
    )


def upload_summary(upload: Upload) -> str:
    if upload.commit:
        return f"{upload.repo}, commit {upload.commit}"
    if not upload.total_bytes:
        return upload.repo
    return f"{upload.repo}: {(upload.bytes or 0) / 1e6:,.1f} of {upload.total_bytes / 1e6:,.1f} MB"
