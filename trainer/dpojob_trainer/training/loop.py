"""The training loop."""

import math
import time
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from dpojob_api.status.failures import JobError, Reason
from dpojob_api.status.status import Activity, StepMetrics
from dpojob_trainer.algorithms.base import Algorithm, BatchUnavailable, Interrupted, TrainBatch
from dpojob_trainer.checkpoints.manager import CheckpointManager
from dpojob_trainer.checkpoints.state import TrainingState
from dpojob_trainer.data.order import stable_hash
from dpojob_trainer.data.schedule import Schedule
from dpojob_trainer.distributed.context import RankContext
from dpojob_trainer.engine.optimizer import learning_rates
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.model.lisa import Layers
from dpojob_trainer.objectives.base import NOTHING_MEASURED, LossInputs, finite
from dpojob_trainer.training.evaluations import Evaluations


@dataclass
class Loop:
    """Runs the steps that are left, with their checkpoints, syncs and evaluations."""

    context: RankContext
    runner: ModelRunner
    algorithm: Algorithm
    schedule: Schedule
    state: TrainingState
    checkpoints: CheckpointManager
    evaluations: Evaluations

    def run(self) -> None:
        state, rates, first = self.state, learning_rates(self.context.job, self.schedule.steps), self.state.step + 1
        try:
            # A checkpoint comes straight after its step, so what follows that step is still to do.
            self._after_step() if state.step else self._before_training()
            for step in range(first, self.schedule.steps + 1):
                if self.evaluations.is_out_of_patience:
                    break
                self.checkpoints.before_step()
                self.context.progress.doing(Activity.TRAINING)
                start, batch = time.monotonic(), self.algorithm.get_batch(step)
                if state.layers:
                    self._switch_layers(state.layers, step)
                inputs, metrics = self._step(step, batch, rates(step), start)
                self.context.progress.stepped(step, metrics)
                if inputs and (metrics.loss is None or metrics.grad_norm is None):
                    wider = ", or set training.precision: bf16" if self.runner.engine.scale else ""
                    message = f"The loss or its gradient is not finite at step {step}."
                    raise JobError(Reason.NON_FINITE_LOSS, f"{message} Lower training.learningRate{wider}.")
                state.step, state.synced = step, False
                is_saved = self.checkpoints.after_step(last=step == self.schedule.steps)
                self.evaluations.stepped(inputs, is_saved=is_saved)
                self._after_step()
        except Interrupted:
            self.checkpoints.stop()
        except BatchUnavailable:
            self.checkpoints.after_step(last=True)
            raise
        except JobError as error:
            # Its advice names a checkpoint, which the write in flight may be about to replace.
            if error.failure.reason == Reason.NON_FINITE_LOSS:
                self.checkpoints.wait()
            raise
        self.checkpoints.finish()

    def _before_training(self) -> None:
        self.algorithm.follow_reference(0, self.checkpoints.paced)
        self.evaluations.after_step()

    def _after_step(self) -> None:
        state, sync = self.state, self.context.job.spec.sync
        if sync and state.ema and state.step % sync.every_steps == 0:
            if not state.synced:
                state.ema.update(sync.alpha)
                state.synced = True
            self.algorithm.follow_reference(state.step, self.checkpoints.paced)
        self.evaluations.after_step()

    def _switch_layers(self, layers: Layers, step: int) -> None:
        if step == 1 or layers.drawn(step) != layers.drawn(step - 1):
            self.context.progress.say(f"Layers that train from step {step}: {', '.join(map(str, layers.drawn(step)))}")
            if step > 1:
                self.runner.engine.retrain(layers.lasting, layers.parameters(step))

    def _step(self, step: int, batch: TrainBatch, rate: float, start: float) -> tuple[LossInputs | None, StepMetrics]:
        # With no example the optimizer must not step: its momentum and weight decay would still move the weights.
        inputs, norm = self._update(step, batch, rate) if batch.examples else (None, math.nan)
        learned = self.algorithm.objective.metrics(inputs) if inputs else NOTHING_MEASURED
        return inputs, StepMetrics(
            **learned.model_dump(exclude_unset=True),
            **batch.metrics.model_dump(exclude_unset=True),
            grad_norm=finite(norm),
            learning_rate=rate,
            tokens_per_second=batch.tokens / (time.monotonic() - start),
        )

    def _update(self, step: int, batch: TrainBatch, rate: float) -> tuple[LossInputs, float]:
        """Updates the weights once. Returns what the loss took, and the gradient's norm."""
        scale = self.runner.engine.scale
        while True:
            policy = self._learn(step, batch)
            norm = self.runner.engine.step(rate)
            # An overflow in fp16 changes no weight. The same examples go again, so that none is skipped.
            if math.isfinite(norm) or not (scale and policy.isfinite().all() and scale.lower()):
                break
        if scale:
            scale.held()
        return LossInputs.of(batch.examples, policy, batch.reference), norm

    def _learn(self, step: int, batch: TrainBatch) -> torch.Tensor:
        """Runs the step's forward and backward passes, and returns the policy's log-probabilities."""
        objective, examples = self.algorithm.objective, batch.examples
        # Any finite value can stand in for a log-probability on which no other example's gradient depends.
        known = -torch.ones(len(examples), len(examples[0].completions))
        if ahead := list(objective.known_ahead):
            parts = [example.only(ahead) for example in examples]
            known[:, ahead] = self.runner.get_logprobs(parts, [list(range(len(parts)))])
        whole = LossInputs.of(examples, known.to(self.runner.engine.device.where), batch.reference)
        trained = list(map(objective.to_train, examples))
        width = len(trained[0].completions)

        def loss_of(policy: torch.Tensor) -> torch.Tensor:
            return objective.loss(replace(whole, policy=torch.cat([policy, whole.policy[:, width:]], 1)))

        # Dropout follows from the step, so nothing that ran before can change it.
        key = stable_hash(self.context.job.spec.training.seed, "dropout", step, dist.get_rank())
        torch.manual_seed(int.from_bytes(key[:7]))
        known[:, :width] = self.runner.learn(trained, loss_of, whole.policy[:, :width])
        return known
