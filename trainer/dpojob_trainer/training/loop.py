"""The training loop."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from dpojob_api.lifecycle.job_config import Handoff
from dpojob_api.status.failures import JobError, Reason
from dpojob_api.status.status import Activity, Metrics, StepMetrics
from dpojob_trainer.algorithms.base import BatchUnavailable, Feed, Interrupted, Lesson
from dpojob_trainer.checkpoints.manager import Keeper
from dpojob_trainer.checkpoints.state import TrainingState
from dpojob_trainer.data.example import Pair
from dpojob_trainer.data.schedule import Schedule, lottery
from dpojob_trainer.engine.optimizer import learning_rates
from dpojob_trainer.logprobs.runner import Passes
from dpojob_trainer.model.lisa import Layers
from dpojob_trainer.objectives.dpo import NOTHING_MEASURED, Batch, couples_pairs, finite, mean_loss, measure
from dpojob_trainer.reporting.progress import Progress


@dataclass
class Loop:
    job: Handoff
    passes: Passes
    feed: Feed
    schedule: Schedule
    progress: Progress
    state: TrainingState
    keeper: Keeper

    def run(self) -> None:
        state, rates, first = self.state, learning_rates(self.job, self.schedule.steps), self.state.step + 1
        try:
            # A checkpoint comes straight after its step, so what follows that step is still to do.
            self._after_step() if state.step else self._before_training()
            for step in range(first, self.schedule.steps + 1):
                self.keeper.before_step()
                self.progress.doing(Activity.TRAINING)
                start, lesson = time.monotonic(), self.feed.lesson(step)
                if state.layers:
                    self._switch_layers(state.layers, step)
                metrics = self._step(step, lesson, rates(step), start)
                self.progress.stepped(step, metrics)
                if lesson.pairs and (metrics.loss is None or metrics.grad_norm is None):
                    wider = ", or set training.precision: bf16" if self.passes.engine.scale else ""
                    message = f"The loss or its gradient is not finite at step {step}."
                    raise JobError(Reason.NON_FINITE_LOSS, f"{message} Lower training.learningRate{wider}.")
                state.step, state.synced = step, False
                self.keeper.after_step(last=step == self.schedule.steps)
                self._after_step()
        except Interrupted:
            self.keeper.stop()
        except BatchUnavailable:
            self.keeper.after_step(last=True)
            raise

    def _before_training(self) -> None:
        self.feed.follow_reference(0, self._paced)
        self._evaluate()

    def _after_step(self) -> None:
        state, sync = self.state, self.job.spec.sync
        if sync and state.average and state.step % sync.every_steps == 0:
            if not state.synced:
                state.average.move(sync.alpha)
                state.synced = True
            self.feed.follow_reference(state.step, self._paced)
        if self.schedule.evaluates(state.step):
            self._evaluate()

    def _switch_layers(self, layers: Layers, step: int) -> None:
        if step == 1 or layers.drawn(step) != layers.drawn(step - 1):
            self.progress.say(f"Layers that train from step {step}: {', '.join(map(str, layers.drawn(step)))}")
            if step > 1:
                self.passes.engine.retrain(layers.lasting, layers.parameters(step))

    def _step(self, step: int, lesson: Lesson, rate: float, start: float) -> StepMetrics:
        learned, norm = NOTHING_MEASURED, math.nan
        # With no pair the optimizer must not step: its momentum and weight decay would still move the weights.
        if lesson.pairs:
            learned, norm = self._update(step, lesson.pairs, lesson.reference, rate)
        return StepMetrics(
            **learned.model_dump(exclude_unset=True),
            **lesson.metrics.model_dump(exclude_unset=True),
            grad_norm=finite(norm),
            learning_rate=rate,
            tokens_per_second=lesson.tokens / (time.monotonic() - start),
        )

    def _update(self, step: int, pairs: list[Pair], reference: torch.Tensor, rate: float) -> tuple[Metrics, float]:
        scale = self.passes.engine.scale
        while True:
            policy = self._learn(step, pairs, reference)
            norm = self.passes.engine.step(rate)
            # An overflow in fp16 changes no weight. The same pairs go again, so that none is skipped.
            if math.isfinite(norm) or not (scale and policy.isfinite().all() and scale.lower()):
                break
        if scale:
            scale.held()
        return measure(Batch.of(pairs, policy, reference, self.job.spec.loss), self.job.spec.loss), norm

    def _learn(self, step: int, pairs: list[Pair], reference: torch.Tensor) -> torch.Tensor:
        """Each micro-batch differentiates the whole step's loss, with the other pairs' scores as constants."""
        loss, where = self.job.spec.loss, self.passes.engine.device.where
        others = self.passes.score(pairs, [list(range(len(pairs)))]) if couples_pairs(loss) else reference
        whole = Batch.of(pairs, others.to(where), reference, loss)
        # Dropout follows from the step, so nothing that ran before can change it.
        torch.manual_seed(int.from_bytes(lottery(self.job.spec.training.seed, "dropout", step, dist.get_rank())[:7]))
        return self.passes.run(pairs, lambda members, policy: mean_loss(whole.with_scores(members, policy), loss))

    def _paced(self, what: str, chunks: list[list[int]]) -> Iterator[list[int]]:
        return self.keeper.unless_stopped(self.progress.scoring(what, chunks))

    def _evaluate(self) -> None:
        if metrics := self.feed.evaluate(self.state.step, self._paced):
            self.progress.evaluated(self.state.step, metrics)
