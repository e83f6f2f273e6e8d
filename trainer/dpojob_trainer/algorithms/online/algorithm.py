"""Pairs that the policy writes and the judge orders."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import torch

from dpojob_api.lifecycle.job_config import Handoff
from dpojob_api.status.failures import JobError, Reason
from dpojob_api.status.status import Activity, Judgements, Metrics
from dpojob_trainer.algorithms.base import Lesson, Pace, Resumption
from dpojob_trainer.algorithms.online.baseline import Baseline
from dpojob_trainer.algorithms.online.distributed_judge import Panel
from dpojob_trainer.algorithms.online.generation_weights import Holder
from dpojob_trainer.algorithms.online.generator import Writer
from dpojob_trainer.algorithms.online.rollout_batch import Round, mean
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.example import Pair, Prompt
from dpojob_trainer.data.schedule import Schedule, in_chunks
from dpojob_trainer.logprobs.rope import RopeScaling
from dpojob_trainer.logprobs.runner import Passes
from dpojob_trainer.model.policy import Policy
from dpojob_trainer.objectives.dpo import NOTHING_MEASURED, Batch, measure
from dpojob_trainer.reference.ema import Average
from dpojob_trainer.reference.model import Separate
from dpojob_trainer.reference.snapshot import Snapshot
from dpojob_trainer.reporting.progress import Progress

_SAMPLES = {"train": 2, "eval": 8}


def _with_full_answers(prompt: Prompt, length: int) -> Pair:
    return Pair(prompt.ids, list(islice(cycle(prompt.ids), length)), list(islice(cycle(prompt.ids[::-1]), length)))


class OnlineFeed:
    def __init__(
        self,
        job: Handoff,
        data: Dataset[Prompt],
        schedule: Schedule,
        writer: Writer,
        panel: Panel,
        separate: Separate | None,
        progress: Progress,
    ) -> None:
        self._job, self._data, self._schedule, self._progress = job, data, schedule, progress
        self._writer, self._panel, self._separate = writer, panel, separate
        self._longest = [
            heapq.nlargest(schedule.batch_size, it, lambda it: len(it.ids)) for it in (data.train, data.eval)
        ]
        train, held_out = ([_with_full_answers(it, writer.most) for it in part] for part in self._longest)
        untyped: Dataset[Any] = data
        self.largest: Dataset[Pair] = replace(untyped, train=train, eval=held_out)
        self._baseline = Baseline(len(data.eval), writer.most)
        self._counts = torch.zeros(3, dtype=torch.int64)
        self._tokens = torch.tensor(list(data.summary.digest.encode()), dtype=torch.uint8)
        self._other: Passes | None = None

    def prepare(self, resumption: Resumption | None) -> None:
        self._lacks_baseline = resumption is not None
        # Another run may have had another judge, so nothing that it judged is kept.
        if resumption and resumption.is_own:
            kept = resumption.kept
            self._counts = kept["judgements"]
            if torch.equal(kept.get("tokens", self._tokens[:0]), self._tokens):
                self._baseline.ids, self._baseline.scores = kept["start_ids"], kept["start_scores"]
                self._lacks_baseline = False
        if self._separate and not self._job.spec.sync:
            self._other = self._separate.passes(self.largest.train)

    def attach(self, passes: Passes, policy: Policy, average: Average | None) -> None:
        self._passes, self._average = passes, average
        self._holder = Holder(self._job, passes.engine, policy.trainable)
        self._snapshot = Snapshot(passes.engine, {} if self._other else policy.trainable)

    def rehearse(self, most: int) -> Sequence[Pair]:
        self._progress.say(self._writer.start(self._holder))
        step, largest = self._schedule.first + 1, list(self.largest.train)
        rows = self._schedule.rows(step)[:most]
        with self._holder.frozen():
            for prompts in filter(None, self._longest):
                self._writer.rehearse(prompts)
            self._reference(largest, [])
            matches = self._writer.write([self._data.train[it] for it in rows], rows, step)
            first = Round(matches, self._panel.rehearse(matches, has_worked=bool(self._counts.any())))
            chunks = in_chunks(range(len(self._data.eval) if self._lacks_baseline else 0), self._schedule.batch_size)
            for rows in self._progress.scoring("held-out prompts with the starting model", chunks):
                self._baseline.remember(rows, self._play(self._data.eval, rows, None, 0))
        return first.pairs()

    def follow_reference(self, step: int, pace: Pace | None = None) -> None:
        if self._average:
            self._snapshot.write(self._average.slices)

    def _play(self, prompts: Sequence[Prompt], rows: list[int], step: int | None, done: int) -> Round:
        matches = self._writer.write([prompts[it] for it in rows], rows, step)
        return Round(matches, self._panel.judge(matches, done, shuffled=step is not None))

    def _reference(self, pairs: list[Pair], decided: list[int]) -> torch.Tensor:
        """The decided pairs go in the policy's own batches: against itself, it has margins of exactly zero."""
        chunks = filter(None, (decided, sorted(set(range(len(pairs))) - set(decided))))
        if self._other:
            return self._other.score(pairs, chunks)
        with self._holder.reference(self._snapshot):
            return self._passes.score(pairs, chunks)

    def _log_ratios(self, played: Round, reference: torch.Tensor) -> list[float]:
        """The policy's log-probabilities came with the draws, unless the rope scaling changed as an answer grew."""
        pairs, scale = played.pairs(), RopeScaling.of(self._passes.engine.model).scale
        policy = torch.tensor(played.log_probabilities(), dtype=torch.float64)
        if any(scale(len(it.prompt)) != scale(len(it.prompt) + max(len(it.chosen), len(it.rejected))) for it in pairs):
            with self._holder.policy():
                policy = self._passes.score(pairs, [list(range(len(pairs)))])
        return (policy.cpu().double() - reference.cpu()).flatten().tolist()

    def _judgements(self) -> Judgements:
        return Judgements(**dict(zip(Judgements.model_fields, self._counts.tolist(), strict=True)))

    def _count(self, step: int, played: Round) -> None:
        counts = self._counts + torch.tensor(list(played.counts().model_dump().values()))
        decided, tied, _ = counts.tolist()
        if step == self._schedule.steps and not decided:
            if not tied:
                remedy = "No weight has changed. Mend the judge, and train in a new output.destination."
                raise self._panel.down("on every prompt of the run", Reason.BAD_JUDGE, remedy)
            raise JobError(
                Reason.NOTHING_LEARNED,
                "The judge never picked an answer, so no weight has changed. completions.jsonl shows the ties. Use a "
                "judge that tells the answers apart, or raise online.temperature, in a new output.destination.",
            )
        self._counts = counts
        self._progress.judged(self._judgements())

    def lesson(self, step: int) -> Lesson:
        with self._holder.frozen():
            played = self._play(self._data.train, self._schedule.rows(step), step, step - 1)
            pairs, decided = played.pairs(), played.decided()
            reference = self._reference(pairs, decided)
            metrics = played.metrics(self._log_ratios(played, reference))
        self._count(step, played)
        self._progress.sampled(step, "train", played.samples(_SAMPLES["train"]))
        return Lesson([pairs[it] for it in decided], reference[decided], sum(it.tokens for it in pairs), metrics)

    def evaluate(self, step: int, pace: Pace) -> Metrics | None:
        if not self._data.eval:
            return None
        self._progress.doing(Activity.EVALUATING)
        whole, points, policy, reference, log_ratios = Round([], []), [], [], [], []
        for rows in pace("held-out prompts", in_chunks(range(len(self._data.eval)), self._schedule.batch_size)):
            with self._holder.frozen():
                played = self._play(self._data.eval, rows, None, step)
                pairs, decided = played.pairs(), played.decided()
                reference.append(self._reference(pairs, decided))
                log_ratios += self._log_ratios(played, reference[-1])
                with self._holder.policy():
                    policy.append(self._passes.score(pairs, filter(None, [decided])))
            if step == 0:
                self._baseline.remember(rows, played)
            points += self._baseline.points(
                rows, played, self._writer.answer, lambda it: self._panel.verdicts(it, step)
            )
            whole += played
        self._progress.sampled(step, "eval", whole.samples(_SAMPLES["eval"]))
        loss, pairs, decided, learned = self._job.spec.loss, whole.pairs(), whole.decided(), NOTHING_MEASURED
        if decided:
            scores = (torch.cat(it)[decided] for it in (policy, reference))
            learned = measure(Batch.of([pairs[it] for it in decided], next(scores), next(scores), loss), loss)
        judged = whole.metrics(log_ratios)
        return learned.model_copy(update=judged.model_dump(exclude_unset=True) | {"win_rate": mean(points)})

    def kept(self) -> dict[str, torch.Tensor]:
        baseline = {"start_ids": self._baseline.ids, "start_scores": self._baseline.scores, "tokens": self._tokens}
        return baseline | {"judgements": self._counts}

    def restore(self, step: int) -> None:
        self._progress.judged(self._judgements())
        self.follow_reference(step)
