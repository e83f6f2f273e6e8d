"""The operator's Prometheus metrics."""

import collections
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic.alias_generators import to_snake

from dpojob_api.schema import Json
from dpojob_api.status.failures import Reason
from dpojob_api.status.status import Phase
from dpojob_operator.reconcile_cache import ReconcileCache

_JOB = ["namespace", "name"]
_OF_BOTH = (
    *("loss", "perplexity", "rewardAccuracy", "rewardMargin"),
    *("rewardChosen", "rewardRejected", "logpChosen", "logpRejected"),
)
_OF_AN_EVALUATION = (*_OF_BOTH, "rewardAccuracyLow", "rewardAccuracyHigh", "lengthAccuracy")
_OF_A_CHECK = ("endRate", "repetition", "answerLength", "tokenLogp", "winRate")
# Each gauge's name after `dpojob_job_`, and the path of its field in `status.training`.
_FIELDS = {
    **{to_snake(field): (field,) for field in ("step", "totalSteps", "bestStep")},
    **{to_snake(field): ("metrics", field) for field in (*_OF_BOTH, "tokensPerSecond")},
    **{f"eval_{to_snake(field)}": ("evalMetrics", field) for field in _OF_AN_EVALUATION},
    **{f"answers_{to_snake(field)}": ("answerMetrics", field) for field in _OF_A_CHECK},
}
_HELP = {name: f"The job's status.training.{'.'.join(path)}." for name, path in _FIELDS.items()} | {
    "collapsed": "1 if the model had collapsed at its last check, and 0 if it was sound.",
    "restarts": "Restarts used, of runPolicy.maxRestarts.",
}


def progress_of(resource: Json) -> dict[str, float]:
    """A job's progress gauges. Users' code can write the status, so these become values and never labels."""
    training = resource.get("status", {}).get("training", {})
    values = {
        name: (training.get(path[0], {}) if path[1:] else training).get(path[-1]) for name, path in _FIELDS.items()
    }
    if answers := training.get("answerMetrics"):
        values["collapsed"] = bool(answers.get("collapse"))
    return {name: float(value) for name, value in values.items() if isinstance(value, int | float)}


class Metrics(Collector):
    """The operator's own counters, and a collector of each job's gauges."""

    def __init__(self, cache: ReconcileCache, leads: Callable[[], bool]) -> None:
        self._cache, self._leads = cache, leads
        self.registry = registry = CollectorRegistry()
        self.restarts = Counter("dpojob_restarts", "Attempts that ended in a restart.", ["reason"], registry=registry)
        self.reconciles = Histogram("dpojob_reconcile_seconds", "The time of one reconcile.", registry=registry)
        self.errors = Counter("dpojob_reconcile_errors", "Reconciles that failed.", registry=registry)
        # Prometheus sees no increase in a series that starts at 1.
        for reason in Reason:
            self.restarts.labels(reason)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yields the gauges, in the server's thread. Only the leader reports jobs, so that sums count each once."""
        leads = self._leads()
        yield GaugeMetricFamily("dpojob_leader", "Whether this replica leads.", leads)
        if not leads:
            return
        jobs = [(key, entry, phase) for key, entry in self._cache.copy().items() if (phase := entry.phase)]
        counts = collections.Counter(phase for _, _, phase in jobs)
        totals = GaugeMetricFamily("dpojob_jobs", "DPOJobs in each phase.", labels=["phase"])
        for phase in Phase:
            totals.add_metric([phase], counts[phase])
        phases = GaugeMetricFamily("dpojob_job_phase", "1, for the phase that the job is in.", labels=[*_JOB, "phase"])
        each = {name: GaugeMetricFamily(f"dpojob_job_{name}", text, labels=_JOB) for name, text in _HELP.items()}
        for key, entry, phase in jobs:
            phases.add_metric([*key, phase], 1)
            for name, value in (entry.progress | {"restarts": entry.restarts}).items():
                if name != "tokens_per_second" or phase == Phase.RUNNING:
                    each[name].add_metric(key, value)
        yield from (totals, phases, *each.values())
