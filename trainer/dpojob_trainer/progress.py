"""What rank 0 tells the world: a log line, a line of `metrics.jsonl`, and the status for the supervisor to publish."""

import json
import time
from collections.abc import Iterator
from typing import Any

from dpojob_api.handoff import Handoff
from dpojob_api.status import Activity, DataCounts, Metrics, StepMetrics, TrainingStatus, now
from dpojob_trainer.workdir import Workdir

_QUIET_SECONDS = 15


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def _number(value: float | None, style: str) -> str:
    return "nan" if value is None else format(value, style)


def _summary(metrics: Metrics) -> str:
    return (
        f"loss {_number(metrics.loss, '.4f')}  accuracy {_number(metrics.reward_accuracy, '.2f')}  "
        f"margin {_number(metrics.reward_margin, '+.3f')}"
    )


class Progress:
    def __init__(self, job: Handoff, workdir: Workdir, *, speaks: bool) -> None:
        self._job, self._workdir, self._speaks = job, workdir, speaks
        self._status = TrainingStatus(attempt=job.attempt, step=0)
        self._steps = 0
        self._training_since: float | None = None
        self._before: Metrics | None = None
        self.doing(Activity.LOADING)
        self.say(f"Loading {job.spec.model.source} and {job.spec.data.train.source}")

    def say(self, line: str) -> None:
        if self._speaks:
            print(line, flush=True)

    def warn(self, warning: str) -> None:
        self._update(warnings=[*(self._status.warnings or ()), warning])
        self.say(f"Warning: {warning}")

    def _update(self, **changes: Any) -> None:
        self._status = self._status.model_copy(update={**changes, "heartbeat_time": now()})
        if self._speaks:
            self._workdir.write_progress(self._status)

    def _record(self, step: int, split: str, metrics: Metrics) -> None:
        if self._speaks:
            with (self._job.destination / "metrics.jsonl").open("a") as file:
                file.write(json.dumps({"step": step, "split": split, **metrics.model_dump(by_alias=True)}) + "\n")

    def doing(self, activity: Activity) -> None:
        if activity == Activity.TRAINING and self._training_since is None:
            self._training_since = time.monotonic()
        if activity != self._status.activity:
            self._update(activity=activity)

    def planned(self, counts: DataCounts, steps: int, ranks: int, device: str) -> None:
        self._steps = steps
        self._update(data=counts, total_steps=steps)
        dropped = "".join(f", {count:,} dropped as {reason}" for reason, count in counts.dropped.items())
        self.say(
            f"Read {counts.rows:,} rows: {counts.train:,} to train on, {counts.eval:,} held out, "
            f"{counts.truncated:,} truncated{dropped}"
        )
        self.say(f"Planned {steps:,} step{'s' * (steps != 1)} on {ranks} rank{'s' * (ranks != 1)} ({device})")
        for field, section in (("reference.sync", self._job.spec.sync), ("lisa", self._job.spec.lisa)):
            if section and section.every_steps >= steps:
                self.warn(f"{field}.everySteps is {section.every_steps}, so no step comes after a change. Lower it.")

    def scoring(self, what: str, chunks: list[list[int]]) -> Iterator[list[int]]:
        """Yields the chunks, and breaks the silence of a long pass."""
        start = spoke = time.monotonic()
        done, total = 0, sum(map(len, chunks))
        for chunk in chunks:
            yield chunk
            done += len(chunk)
            self._update()
            if time.monotonic() - spoke > _QUIET_SECONDS and done < total:
                spoke = time.monotonic()
                self.say(f"Scored {done:,}/{total:,} {what}  ETA {duration((spoke - start) / done * (total - done))}")

    def _step_label(self, step: int) -> str:
        return f"{step:>{len(str(self._steps))}}/{self._steps}"

    def stepped(self, step: int, metrics: StepMetrics) -> None:
        eta = (time.monotonic() - (self._training_since or 0)) / step * (self._steps - step)
        self._record(step, "train", metrics)
        self._update(step=step, metrics=metrics, eta_seconds=round(eta))
        self.say(
            f"step {self._step_label(step)}  {_summary(metrics)}  grad {_number(metrics.grad_norm, '.3f')}  "
            f"lr {metrics.learning_rate:.2e}  {metrics.tokens_per_second:,.0f} tok/s  ETA {duration(eta)}"
        )

    def evaluated(self, step: int, metrics: Metrics) -> None:
        self._before = self._before or metrics
        self._record(step, "eval", metrics)
        self._update(eval_metrics=metrics)
        self.say(f"eval {self._step_label(step)}  {_summary(metrics)}")

    def done(self) -> None:
        if (before := self._before) and (after := self._status.eval_metrics):
            ties = " (every pair ties)" if before.reward_margin == 0 else ""
            self.say(
                f"Held-out reward accuracy: {before.reward_accuracy:.2f} before{ties}, "
                f"{after.reward_accuracy:.2f} after"
            )
            self.say(
                f"Held-out likelihood accuracy: {before.likelihood_accuracy:.2f} before, "
                f"{after.likelihood_accuracy:.2f} after"
            )
        # A claim's mount point means nothing outside the pod.
        root = self._job.spec.output.destination.rstrip("/") if self._job.owner else self._job.destination.resolve()
        parts = self._job.resolved.exports
        self._update(activity=Activity.DONE, model=f"{root}/{parts[0]}")
        for part in parts:
            self.say(f"The {part} is in {root}/{part}")
