"""What rank 0 tells the world: a log line, a line of `metrics.jsonl`, and the status for the supervisor to publish."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.schema import Json
from dpojob_api.status.dropped import explain_dropped
from dpojob_api.status.failures import CARRY_ON
from dpojob_api.status.status import (
    Activity,
    AnswerMetrics,
    DataCounts,
    Judgements,
    Metrics,
    StepMetrics,
    TrainingStatus,
    now,
)
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.step_log import StepLog
from dpojob_trainer.reporting.closing import answers_comparison, comparison, example
from dpojob_trainer.reporting.curve import Curve
from dpojob_trainer.reporting.log_lines import answer_summary, duration, names, number, source_summary, summary
from dpojob_trainer.reporting.records import ANSWERS, ANSWERS_FILE, EVALUATION_FILE, AnswerLine, ExampleLine
from dpojob_trainer.runtime import heartbeat, warning_log
from dpojob_trainer.runtime.workdir import Workdir

_QUIET_SECONDS = 15


class Progress:
    """Reports a run's progress. Every rank has one, and only the one that `speaks` prints and writes."""

    def __init__(self, job: JobConfig, workdir: Workdir, *, speaks: bool) -> None:
        self._job, self._workdir, self._speaks = job, workdir, speaks
        # A checkpoint that is written in the background is reported from its own thread.
        self._lock = threading.Lock()
        self._status = TrainingStatus(attempt=job.attempt, objective=job.spec.loss.name)
        self._metrics = StepLog(job, "metrics.jsonl") if speaks else None
        self._samples = StepLog(job, "completions.jsonl") if speaks and job.spec.online else None
        has_answers = speaks and job.spec.evaluation_or_default.prompts
        self._answers = StepLog(job, ANSWERS_FILE) if has_answers else None
        self._steps = self._first_step = 0
        self._training_since: float | None = None
        self._before: Metrics | None = None
        self._curve = Curve()
        self.doing(Activity.LOADING)
        if job.start > 1:
            self.say(f"Attempt {job.attempt}, start {job.start}: its Job was suspended, and has been admitted again")
        elif job.attempt > 1:
            # A history that was rebuilt may lack the attempt before.
            earlier = next((attempt.failure for attempt in job.history.attempts[-2:-1]), None)
            self.say(f"Attempt {job.attempt}" + (f", after {earlier.reason}: {earlier.message}" if earlier else ""))
        sources = ", ".join(file.source for file in job.spec.data.training_files().values())
        self.say(f"Loading {job.spec.model.source} and {sources}")

    def say(self, line: str) -> None:
        if self._speaks:
            # In one write, because another thread may be printing.
            print(f"{line}\n", end="", flush=True)

    def warn(self, warning: str) -> None:
        """Puts a warning in the log and in the status."""
        if self._speaks:
            warning_log.warn(warning, to_status=self._add_warning)
        else:
            self._add_warning(warning)

    def _add_warning(self, warning: str) -> None:
        self._update(warnings=[*(self._status.warnings or ()), warning])

    def _update(self, **changes: Any) -> None:
        with self._lock:
            self._status = self._status.model_copy(update={**changes, "heartbeat_time": now()})
            heartbeat.note(activity=self._status.activity, step=self._status.step or 0)
            heartbeat.tick()
            if self._speaks:
                self._workdir.write_progress(self._status)

    @property
    def status(self) -> TrainingStatus:
        return self._status

    def _track(self, lines: list[Json]) -> None:
        if self._job.spec.training.report_to and self._speaks:
            with self._workdir.metrics_file.open("a") as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)

    def _record(self, step: int, split: str, metrics: Metrics | AnswerMetrics) -> None:
        if self._metrics:
            fields = metrics.model_dump(by_alias=True, exclude_unset=True)
            self._metrics.add(step, split, fields)
            self._track([{"step": step, "split": split, **fields}])

    def doing(self, activity: Activity) -> None:
        if activity == Activity.TRAINING and self._training_since is None:
            self._training_since = time.monotonic()
        if activity != self._status.activity:
            self._update(activity=activity)

    def _counted(self, counts: DataCounts, steps: int) -> None:
        self._steps = steps
        self._update(data=counts, total_steps=steps)
        dropped = "".join(f", {count:,} dropped as {reason}" for reason, count in counts.dropped.items())
        self.say(
            f"Read {counts.rows:,} rows: {counts.train:,} to train on, {counts.eval:,} held out, "
            f"{counts.truncated:,} truncated{dropped}"
        )
        for mix, source in enumerate(counts.sources or ()):
            self.say(f"data.mix[{mix}]: {source_summary(source)}")
        for line in explain_dropped(counts.dropped):
            self.say(f"Dropped {line}")

    def evaluating(self, model: str, counts: DataCounts, ranks: int, device: str) -> None:
        """Begins `dpojob evaluate`, in place of `planned` and `starting_from`."""
        self._counted(counts, 1)
        self.say(f"On {ranks} rank{'s' * (ranks != 1)} ({device}), step 0 is the starting model and step 1 is {model}")
        self.starting_from(0, None)

    def planned(self, counts: DataCounts, steps: int, ranks: int, device: str) -> None:
        self._counted(counts, steps)
        self.say(f"Planned {steps:,} step{'s' * (steps != 1)} on {ranks} rank{'s' * (ranks != 1)} ({device})")
        for field, section in (("reference.sync", self._job.spec.sync), ("lisa", self._job.spec.lisa)):
            if section and section.every_steps >= steps:
                problem = f"{field}.everySteps is {section.every_steps}, so no step comes after a change."
                remedy = f"Lower it to {steps - 1} or less." if steps > 1 else "Train for more steps."
                self.warn(f"{problem} {remedy} {CARRY_ON}")

    def noted(self, unused_columns: list[str], notes: list[str]) -> None:
        """Says what is good to know about the data and the model, and is no cause for a warning."""
        if unused_columns:
            self.say(f"Unused columns: {names(unused_columns)}")
        for note in notes:
            self.say(f"Note: {note}")

    def budgeted(self, tokens: int, *, recomputes: bool, after_shortage: bool) -> None:
        self._update(micro_batch_tokens=tokens, gradient_checkpointing=recomputes)
        if self._job.spec.training.micro_batch_tokens is None:
            self.say(f"Chose microBatchTokens {tokens}")
        if self._job.spec.training.gradient_checkpointing is None and not self._job.spec.training.offload_activations:
            why = "an earlier attempt ran out of memory" if after_shortage else "there is too little memory without it"
            self.say("Chose gradientCheckpointing " + (f"true, because {why}" if recomputes else "false"))

    def starting_from(self, step: int, checkpoint: str | None) -> None:
        """Rewinds the logs to `step`, and restores the status from what stays."""
        self._first_step = step
        self._update(step=step)
        lines = self._metrics.rewind(step) if self._metrics else []
        self._track(lines)
        # A run that has lost its held-out rows would end with an old evaluation as its last.
        evaluates = not self._status.data or self._status.data.eval > 0
        for line in lines:
            if line["split"] == "train":
                metrics = StepMetrics.model_validate(line)
                self._status = self._status.model_copy(update={"metrics": metrics})
                self._curve.add(line["step"], metrics)
            elif line["split"] == ANSWERS:
                self._status = self._status.model_copy(update={"answer_metrics": AnswerMetrics.model_validate(line)})
            elif evaluates:
                self._status = self._status.model_copy(update={"eval_metrics": Metrics.model_validate(line)})
                self._before = self._before or self._status.eval_metrics
        self._update(curve=self._curve.points() or None)
        # These may be left from another run that never saved, or be of rows that are no longer held out.
        for name in [EVALUATION_FILE] * (not step or not evaluates) + [ANSWERS_FILE] * (not step):
            if self._speaks and (folder := claim.destination(self._job)).has(name):
                folder.remove(name)
        for log in filter(None, (self._samples, self._answers)):
            log.rewind(step)
        if checkpoint:
            self._update(checkpoint=checkpoint)
            self.say(f"Resuming from step {step}, in {self._status.checkpoint}")

    def flush(self) -> None:
        """Stores the logged lines, so that no checkpoint is ahead of them."""
        for log in filter(None, (self._metrics, self._samples, self._answers)):
            log.flush()

    def checkpointed(self, name: str, seconds: float, waited: float | None = None) -> None:
        """`waited` is the part of `seconds` for which training stopped, if it was not all."""
        self._update(checkpoint=self._job.place(f"checkpoints/{name}"))
        beside = "" if waited is None else f", of which training waited {duration(waited)}"
        self.say(f"Saved {self._status.checkpoint} in {duration(seconds)}{beside}")

    def scoring(self, what: str, chunks: list[list[int]]) -> Iterator[list[int]]:
        """Yields the chunks of a long pass over `what`, and logs its progress now and then."""
        start = spoke = time.monotonic()
        done, total = 0, sum(map(len, chunks))
        for chunk in chunks:
            yield chunk
            done += len(chunk)
            self._update()
            if time.monotonic() - spoke > _QUIET_SECONDS and done < total:
                spoke = time.monotonic()
                self.say(f"Scored {done:,}/{total:,} {what}  ETA {duration((spoke - start) / done * (total - done))}")

    def judged(self, counts: Judgements) -> None:
        self._update(judgements=counts)

    def sampled(self, step: int, split: str, samples: list[Json]) -> None:
        if self._samples:
            for sample in samples:
                self._samples.add(step, split, sample)

    def _step_label(self, step: int) -> str:
        return f"{step:>{len(str(self._steps))}}/{self._steps}"

    def stepped(self, step: int, metrics: StepMetrics) -> None:
        eta = (time.monotonic() - (self._training_since or 0)) / (step - self._first_step) * (self._steps - step)
        self._record(step, "train", metrics)
        self._curve.add(step, metrics)
        self._update(step=step, metrics=metrics, curve=self._curve.points(), eta_seconds=round(eta))
        self.say(
            f"step {self._step_label(step)}  {summary(metrics)}  grad {number(metrics.grad_norm, '.3f')}  "
            f"lr {metrics.learning_rate:.2e}  {metrics.tokens_per_second:,.0f} tok/s  ETA {duration(eta)}"
        )

    def evaluated(self, step: int, metrics: Metrics) -> None:
        self._before = self._before or metrics
        self._record(step, "eval", metrics)
        self._update(eval_metrics=metrics)
        self.say(f"eval {self._step_label(step)}  {summary(metrics)}")
        for source in metrics.sources or ():
            self.say(f"     data.mix[{source.mix}]  {summary(Metrics.model_validate(source.to_json()))}")

    def answered(self, step: int, metrics: AnswerMetrics, lines: list[AnswerLine]) -> None:
        self._record(step, ANSWERS, metrics)
        if self._answers:
            self._answers.add_all(step, ANSWERS, [line.to_json() for line in lines])
        self._update(answer_metrics=metrics)
        if figures := answer_summary(metrics):
            self.say(f"check {self._step_label(step)}  {figures}")

    def scored(self, lines: Callable[[], list[ExampleLine]]) -> None:
        """Replaces `evaluation.jsonl`."""
        if self._speaks:
            text = "".join(json.dumps(line.to_json()) + "\n" for line in lines())
            claim.destination(self._job).write(EVALUATION_FILE, text.encode(), durable=True)

    def best_so_far(self, step: int | None) -> None:
        self._update(best_step=step)

    def exporting_best(self, step: int, metrics: Metrics | None, answers: AnswerMetrics | None) -> None:
        self._update(best_step=step, eval_metrics=metrics, answer_metrics=answers)

    def _show_an_answer(self) -> None:
        """Shows what the exported model says to one prompt, beside what the starting model said."""
        step = self._status.best_step or self._status.step or 0
        stored = self._answers.lines(step + 1) if self._answers else []
        for line in example([AnswerLine.model_validate(line) for line in stored if line["step"] == step]):
            self.say(line)

    def done(self) -> TrainingStatus:
        self.flush()
        if (before := self._before) and (after := self._status.eval_metrics):
            for line in comparison(before, after):
                self.say(line)
        for line in answers_comparison(self._status.answer_metrics) if self._status.answer_metrics else ():
            self.say(line)
        self._update(activity=Activity.DONE, model=self._job.place(self._job.resolved.exports[0]))
        self._name_the_exports()
        # A cluster's logs are often collected where people who may not see the data can read them.
        if not self._job.namespace:
            self._show_an_answer()
        return self._status

    def already_done(self, status: TrainingStatus) -> None:
        self._status = status
        self._update(attempt=self._job.attempt, model=self._job.place(self._job.resolved.exports[0]))
        if self._metrics and self._job.spec.training.report_to:
            self._track(self._metrics.lines((status.step or 0) + 1))
        self.say("This run has already finished, and is not trained again")
        self._name_the_exports()

    def _name_the_exports(self) -> None:
        for part in self._job.resolved.exports:
            self.say(f"The {part} is in {self._job.place(part)}")
