"""`dpojob evaluate`, on one rank: the reference, the starting model and the given one, each in its turn.

The results go where a run's would, with the starting model as step 0 and the given one as step 1.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from dpojob_api.lifecycle.job_config import EvaluationRequest, JobConfig
from dpojob_api.schema import Json
from dpojob_api.status.failures import JobError, Reason
from dpojob_api.status.status import Activity
from dpojob_trainer.algorithms.base import Interrupted
from dpojob_trainer.algorithms.online.algorithm import with_longest_completions
from dpojob_trainer.checkpoints.continuity import keep_held_out_unseen, newest_checkpoint
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.data.example import Example
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.identity import Run, current_run, describe, read_run, write_run
from dpojob_trainer.distributed.context import Budget, RankContext
from dpojob_trainer.distributed.coordinator import Coordinator
from dpojob_trainer.distributed.device import join_process_group
from dpojob_trainer.distributed.parallel_dims import ParallelDims
from dpojob_trainer.engine.config import complete_config
from dpojob_trainer.evaluation.answers import Answerer, Answers
from dpojob_trainer.evaluation.examples import example_lines, with_headline
from dpojob_trainer.evaluation.held_out import HeldOut, HeldOutExamples, HeldOutPrompts
from dpojob_trainer.evaluation.sample import take_sample
from dpojob_trainer.evaluation.win_rate import make_win_rate
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.model.evaluated import open_evaluated
from dpojob_trainer.model.loader import REFERENCE, ModelLoader
from dpojob_trainer.model.policy import adapt_skeleton, load_policy
from dpojob_trainer.reference.check import ReferenceCheck
from dpojob_trainer.reference.model import ReferenceModel, freed_afterwards, frozen_runner
from dpojob_trainer.reporting.progress import Progress
from dpojob_trainer.training.steps import Inputs, load_data
from dpojob_trainer.zero import patches

# A run may differ from the job in these, and still have been evaluated in the same way.
_ONLY_FOR_TRAINING = ("training", "lora", "lisa", "output")
_SAME_TOKENIZER = "Give a model with the job's tokenizer, or evaluate it with a job that has it as model.source."


def _stored_run(job: JobConfig, ours: Run, progress: Progress) -> Run | None:
    """The run that has trained in the job's own destination, without the Hub commits of sources that have changed."""
    if not (run := read_run(job, claim.destination(job))) or not run.has_checkpoint:
        return None
    changed = {
        field: change
        for field, change in run.differences(ours).items()
        if field.partition(".")[0] not in _ONLY_FOR_TRAINING
    }
    if changed:
        progress.warn(f"The figures may differ from those of the run in output.destination: {describe(changed)}.")
    others = {*changed, *["model.source"] * ("model.revision" in changed)}
    others |= {"data.eval.source"} if run.held_out != ours.held_out else set()
    return run.model_copy(update={"commits": {field: at for field, at in run.commits.items() if field not in others}})


def _load_data(job: JobConfig, request: EvaluationRequest, coordinator: Coordinator, progress: Progress) -> Inputs:
    """The rows and tokens that the job's run had, or would have."""
    output = job.spec.output.model_copy(update={"destination": request.destination})
    own = job.model_copy(update={"spec": job.spec.model_copy(update={"output": output})})
    if request.export and not claim.destination(own).has(request.export):
        raise JobError(
            Reason.BAD_MODEL,
            f"The job has no export in {own.place(request.export)}. Run the job, or name a model with --model. "
            "`dpojob export FILE --to DIR` makes one from a checkpoint.",
        )
    ours = current_run(job)
    stored = _stored_run(own, ours, progress)
    inputs = load_data(job, coordinator, stored or ours)
    run = inputs.identity
    _, data = keep_held_out_unseen(job, run, inputs.data, newest_checkpoint(own) if stored else inputs.parent)
    # Reports compare runs by what run.json says of their held-out rows.
    preparation = run.preparation.model_copy(update={"split_seed": run.split_seed})
    coordinator.run_on_leader(lambda: write_run(job, ours.model_copy(update={"preparation": preparation})))
    return replace(inputs, data=data)


def _budget(job: JobConfig, inputs: Inputs) -> Budget:
    """No pass here keeps its activations, so what fitted in training fits."""
    chosen = inputs.identity.finished.micro_batch_tokens if inputs.identity.finished else None
    limit = job.resolved.micro_batch_tokens
    return Budget(job.spec.training.micro_batch_tokens or min(limit, chosen or limit), False, inputs.data.longest)


def _probe(job: JobConfig, data: Dataset[Any]) -> Sequence[Example]:
    if online := job.spec.online:
        return [with_longest_completions(data.train[row], online.max_new_tokens) for row in (0, -1)]
    return data.train


class _Evaluation:
    """Making one checks every model and opens the judges, and loads no weight of a language model."""

    def __init__(self, context: RankContext, inputs: Inputs, location: str) -> None:
        self._context, self._inputs, self._probe = context, inputs, _probe(context.job, inputs.data)
        spec, sources, loader, data = context.job.spec, inputs.sources, inputs.loader, inputs.data
        self._given = open_evaluated(sources, location)
        check = ReferenceCheck(self._given, loader, _SAME_TOKENIZER)
        check.check_data(data)
        if self._given.adapter:
            adapt_skeleton(self._given, self._given.build_meta(context.device.dtype))
        has_another = REFERENCE in spec.locations() and data.eval
        self._reference = ReferenceModel(context, sources, loader, data) if has_another else None
        self._held_out: HeldOut
        if spec.online and data.eval:
            never_generated = check.never_generated.union(self._reference.never_generated if self._reference else ())
            self._held_out = HeldOutPrompts(context, inputs.objective, sources, data, loader.tokenizer, never_generated)
        else:
            self._held_out = HeldOutExamples(context, inputs.objective, data)
        self._win_rate = make_win_rate(context, sources, 1)
        self._sample = take_sample(spec, data, loader.conditions.context)
        self._start: Answers | None = None

    def _load(self, loader: ModelLoader, name: str) -> ModelRunner:
        context, run = self._context, self._inputs.identity
        context.progress.doing(Activity.LOADING)
        policy = load_policy(
            loader, context.deepspeed_config, context.device.dtype, run.start_rounding, run.lora_targets
        )
        context.coordinator.barrier()
        return frozen_runner(context, policy.base, self._probe, name)

    def _evaluate(self, runner: ModelRunner, loader: ModelLoader, step: int) -> None:
        progress, originals = self._context.progress, self._inputs.data.eval_originals
        progress.doing(Activity.EVALUATING)
        if evaluated := self._held_out.evaluate(runner, step):
            progress.evaluated(step, with_headline(evaluated, originals))
            progress.scored(lambda: example_lines(evaluated, originals, self._inputs.loader.tokenizer, step))
        answerer = Answerer(self._context, self._sample, loader.tokenizer, runner, {})
        answers = answerer.answer(self._start.max_new_tokens) if self._start else answerer.answer_first()
        if self._win_rate and not self._start:
            self._win_rate.rehearse([original.prompt for original in self._sample.prompts], answers.completions)
        self._start = self._start or answers
        progress.answered(step, *answerer.compare(self._start, answers, self._win_rate, step))

    @contextmanager
    def _blaming_the_given_model(self) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            if error.failure.reason != Reason.NON_FINITE_LOSS:
                raise
            source = self._given.adapter.source if self._given.adapter else self._given.source
            raise source.error("gives probabilities that are not finite, so it cannot be served.") from None

    def _for_now(self, runner: ModelRunner, *, is_reference: bool) -> AbstractContextManager[ModelRunner]:
        is_kept = is_reference and self._held_out.keeps_the_reference
        return nullcontext(runner) if is_kept else freed_afterwards(runner)

    def run(self) -> None:
        if self._reference:
            with self._for_now(self._reference.runner(self._probe), is_reference=True) as runner:
                self._held_out.take_reference(runner)
        loader = self._inputs.loader
        with self._for_now(self._load(loader, "The starting model"), is_reference=not self._reference) as runner:
            if not self._reference:
                self._held_out.take_reference(runner)
            self._evaluate(runner, loader, 0)
        with self._blaming_the_given_model(), freed_afterwards(self._load(self._given, "The model")) as runner:
            self._evaluate(runner, self._given, 1)


def evaluate(job: JobConfig, zero_config: Json, coordinator: Coordinator, progress: Progress) -> None:
    """Runs this rank's part of `job.evaluate`."""
    assert job.evaluate
    device = join_process_group(job, coordinator)
    patches.init(job.spec.timeouts.collective_seconds)
    deepspeed_config = complete_config(zero_config, job.spec, device)
    inputs = _load_data(job, job.evaluate, coordinator, progress)
    progress.evaluating(job.evaluate.model, inputs.data.counts, coordinator.size, device.describe())
    for doubt in inputs.data.summary.warnings:
        progress.warn(doubt)
    context = RankContext(
        job, coordinator, device, progress, deepspeed_config, _budget(job, inputs), ParallelDims.of(job)
    )
    try:
        _Evaluation(context, inputs, job.evaluate.model).run()
    except Interrupted:
        raise JobError(Reason.PREEMPTED, "The evaluation was told to stop.") from None
    progress.flush()
    progress.doing(Activity.DONE)
