"""What an evaluation says of the held-out examples: an honest headline, and a line for each."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from dpojob_api.status.status import Metrics, SourceMetrics
from dpojob_trainer.algorithms.base import Evaluated
from dpojob_trainer.data.example import Original
from dpojob_trainer.objectives.base import LossInputs, Objective, finite, gap
from dpojob_trainer.reporting.interval import wilson_interval
from dpojob_trainer.reporting.records import ExampleLine

_WITH_TEXT = 32


def _has_pairs(evaluated: Evaluated) -> bool:
    return len(evaluated.examples[0].completions) == 2


def _by_source(objective: Objective, inputs: LossInputs, sources: Sequence[int | None]) -> list[SourceMetrics]:
    places = defaultdict[int, list[int]](list)
    for place, mix in enumerate(sources):
        if mix is not None:
            places[mix].append(place)
    figures = ((mix, objective.metrics(inputs.of_rows(rows)).to_json()) for mix, rows in sorted(places.items()))
    return [SourceMetrics.model_validate(metrics | {"mix": mix}) for mix, metrics in figures]


def with_headline(evaluated: Evaluated, originals: Sequence[Original]) -> Metrics:
    """The evaluation's metrics, with the accuracy's interval, that of "the longer answer wins", and each source's."""
    metrics, inputs, more = evaluated.metrics, evaluated.inputs, dict[str, Any]()
    if inputs is None:
        return metrics
    rows = [(original.mix, original.row) for original in map(originals.__getitem__, evaluated.indices)]
    if metrics.reward_accuracy is not None:
        if _has_pairs(evaluated):
            # The pairs of one row share their answers, so they count as one observation.
            count = len(set(rows))
            more["length_accuracy"] = (gap(inputs.counts).double().sign().mean().item() + 1) / 2
        else:
            # Each good answer is compared with each bad one, so the rarer label limits what is known.
            count = int(min(inputs.is_desirable.sum(), (~inputs.is_desirable).sum()))
        more["reward_accuracy_low"], more["reward_accuracy_high"] = wilson_interval(metrics.reward_accuracy, count)
    if sources := _by_source(evaluated.objective, inputs, [mix for mix, _ in rows]):
        more["sources"] = sources
    return metrics.model_copy(update=more)


def example_lines(evaluated: Evaluated, originals: Sequence[Original], tokenizer: Any, step: int) -> list[ExampleLine]:
    if (inputs := evaluated.inputs) is None:
        return []
    rewards, has_pairs, lines = evaluated.objective.rewards(inputs), _has_pairs(evaluated), []
    worst = set(gap(rewards).argsort(stable=True)[:_WITH_TEXT].tolist() if has_pairs and rewards is not None else ())
    for place, (index, is_desirable) in enumerate(zip(evaluated.indices, inputs.is_desirable.tolist(), strict=True)):
        original = originals[index]
        fields: dict[str, Any] = {"prompt": original.prompt.given} if place in worst else {}
        for column, side in enumerate(
            ("chosen", "rejected") if has_pairs else ["chosen" if is_desirable else "rejected"]
        ):
            fields[f"reward_{side}"] = None if rewards is None else finite(rewards[place, column])
            fields[f"logp_{side}"] = finite(inputs.policy[place, column])
            fields[f"length_{side}"] = int(inputs.counts[place, column])
            if place in worst:
                ids = evaluated.examples[place].completions[column]
                fields[side] = tokenizer.decode(list(ids), skip_special_tokens=True)
        lines.append(ExampleLine(step=step, row=original.row, mix=original.mix, **fields))
    return lines
