"""The training loop."""

import contextlib
import math
import time
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from dpojob_api.failures import JobError, Reason
from dpojob_api.handoff import Handoff
from dpojob_api.status import Activity, StepMetrics
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.pair import Pair
from dpojob_trainer.data.schedule import Schedule, in_chunks, lottery
from dpojob_trainer.lisa import Layers
from dpojob_trainer.loss import Batch, couples_pairs, finite, mean_loss, measure
from dpojob_trainer.optimizer import learning_rates
from dpojob_trainer.passes import Passes
from dpojob_trainer.progress import Progress
from dpojob_trainer.reference import Scores, score_ahead
from dpojob_trainer.sharded.average import Average


@dataclass
class Loop:
    job: Handoff
    passes: Passes
    data: Dataset
    schedule: Schedule
    progress: Progress
    layers: Layers | None
    average: Average | None
    reference: Scores = field(init=False)

    def begin(self, separate: Scores | None) -> None:
        """`separate` holds the scores of a `reference.source` that stays as it is."""
        self.progress.doing(Activity.EVALUATING)
        # Until the first step the model is its own reference, so one pass now saves keeping a second model.
        self.reference = separate or self._score_reference(0)
        self._evaluate(0, None if "reference.source" in self.job.spec.locations() else self.reference.eval)

    def run(self) -> None:
        rates, sync = learning_rates(self.job, self.schedule.steps), self.job.spec.sync
        for step in range(1, self.schedule.steps + 1):
            self.progress.doing(Activity.TRAINING)
            if self.layers:
                self._switch_layers(self.layers, step)
            metrics = self._step(step, rates(step))
            self.progress.stepped(step, metrics)
            if metrics.loss is None or metrics.grad_norm is None:
                message = f"The loss or its gradient is not finite at step {step}. Lower training.learningRate."
                raise JobError(Reason.NON_FINITE_LOSS, message)
            if sync and self.average and step % sync.every_steps == 0:
                self.average.move(sync.alpha)
                self.reference = self._score_reference(step)
            if self.schedule.evaluates(step):
                self._evaluate(step)

    def _switch_layers(self, layers: Layers, step: int) -> None:
        if step == 1 or layers.drawn(step) != layers.drawn(step - 1):
            self.progress.say(f"Layers that train from step {step}: {', '.join(map(str, layers.drawn(step)))}")
            if step > 1:
                self.passes.engine.retrain(layers.lasting, layers.parameters(step))

    def _step(self, step: int, rate: float) -> StepMetrics:
        start, scale = time.monotonic(), self.passes.engine.scale
        rows = self.schedule.rows(step)
        pairs, reference = [self.data.train[row] for row in rows], self.reference.train[rows]
        while True:
            policy = self._learn(step, pairs, reference)
            norm = self.passes.engine.step(rate)
            # An overflow in fp16 changes no weight. The same pairs go again, so that none is skipped.
            if math.isfinite(norm) or not (scale and policy.isfinite().all() and scale.lower()):
                break
        if scale:
            scale.held()
        return StepMetrics(
            **measure(Batch.of(pairs, policy, reference, self.job.spec.loss), self.job.spec.loss).model_dump(),
            grad_norm=finite(norm),
            learning_rate=rate,
            tokens_per_second=sum(pair.tokens for pair in pairs) / (time.monotonic() - start),
        )

    def _learn(self, step: int, pairs: list[Pair], reference: torch.Tensor) -> torch.Tensor:
        """Each micro-batch differentiates the whole step's loss, with the other pairs' scores as constants."""
        loss, where = self.job.spec.loss, self.passes.engine.device.where
        others = self.passes.score(pairs, [list(range(len(pairs)))]) if couples_pairs(loss) else reference
        whole = Batch.of(pairs, others.to(where), reference, loss)
        # Dropout follows from the step, so nothing that ran before can change it.
        torch.manual_seed(int.from_bytes(lottery(self.job.spec.training.seed, "dropout", step, dist.get_rank())[:7]))
        return self.passes.run(pairs, lambda members, policy: mean_loss(whole.with_scores(members, policy), loss))

    def _score_reference(self, done: int) -> Scores:
        sync = self.job.spec.sync
        period = sync.every_steps if sync else None
        with self.average.in_the_model() if self.average else contextlib.nullcontext():
            return score_ahead(self.passes, self.data, self.schedule, self.progress, done, period)

    def _evaluate(self, step: int, policy: torch.Tensor | None = None) -> None:
        if pairs := self.data.eval:
            self.progress.doing(Activity.EVALUATING)
            if policy is None:
                chunks = in_chunks(range(len(pairs)), self.schedule.batch_size)
                policy = self.passes.score(pairs, self.progress.scoring("held-out pairs", chunks))
            loss = self.job.spec.loss
            self.progress.evaluated(step, measure(Batch.of(pairs, policy, self.reference.eval, loss), loss))
