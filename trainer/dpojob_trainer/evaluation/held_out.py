"""For `dpojob evaluate`: a job's held-out metrics, of models that do not train."""

from typing import Any, Protocol

import torch

from dpojob_api.spec.judge_roles import ONLINE_JUDGE
from dpojob_trainer.algorithms.base import Evaluated
from dpojob_trainer.algorithms.online.algorithm import OnlineAlgorithm
from dpojob_trainer.algorithms.online.distributed_judge import DistributedJudge
from dpojob_trainer.algorithms.online.generator import RolloutGenerator
from dpojob_trainer.algorithms.online.judges import make_judge
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.schedule import Schedule, in_chunks
from dpojob_trainer.distributed.context import RankContext
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.model.source import Sources
from dpojob_trainer.objectives.base import LossInputs, Objective


class HeldOut(Protocol):
    """Evaluates the starting model as step 0, and then another. Every method is collective."""

    keeps_the_reference: bool
    """Whether the reference must stay loaded while the others are evaluated."""

    def take_reference(self, runner: ModelRunner) -> None: ...

    def evaluate(self, runner: ModelRunner, step: int) -> Evaluated | None: ...


class HeldOutExamples:
    """The data's own examples, of which there may be none. One pass of the reference serves every model."""

    keeps_the_reference = False

    def __init__(self, context: RankContext, objective: Objective, data: Dataset[Example]) -> None:
        self._spec, self._progress, self._objective = context.job.spec, context.progress, objective
        self._examples, self._scored, self._what = data.eval, objective.to_score(data.eval), f"{data.summary.kind}s"
        self._reference = torch.zeros(len(data.eval), 0)
        self._scored_by: ModelRunner | None = None

    def _logps(self, runner: ModelRunner, by: str = "") -> torch.Tensor:
        chunks = in_chunks(range(len(self._scored)), self._spec.training.global_batch_size)
        return runner.get_logprobs(self._scored, self._progress.scoring(f"held-out {self._what}{by}", chunks))

    def take_reference(self, runner: ModelRunner) -> None:
        if self._objective.needs_reference:
            self._scored_by, self._reference = runner, self._logps(runner, " with the reference")

    def evaluate(self, runner: ModelRunner, step: int) -> Evaluated | None:
        if not self._examples:
            return None
        policy = self._reference if runner is self._scored_by else self._logps(runner)
        inputs = LossInputs.of(self._scored, policy, self._reference)
        return Evaluated(self._objective.metrics(inputs), self._examples, range(len(policy)), inputs, self._objective)


class HeldOutPrompts:
    """An online job's prompts. Each model makes its own pairs, which the reference then scores."""

    keeps_the_reference = True

    def __init__(
        self,
        context: RankContext,
        objective: Objective,
        sources: Sources,
        data: Dataset[Any],
        tokenizer: Any,
        never_generated: frozenset[int],
    ) -> None:
        job, self._progress = context.job, context.progress
        assert job.spec.online
        generator = RolloutGenerator(context, job.spec.online, tokenizer, never_generated)
        judge = DistributedJudge(context, make_judge(context, ONLINE_JUDGE, sources), 1)
        schedule = Schedule(data.order, job.spec.training, job.resolved.epochs, None)
        self._algorithm = OnlineAlgorithm(context, objective, data, schedule, generator, judge, None)

    def take_reference(self, runner: ModelRunner) -> None:
        self._reference = runner

    def evaluate(self, runner: ModelRunner, step: int) -> Evaluated | None:
        self._algorithm.bind_frozen(runner, self._reference)
        return self._algorithm.evaluate(step, self._progress.scoring)
