"""Chooses a job's objective, and refuses the settings that it could not honor."""

from dpojob_api.spec.data import DEFAULT_MAX_LENGTH
from dpojob_api.spec.loss import BY_QUANTILE, Loss
from dpojob_api.spec.spec import Spec
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.data.example import Kind
from dpojob_trainer.data.prepare import Summary
from dpojob_trainer.data.reader import kind_for
from dpojob_trainer.objectives.base import Objective
from dpojob_trainer.objectives.kto import Kto
from dpojob_trainer.objectives.preference import Preference
from dpojob_trainer.objectives.sft import Supervised

_OF_A_JUDGE = ("winRate", "score")


def _problem(spec: Spec, objective: Objective) -> str | None:
    name, metric = spec.loss.name, spec.best_metric
    if spec.reference and spec.reference.to_json() and not objective.needs_reference:
        return f"reference does nothing here, because {name} has no reference model. Remove it."
    if isinstance(objective, Supervised) and spec.loss.beta != Loss().beta:
        return "loss.beta does nothing here, because sft on single answers has no rewards. Remove it."
    if metric and metric not in (*objective.comparable, *_OF_A_JUDGE):
        return f"output.best.metric: {name} has no {metric}. Use {' or '.join(sorted(objective.comparable))}."
    if spec.loss.uses(BY_QUANTILE) and any(columns.weight for columns in spec.data.columns_in_use()):
        return (
            f"{name} compares a step's pairs in sorted order, where a row has no loss to weigh. Remove columns.weight."
        )
    return None


def choose_objective(spec: Spec, data: Summary | None) -> Objective:
    """The objective for that data or, where it is unknown, for the kind of rows that the loss is meant for."""
    kind, room = (data.kind, data.room) if data else (kind_for(spec), DEFAULT_MAX_LENGTH)
    objective: Objective = Preference(spec.loss)
    if kind in (Kind.ANSWER, Kind.LABELLED):
        objective = Supervised(spec.loss) if kind == Kind.ANSWER else Kto(spec.loss, room)
    if problem := _problem(spec, objective):
        raise JobError(Reason.BAD_SPEC, problem)
    return objective
