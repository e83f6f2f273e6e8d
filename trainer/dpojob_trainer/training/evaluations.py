"""A run's evaluations and checks: when they happen, and what follows from them."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from dpojob_api.status.failures import JobError, Reason
from dpojob_api.status.status import Activity, AnswerMetrics, Metrics
from dpojob_trainer.algorithms.base import Evaluated
from dpojob_trainer.checkpoints.manager import CheckpointManager
from dpojob_trainer.checkpoints.state import TrainingState
from dpojob_trainer.checkpoints.store import Store
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.schedule import Schedule
from dpojob_trainer.destination.checks import Check, best_check, evaluations_since, last_sound_step
from dpojob_trainer.destination.identity import Collapse
from dpojob_trainer.distributed.context import RankContext
from dpojob_trainer.evaluation.advice import FROM_A_COLLAPSED_CHECKPOINT, after_a_collapse
from dpojob_trainer.evaluation.answers import Answerer, Answers
from dpojob_trainer.evaluation.collapse import is_slipping
from dpojob_trainer.evaluation.examples import example_lines, with_headline
from dpojob_trainer.evaluation.win_rate import WinRate
from dpojob_trainer.objectives.base import LossInputs

# Each further fall of this many nats, in the log-probability of a chosen answer's token, brings a check forward.
# A sound run's batches of 8 pairs reach half of it by chance.
_FALL = 0.5
# A long run with few evaluations also checks its checkpoints, if the last check is this old and took little of that.
_UNCHECKED_SECONDS, _SHARE_OF_THE_TIME = 600, 0.03


@dataclass(frozen=True)
class Baseline:
    """The starting model's answers, and what gives and judges the later ones."""

    answerer: Answerer
    answers: Answers
    win_rate: WinRate | None
    tokenizer: Any


@dataclass
class Evaluations:
    """Evaluates, checks that the model is sound, and keeps the checkpoints of the last sound step and the best one.

    Every method is collective.
    """

    context: RankContext
    data: Dataset[Any]
    schedule: Schedule
    state: TrainingState
    store: Store
    checkpoints: CheckpointManager
    baseline: Baseline
    is_out_of_patience: bool = False
    _is_due: bool = False
    _falls: int = 0
    _overdue_at: float = field(default_factory=lambda: time.monotonic() + _UNCHECKED_SECONDS)
    _has_warned: bool = False

    def __post_init__(self) -> None:
        self.baseline.answerer.between_tokens = self.checkpoints.interrupt_if_stopped
        # A check that followed this step's checkpoint is not in it, but may have let the last sound one be removed.
        safe = [check.step for check in self.state.checks if check.is_safe and check.step > self.schedule.first]
        self._is_due = bool(safe) and safe[-1] not in self.store.steps

    def _fall(self, inputs: LossInputs | None) -> float:
        """How far the log-probability of a token of the step's chosen answers is below the starting model's."""
        if (start := self.baseline.answers.token_logp) is None or not inputs or not inputs.is_desirable.any():
            return 0
        rows, reference = inputs.is_desirable, self.context.job.spec.reference
        tokens = max(1, float(inputs.counts[rows, 0].sum()))
        if inputs.reference.numel() and not (reference and (reference.source or reference.sync)):
            # The very same answers are a steadier measure than the sample's.
            start = float(inputs.reference[rows, 0].sum()) / tokens
        return start - float(inputs.policy[rows, 0].sum()) / tokens

    def stepped(self, inputs: LossInputs | None, *, is_saved: bool) -> None:
        """Decides whether a check must follow this step, though no evaluation does."""
        falls = math.floor(self._fall(inputs) / _FALL)
        is_overdue = is_saved and self.context.device.on_any_rank(time.monotonic() > self._overdue_at)[0]
        self._is_due, self._falls = falls > self._falls or is_overdue, max(falls, self._falls)

    def _answer(self, step: int) -> tuple[AnswerMetrics, bool]:
        """Answers the prompts, and returns their metrics and whether they are slipping."""
        baseline, progress, began = self.baseline, self.context.progress, time.monotonic()
        progress.doing(Activity.EVALUATING)
        self.checkpoints.interrupt_if_stopped()
        now = baseline.answerer.answer(baseline.answers.max_new_tokens) if step else baseline.answers
        metrics, lines = baseline.answerer.compare(baseline.answers, now, baseline.win_rate, step)
        progress.answered(step, metrics, lines)
        self._overdue_at = time.monotonic() + max(_UNCHECKED_SECONDS, (time.monotonic() - began) / _SHARE_OF_THE_TIME)
        had_room = now.max_new_tokens >= baseline.answerer.sample.ample_tokens
        return metrics, is_slipping(baseline.answers.completions, now.completions, had_room=had_room)

    def _check(self, metrics: Metrics | None, answers: AnswerMetrics, *, slips: bool) -> Check:
        step, is_judged = self.state.step, bool(self.baseline.win_rate)
        check = Check(step=step, is_sound=not answers.collapse, is_slipping=slips, is_judged=is_judged)
        # The figures by which a step became the best stand, whatever its judge says after a restart.
        if stored := next((old for old in self.state.checks if old.step == step and old.evaluation), None):
            metrics, answers = stored.evaluation, stored.answers or answers
        is_compared = self.context.job.spec.output.best and metrics
        return check.model_copy(update={"evaluation": metrics, "answers": answers}) if is_compared else check

    def _best(self, *also: int) -> Check | None:
        return best_check(self.state.checks, {*self.store.steps, *also}, self.context.job.spec.output.best)

    def after_step(self) -> None:
        """Evaluates and checks, if either is due. It is called before the first step too."""
        state, progress, best = self.state, self.context.progress, self.context.job.spec.output.best
        step, earlier = state.step, [check for check in state.checks if check.step < state.step]
        # The log has been rewound past a check that came just before the checkpoint.
        if not (self.schedule.evaluates(step) or self._is_due or earlier != state.checks):
            return
        evaluated = state.algorithm.evaluate(step, self.checkpoints.paced) if self.schedule.evaluates(step) else None
        if metrics := evaluated and with_headline(evaluated, self.data.eval_originals):
            progress.evaluated(step, metrics)
        answers, slips = self._answer(step)
        state.checks = [*earlier, check := self._check(metrics, answers, slips=slips)]

        is_best = step > self.schedule.first and self._best(step) is check
        if best:
            self._follow_the_best(is_best=is_best)
        if is_best or self.is_out_of_patience or (check.is_safe and self.checkpoints.can_afford_one()):
            self.checkpoints.save()
        self.checkpoints.prune()
        if evaluated and (is_best or not self._best()):
            self._keep_examples(evaluated)
        if answers.collapse:
            self._on_collapse(answers.collapse)
        self.checkpoints.interrupt_if_stopped()

    def _keep_examples(self, evaluated: Evaluated) -> None:
        """Replaces `evaluation.jsonl`, but not before the checkpoint of a best step is complete."""
        step, originals, tokenizer = self.state.step, self.data.eval_originals, self.baseline.tokenizer
        lines = example_lines(evaluated, originals, tokenizer, step) if self.context.coordinator.rank == 0 else []
        scored = self.context.progress.scored
        self.checkpoints.afterwards(f"storing the evaluation of step {step}", lambda: scored(lambda: lines))

    def _follow_the_best(self, *, is_best: bool) -> None:
        state, best = self.state, self.context.job.spec.output.best
        assert best
        found = state.checks[-1] if is_best else self._best()
        self.context.progress.best_so_far(found.step if found else None)
        since = evaluations_since(state.checks, found.step if found else self.schedule.first, best)
        if best.patience and since >= best.patience and state.step < self.schedule.steps:
            self.is_out_of_patience = True
            later = f"{since} evaluation{'s' * (since != 1)}"
            self.context.progress.say(
                f"Stopping early at step {state.step}: {later} in a row gave no better {best.metric}"
            )

    def _degenerated(self, evidence: str) -> JobError:
        self.checkpoints.wait()
        step, job = self.state.step, self.context.job
        sound, best = last_sound_step(self.state.checks, self.store.steps), self._best()
        self.context.progress.flush()
        self.store.record(self.store.run.model_copy(update={"collapse": Collapse(step=step, sound_step=sound)}))
        checked = {check.step for check in self.state.checks}
        advice = after_a_collapse(job, sound, best.step if best else None, sorted(self.store.steps - checked))
        if step and step == self.schedule.first:
            advice = FROM_A_COLLAPSED_CHECKPOINT
        return JobError(Reason.DEGENERATED, f"The model has collapsed at step {step}: {evidence}. {advice}")

    def _on_collapse(self, evidence: str) -> None:
        if self.context.job.spec.evaluation_or_default.on_degeneration == "fail":
            raise self._degenerated(evidence)
        if not self._has_warned:
            self._has_warned = True
            self.context.progress.warn(
                f"The model has collapsed at step {self.state.step}: {evidence}. The job goes on, because "
                "evaluation.onDegeneration is continue. Read its answers in report.html before you serve it."
            )

    def take_the_best(self) -> None:
        """With `output.best`, gives the model that step's weights. It cannot train afterwards."""
        state, progress = self.state, self.context.progress
        if not (best := self.context.job.spec.output.best):
            return
        if not (found := self._best()):
            remedy = "Check the judge." if state.checks[-1].is_sound else "Read its answers in report.html."
            progress.warn(f"No sound evaluation has a {best.metric}, so the last step is exported. {remedy}")
            return
        if found.step != state.step:
            state.restore_weights(self.store.open_step(found.step))
        progress.exporting_best(found.step, found.evaluation, found.answers)
        progress.say(f"The best {best.metric} is {found.value(best):.4g}, at step {found.step}, which is exported")
        first = state.checks[0]
        merit = first.merit(best) if first.step == self.schedule.first else None
        if merit is not None and merit >= (found.merit(best) or 0):
            progress.warn(
                f"No evaluation has a better {best.metric} than the {first.value(best):.4g} that the run began "
                "with. Check the data's labels, or try another training.learningRate in a new output.destination."
            )
