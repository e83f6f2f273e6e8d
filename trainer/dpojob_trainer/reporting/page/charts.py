"""Which charts a report has, with few enough points that a long run still gives a light page."""

import math
from dataclasses import dataclass
from statistics import StatisticsError, correlation, fmean

from markupsafe import Markup

from dpojob_trainer.reporting.page.drawing import Plot, Point, Series, draw
from dpojob_trainer.reporting.page.stored_run import StoredRun
from dpojob_trainer.reporting.records import ANSWERS

COLOURS = 8
"""How many the style sheet has for runs."""
_MOST_POINTS, _MOST_DOTS, _MOST_PAIRS = 120, 24, 500


@dataclass(frozen=True)
class Chart:
    """A drawn chart, and how to read it."""

    title: str
    caption: str
    svg: Markup


@dataclass(frozen=True)
class _Curve:
    title: str
    caption: str
    metrics: tuple[str, ...]
    """The second is dashed."""
    splits: tuple[str, ...] = ("train", "eval")
    is_share: bool = False
    from_zero: bool = False
    level: float | None = None


# A tuple holds the same curve from other metrics, for runs that lack the first.
_CURVES = (
    (_Curve("Loss", "Lower is better. If only the held-out loss rises, the model overfits.", ("loss",)),),
    (
        _Curve(
            "Reward accuracy",
            "Pairs whose chosen answer has the higher reward. Bars are 95% intervals, and 50% is chance.",
            ("rewardAccuracy",),
            is_share=True,
            level=0.5,
        ),
    ),
    (
        _Curve(
            "Rewards",
            "Chosen answers are solid, and rejected ones dashed. A fall means that they became less likely.",
            ("rewardChosen", "rewardRejected"),
            level=0,
        ),
        _Curve("Reward margin", "The chosen answer's reward minus the rejected one's.", ("rewardMargin",), level=0),
    ),
    (
        _Curve(
            "Answers that end",
            "Of those that the model wrote. A fall means that it is losing the ability to stop.",
            ("endRate",),
            (ANSWERS,),
            is_share=True,
        ),
        _Curve("Answers that end", "Of those that the model wrote.", ("endRate",), is_share=True),
    ),
    (
        _Curve(
            "Answer length", "Tokens in an answer that the model wrote.", ("answerLength",), (ANSWERS,), from_zero=True
        ),
        _Curve("Answer length", "Tokens in an answer that the model wrote.", ("answerLength",), from_zero=True),
    ),
    (
        _Curve(
            "Likelihood of chosen answers",
            "The log-probability of a token. A steep fall comes before a collapse.",
            ("tokenLogp",),
            (ANSWERS,),
        ),
    ),
    (
        _Curve(
            "Win rate",
            "Answers that the judge prefers to the starting model's. 50% is no change.",
            ("winRate",),
            ("eval", ANSWERS),
            is_share=True,
            level=0.5,
        ),
    ),
    (_Curve("Judge's score", "The mean score of an answer. Higher is better.", ("score",)),),
    (_Curve("KL divergence", "How far the model has moved from the reference.", ("kl",), level=0),),
)


def _thinned(values: dict[int, float]) -> list[Point]:
    """The values, with each span of steps as its mean if there are too many."""
    steps = sorted(values)
    width = math.ceil(len(steps) / _MOST_POINTS)
    spans = [steps[start : start + width] for start in range(0, len(steps), width)]
    return [Point(fmean(span), fmean(values[step] for step in span)) for span in spans]


def _interval(run: StoredRun, metric: str, step: int) -> tuple[float, float] | None:
    low, high = (run.series.get(("eval", metric + end), {}).get(step) for end in ("Low", "High"))
    return None if low is None or high is None else (low, high)


def _series(run: StoredRun, split: str, metric: str, classes: str) -> Series | None:
    values = run.series.get((split, metric), {})
    if metric == "rewardAccuracy":
        # While every pair ties it is 0, which would look like a model that is always wrong.
        margins = run.series.get((split, "rewardMargin"), {})
        values = {step: value for step, value in values.items() if value or margins.get(step) != 0}
    if not values:
        return None
    if split == "train" or len(values) > _MOST_DOTS:
        return Series(classes + " train" * (split == "train"), _thinned(values), dots=len(values) == 1)
    points = [
        Point(step, value, f"step {step:,}: {value:.4g}", _interval(run, metric, step))
        for step, value in sorted(values.items())
    ]
    return Series(classes, points, dots=True)


def marks(runs: list[StoredRun]) -> dict[str, float]:
    """The steps to point out, if there is only one run."""
    if len(runs) > 1:
        return {}
    collapse = min((step for step, check in runs[0].checks.items() if check.collapse), default=None)
    return {name: step for name, step in (("best", runs[0].best_step), ("collapse", collapse)) if step is not None}


def _chart(curve: _Curve, runs: list[StoredRun]) -> Chart | None:
    series = [
        found
        for split in curve.splits
        for number, run in enumerate(runs)
        for metric, dashes in zip(curve.metrics, ("", " dashed"), strict=False)
        if (found := _series(run, split, metric, f"run-{number % COLOURS}{dashes}"))
    ]
    if not series:
        return None
    plot = Plot(
        series,
        is_share=curve.is_share,
        from_zero=curve.from_zero,
        levels=[] if curve.level is None else [curve.level],
        # These draw nothing, and give every chart the same steps.
        marks={"first": 0, "last": max(run.last_step for run in runs)} | marks(runs),
    )
    return Chart(curve.title, curve.caption, draw(plot))


def _covers(curve: _Curve, run: StoredRun) -> bool:
    return any((split, curve.metrics[0]) in run.series for split in curve.splits)


def curves(runs: list[StoredRun]) -> list[Chart]:
    """Each curve that any run has, from the metrics that most of the runs have."""
    chosen = (max(kinds, key=lambda curve: sum(_covers(curve, run) for run in runs)) for kinds in _CURVES)
    return [chart for curve in chosen if (chart := _chart(curve, runs))]


def margin_against_length(run: StoredRun, number: int) -> Chart:
    # Evenly through the margins' order, so that the lowest is always among them.
    shown = sorted(run.pairs, key=lambda pair: pair.margin)[:: math.ceil(len(run.pairs) / _MOST_PAIRS)]
    series = [
        Series(f"pairs {classes}", points, line=False, dots=True)
        for classes, is_wrong in ((f"run-{number % COLOURS}", False), ("wrong", True))
        if (
            points := [
                Point(pair.length_gap, pair.margin, f"row {pair.row}")
                for pair in shown
                if (pair.margin < 0) == is_wrong
            ]
        )
    ]
    plot = Plot(series, "tokens: chosen minus rejected", "margin", levels=[0], marks={"level": 0}, size=(540, 300))
    sample = f"{len(shown):,} of {len(run.pairs):,} pairs are shown. " * (len(shown) < len(run.pairs))
    return Chart(run.name, sample + _correlation(run), draw(plot))


def _correlation(run: StoredRun) -> str:
    try:
        value = correlation([pair.length_gap for pair in run.pairs], [pair.margin for pair in run.pairs])
    except StatisticsError:
        return "The pairs do not differ enough for a correlation."
    return f"The correlation of margin and length is {value:+.2f}, where 0 is none and ±1 is complete."
