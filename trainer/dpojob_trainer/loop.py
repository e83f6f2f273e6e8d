"""The training loop."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from dpojob_api.failures import JobError, Reason
from dpojob_api.handoff import Handoff
from dpojob_api.status import Activity, StepMetrics
from dpojob_trainer.checkpoints.keeper import Interrupted, Keeper
from dpojob_trainer.checkpoints.state import TrainingState
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.pair import Pair
from dpojob_trainer.data.schedule import Schedule, in_chunks, lottery
from dpojob_trainer.lisa import Layers
from dpojob_trainer.loss import Batch, couples_pairs, finite, mean_loss, measure
from dpojob_trainer.optimizer import learning_rates
from dpojob_trainer.passes import Passes
from dpojob_trainer.progress import Progress
from dpojob_trainer.reference import Lookahead


@dataclass
class Loop:
    job: Handoff
    passes: Passes
    data: Dataset
    schedule: Schedule
    progress: Progress
    ahead: Lookahead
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
                if state.layers:
                    self._switch_layers(state.layers, step)
                metrics = self._step(step, rates(step))
                self.progress.stepped(step, metrics)
                if metrics.loss is None or metrics.grad_norm is None:
                    message = f"The loss or its gradient is not finite at step {step}. Lower training.learningRate."
                    raise JobError(Reason.NON_FINITE_LOSS, message)
                state.step, state.synced = step, False
                self.keeper.after_step(last=step == self.schedule.steps)
                self._after_step()
        except Interrupted:
            self.keeper.stop()

    def _before_training(self) -> None:
        spec = self.job.spec
        separate = "reference.source" in spec.locations()
        # Until the first step the model is its own reference, so one pass now saves keeping a second model.
        if spec.sync or not separate:
            self._score_reference()
        self._evaluate(None if separate else self.state.reference.eval)

    def _after_step(self) -> None:
        state, sync = self.state, self.job.spec.sync
        if sync and state.average and state.step % sync.every_steps == 0:
            if not state.synced:
                state.average.move(sync.alpha)
                state.synced = True
            self._score_reference()
        if self.schedule.evaluates(state.step):
            self._evaluate()

    def _switch_layers(self, layers: Layers, step: int) -> None:
        if step == 1 or layers.drawn(step) != layers.drawn(step - 1):
            self.progress.say(f"Layers that train from step {step}: {', '.join(map(str, layers.drawn(step)))}")
            if step > 1:
                self.passes.engine.retrain(layers.lasting, layers.parameters(step))

    def _step(self, step: int, rate: float) -> StepMetrics:
        start, scale = time.monotonic(), self.passes.engine.scale
        rows = self.schedule.rows(step)
        pairs, reference = [self.data.train[row] for row in rows], self.state.reference.train[rows]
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

    def _paced(self, what: str, chunks: list[list[int]]) -> Iterator[list[int]]:
        return self.keeper.unless_stopped(self.progress.scoring(what, chunks))

    def _score_reference(self) -> None:
        state = self.state
        self.progress.doing(Activity.EVALUATING)
        with state.average.in_the_model(even_after=Interrupted) if state.average else contextlib.nullcontext():
            state.reference = self.ahead.score(self.passes, self._paced, state.step)

    def _evaluate(self, policy: torch.Tensor | None = None) -> None:
        if pairs := self.data.eval:
            self.progress.doing(Activity.EVALUATING)
            if policy is None:
                chunks = in_chunks(range(len(pairs)), self.schedule.batch_size)
                policy = self.passes.score(pairs, self._paced("held-out pairs", chunks))
            batch = Batch.of(pairs, policy, self.state.reference.eval, self.job.spec.loss)
            self.progress.evaluated(self.state.step, measure(batch, self.job.spec.loss))
