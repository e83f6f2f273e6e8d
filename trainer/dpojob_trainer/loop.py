"""The training loop."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from dpojob_api.failures import JobError, Reason
from dpojob_api.handoff import Handoff
from dpojob_api.status import Activity, StepMetrics
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.microbatches import micro_batches
from dpojob_trainer.data.pair import FILLER, Pair
from dpojob_trainer.data.schedule import Schedule, in_chunks
from dpojob_trainer.engine import Engine
from dpojob_trainer.loss import finite, measure, pair_losses
from dpojob_trainer.progress import Progress
from dpojob_trainer.scoring.scorer import Scorer


@dataclass
class Loop:
    job: Handoff
    engine: Engine
    scorer: Scorer
    data: Dataset
    schedule: Schedule
    progress: Progress

    def run(self) -> None:
        loss, every = self.job.spec.loss, self.job.spec.training.eval_every_steps
        held_out = self.data.eval
        eval_chunks = in_chunks(range(len(held_out)), self.schedule.batch_size)

        # Until the first step the model is its own reference, so one pass now saves keeping a second model.
        # The batches are those of the first epoch: the first step's margins are then exactly zero on any layout.
        self.progress.doing(Activity.EVALUATING)
        reference = self._score(self.data.train, self.schedule.first_epoch(), "training pairs with the reference")
        eval_reference = self._score(held_out, eval_chunks, "held-out pairs with the reference")
        if held_out:
            self.progress.evaluated(0, measure(held_out, eval_reference, eval_reference, loss))

        for step in range(1, self.schedule.steps + 1):
            self.progress.doing(Activity.TRAINING)
            rows = self.schedule.rows(step)
            metrics = self._step([self.data.train[row] for row in rows], reference[rows])
            self.progress.stepped(step, metrics)
            if metrics.loss is None or metrics.grad_norm is None:
                message = f"The loss or its gradient is not finite at step {step}. Lower training.learningRate."
                raise JobError(Reason.NON_FINITE_LOSS, message)
            if held_out and (step == self.schedule.steps or (every and step % every == 0)):
                self.progress.doing(Activity.EVALUATING)
                policy = self._score(held_out, eval_chunks, "held-out pairs")
                self.progress.evaluated(step, measure(held_out, policy, eval_reference, loss))

    def _step(self, pairs: list[Pair], reference: torch.Tensor) -> StepMetrics:
        start, loss = time.monotonic(), self.job.spec.loss

        def learn(members: list[int], policy: torch.Tensor) -> None:
            # A rank with only a filler runs backward too, on an empty sum: ZeRO communicates inside it.
            losses = pair_losses(policy[: len(members)], reference[members], loss)
            self.engine.backward(losses.sum() / len(pairs))

        policy = self._forward(pairs, learn)
        norm, rate = self.engine.step()
        return StepMetrics(
            **measure(pairs, policy, reference, loss).model_dump(),
            grad_norm=finite(norm),
            learning_rate=rate,
            tokens_per_second=sum(pair.tokens for pair in pairs) / (time.monotonic() - start),
        )

    def _score(self, pairs: Sequence[Pair], chunks: Iterable[list[int]], what: str) -> torch.Tensor:
        """Log-probabilities without gradients, for the rows in `chunks`."""
        scores = torch.zeros(len(pairs), 2, device=self.engine.device.where)
        self.engine.train(False)
        with torch.no_grad():
            for rows in self.progress.scoring(what, list(chunks)):
                scores[rows] = self._forward([pairs[row] for row in rows])
        self.engine.train(True)
        return scores

    def _forward(
        self, pairs: list[Pair], learn: Callable[[list[int], torch.Tensor], None] | None = None
    ) -> torch.Tensor:
        """Runs this rank's share of the pairs. Every rank gets the log-probabilities of all of them."""
        scores = torch.zeros(len(pairs), 2, device=self.engine.device.where)
        plan = micro_batches(pairs, dist.get_world_size(), self.job.resolved.micro_batch_tokens, self.scorer.cost)
        for members in plan[dist.get_rank()]:
            policy = self.scorer.score(self.engine, [pairs[it] for it in members] or [FILLER])
            if learn:
                learn(members, policy)
            scores[members] = policy.detach()[: len(members)]
        dist.all_reduce(scores)
        return scores
