"""Pairs that the policy generates and the judge orders."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import torch

from dpojob_api.status.failures import JobError, Reason
from dpojob_api.status.status import Activity, Judgements
from dpojob_trainer.algorithms.base import Evaluated, Pace, Resumption, TrainBatch
from dpojob_trainer.algorithms.online.baseline import Baseline
from dpojob_trainer.algorithms.online.distributed_judge import DistributedJudge
from dpojob_trainer.algorithms.online.generator import RolloutGenerator
from dpojob_trainer.algorithms.online.rollout_batch import RolloutBatch, mean
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.example import Example, Prompt
from dpojob_trainer.data.schedule import Schedule, in_chunks
from dpojob_trainer.distributed.context import RankContext
from dpojob_trainer.generation.weights import GenerationWeights
from dpojob_trainer.logprobs.rope import RopeScaling
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.model.policy import Policy
from dpojob_trainer.objectives.base import NOTHING_MEASURED, LossInputs, Objective
from dpojob_trainer.reference.ema import EmaReference
from dpojob_trainer.reference.model import ReferenceModel
from dpojob_trainer.reference.snapshot import Snapshot

_SAMPLES = {"train": 2, "eval": 8}


def with_longest_completions(prompt: Prompt, length: int) -> Example:
    return Example(prompt.ids, (list(islice(cycle(prompt.ids), length)), list(islice(cycle(prompt.ids[::-1]), length))))


class OnlineAlgorithm:
    """Online DPO. Each step generates, has the completions judged, and trains on the pairs with a winner."""

    def __init__(
        self,
        context: RankContext,
        objective: Objective,
        data: Dataset[Prompt],
        schedule: Schedule,
        generator: RolloutGenerator,
        judge: DistributedJudge,
        reference_model: ReferenceModel | None,
    ) -> None:
        self._job, self._data, self._schedule, self._progress = context.job, data, schedule, context.progress
        self._generator, self._judge, self._reference_model = generator, judge, reference_model
        self.objective = objective
        self._longest = [
            heapq.nlargest(schedule.batch_size, part, lambda prompt: len(prompt.ids))
            for part in (data.train, data.eval)
        ]
        train, held_out = (
            [with_longest_completions(prompt, generator.max_new_tokens) for prompt in part] for part in self._longest
        )
        untyped: Dataset[Any] = data
        self.largest: Dataset[Example] = replace(untyped, train=train, eval=held_out)
        self._baseline = Baseline(len(data.eval), generator.max_new_tokens)
        self._counts = torch.zeros(3, dtype=torch.int64)
        self._tokens = torch.tensor(list(data.summary.digest.encode()), dtype=torch.uint8)
        self._reference_runner: ModelRunner | None = None

    def setup(self, resumption: Resumption | None) -> None:
        self._lacks_baseline = resumption is not None
        # Another run may have had another judge, so nothing that it judged is kept.
        if resumption and resumption.is_own:
            state_dict = resumption.state_dict
            self._counts = state_dict["judgements"]
            # Format 1 did not record the tokens.
            if torch.equal(state_dict.get("tokens", self._tokens[:0]), self._tokens):
                self._baseline.ids, self._baseline.scores = state_dict["start_ids"], state_dict["start_scores"]
                self._lacks_baseline = False
        if self._reference_model and not self._job.spec.sync:
            self._reference_runner = self._reference_model.runner(self.largest.train)

    def bind(self, runner: ModelRunner, policy: Policy, ema: EmaReference | None) -> None:
        self._runner, self._ema = runner, ema
        self._weights = GenerationWeights(self._job, runner.engine, policy.trainable)
        self._snapshot = Snapshot(runner.engine, {} if self._reference_runner else policy.trainable)

    def bind_frozen(self, runner: ModelRunner, reference: ModelRunner) -> None:
        """Takes a model that is only evaluated, in place of `setup`, `bind` and `rehearse`."""
        self._runner, self._reference_runner = runner, reference
        self._weights = GenerationWeights(self._job, runner.engine, {})
        self._progress.say(self._generator.start(self._weights))

    def rehearse(self, most: int) -> Sequence[Example]:
        self._progress.say(self._generator.start(self._weights))
        step, largest = self._schedule.first + 1, list(self.largest.train)
        rows = self._schedule.rows(step)[:most]
        with self._weights.frozen():
            for prompts in filter(None, self._longest):
                self._generator.rehearse(prompts)
            self._ref_logps(largest, [])
            rollouts = self._generator.generate([self._data.train[row] for row in rows], rows, step)
            first = RolloutBatch(rollouts, self._judge.rehearse(rollouts, has_worked=bool(self._counts.any())))
            chunks = in_chunks(range(len(self._data.eval) if self._lacks_baseline else 0), self._schedule.batch_size)
            for rows in self._progress.scoring("held-out prompts with the starting model", chunks):
                self._baseline.remember(rows, self._roll_out(self._data.eval, rows, None, 0))
        return first.pairs()

    def follow_reference(self, step: int, pace: Pace | None = None) -> None:
        if self._ema:
            self._snapshot.write(self._ema.slices)

    def _roll_out(self, prompts: Sequence[Prompt], rows: list[int], step: int | None, done: int) -> RolloutBatch:
        rollouts = self._generator.generate([prompts[row] for row in rows], rows, step)
        return RolloutBatch(rollouts, self._judge.judge(rollouts, done, shuffled=step is not None))

    def _ref_logps(self, pairs: list[Example], decided: list[int]) -> torch.Tensor:
        """The reference's log-probabilities for all the pairs.

        The decided pairs go in the policy's own batches, so that a policy that equals its reference has margins of
        exactly zero.
        """
        chunks = filter(None, (decided, sorted(set(range(len(pairs))) - set(decided))))
        if self._reference_runner:
            return self._reference_runner.get_logprobs(pairs, chunks)
        with self._weights.reference(self._snapshot):
            return self._runner.get_logprobs(pairs, chunks)

    def _log_ratios(self, batch: RolloutBatch, reference: torch.Tensor) -> list[float]:
        """For each completion, the policy's log-probability less the reference's.

        The policy's come from sampling. They are computed again if the RoPE scaling changed as a completion grew.
        """
        pairs, scale = batch.pairs(), RopeScaling.of(self._runner.engine.model).scale
        policy = torch.tensor(batch.log_probabilities(), dtype=torch.float64)
        if any(
            scale(len(pair.prompt)) != scale(len(pair.prompt) + max(len(pair.chosen), len(pair.rejected)))
            for pair in pairs
        ):
            with self._weights.policy():
                policy = self._runner.get_logprobs(pairs, [list(range(len(pairs)))])
        return (policy.cpu().double() - reference.cpu()).flatten().tolist()

    def _judgements(self) -> Judgements:
        return Judgements(**dict(zip(Judgements.model_fields, self._counts.tolist(), strict=True)))

    def _count(self, step: int, batch: RolloutBatch) -> None:
        """Adds the step's judgements to the run's, and fails a run that ends with no decided pair."""
        counts = self._counts + torch.tensor(list(batch.counts().model_dump().values()))
        decided, tied, _ = counts.tolist()
        if step == self._schedule.steps and not decided:
            if not tied:
                remedy = "No weight has changed. Mend the judge, and train in a new output.destination."
                raise self._judge.down("on every prompt of the run", Reason.BAD_JUDGE, remedy)
            raise JobError(
                Reason.NOTHING_LEARNED,
                "The judge never picked an answer, so no weight has changed. completions.jsonl shows the ties. Use a "
                "judge that tells the answers apart, or raise online.temperature, in a new output.destination.",
            )
        self._counts = counts
        self._progress.judged(self._judgements())

    def get_batch(self, step: int) -> TrainBatch:
        with self._weights.frozen():
            batch = self._roll_out(self._data.train, self._schedule.rows(step), step, step - 1)
            pairs, decided = batch.pairs(), batch.decided()
            reference = self._ref_logps(pairs, decided)
            metrics = batch.metrics(self._log_ratios(batch, reference))
        self._count(step, batch)
        self._progress.sampled(step, "train", batch.samples(_SAMPLES["train"]))
        return TrainBatch(
            [pairs[index] for index in decided], reference[decided], sum(pair.tokens for pair in pairs), metrics
        )

    def evaluate(self, step: int, pace: Pace) -> Evaluated | None:
        if not self._data.eval:
            return None
        self._progress.doing(Activity.EVALUATING)
        whole, points, policy, reference, log_ratios = RolloutBatch([], []), [], [], [], []
        for rows in pace("held-out prompts", in_chunks(range(len(self._data.eval)), self._schedule.batch_size)):
            with self._weights.frozen():
                batch = self._roll_out(self._data.eval, rows, None, step)
                pairs, decided = batch.pairs(), batch.decided()
                reference.append(self._ref_logps(pairs, decided))
                log_ratios += self._log_ratios(batch, reference[-1])
                with self._weights.policy():
                    policy.append(self._runner.get_logprobs(pairs, filter(None, [decided])))
            if step == 0:
                self._baseline.remember(rows, batch)
            points += self._baseline.points(
                rows, batch, self._generator.completion, lambda rollouts: self._judge.verdicts(rollouts, step)
            )
            whole += batch
        self._progress.sampled(step, "eval", whole.samples(_SAMPLES["eval"]))
        every_pair, decided, inputs = whole.pairs(), whole.decided(), None
        if pairs := [every_pair[index] for index in decided]:
            inputs = LossInputs.of(pairs, torch.cat(policy)[decided], torch.cat(reference)[decided])
        learned, judged = self.objective.metrics(inputs) if inputs else NOTHING_MEASURED, whole.metrics(log_ratios)
        metrics = learned.model_copy(update=judged.model_dump(exclude_unset=True) | {"win_rate": mean(points)})
        return Evaluated(metrics, pairs, decided, inputs, self.objective)

    def state_dict(self) -> dict[str, torch.Tensor]:
        baseline = {"start_ids": self._baseline.ids, "start_scores": self._baseline.scores, "tokens": self._tokens}
        return baseline | {"judgements": self._counts}

    def restore(self, step: int) -> None:
        self._progress.judged(self._judgements())
        self.follow_reference(step)
