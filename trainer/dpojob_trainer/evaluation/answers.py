"""Has a model answer the sample's prompts, and compares that with what the starting model did."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from dpojob_api.status.failures import JobError, Reason
from dpojob_api.status.status import AnswerMetrics
from dpojob_trainer.data.example import Original
from dpojob_trainer.distributed.context import RankContext
from dpojob_trainer.evaluation.collapse import answers_evidence, is_guessing, likelihood_evidence, repetition
from dpojob_trainer.evaluation.sample import MOST_TOKENS, Sample
from dpojob_trainer.evaluation.win_rate import WinRate
from dpojob_trainer.generation.generator import Generator
from dpojob_trainer.generation.text import Completion
from dpojob_trainer.generation.weights import GenerationWeights
from dpojob_trainer.logprobs.runner import ModelRunner
from dpojob_trainer.reporting.records import Answer, AnswerLine

# A cached token takes far less memory than a trained one. Under gradient checkpointing it can take nearly as much.
_CACHED_FOR_EACH_TRAINED = 2
# The default limit where each token gathers the weights or reads the whole sequence.
_MOST_TOKENS_IF_SLOW = 64
_MORE_ROOM = 4


@dataclass(frozen=True)
class Answers:
    """What one set of weights makes of the sample."""

    completions: list[Completion]
    token_logp: float | None
    """The mean log-probability of a token of the chosen answers."""
    max_new_tokens: int


def _as_answer(completion: Completion) -> Answer:
    ids = completion.ids
    return Answer(text=completion.text, tokens=len(ids), ended=completion.ended, repetition=repetition(ids))


def _most_end(completions: Sequence[Completion]) -> bool:
    return fmean(completion.ended for completion in completions) >= 0.5


def _figures(answers: Answers, prefix: str = "") -> dict[str, float | None]:
    figures = {"token_logp": answers.token_logp}
    if completions := answers.completions:
        figures |= {
            "end_rate": fmean(completion.ended for completion in completions),
            "repetition": fmean(repetition(completion.ids) for completion in completions),
            "answer_length": fmean(len(completion.ids) for completion in completions),
        }
    return {prefix + name: value for name, value in figures.items()}


class Answerer:
    """Asks the model in a runner. It changes no weight and draws no random number. Every method is collective."""

    def __init__(
        self,
        context: RankContext,
        sample: Sample,
        tokenizer: Any,
        runner: ModelRunner,
        trainable: dict[str, torch.Tensor],
    ) -> None:
        self.sample, self._context, self._runner = sample, context, runner
        self.between_tokens: Callable[[], None] = lambda: None
        """Called by all ranks together where the weights stay sharded, and answers are slow. It may raise."""
        if sample.prompts:
            self._weights = GenerationWeights(context.job, runner.engine, trainable)
            room = 1 if context.budget.gradient_checkpointing else _CACHED_FOR_EACH_TRAINED
            self._generator = Generator(context, tokenizer, self._weights, 0, room)

    def _generate(self, prompts: Sequence[Original], most: int) -> list[Completion]:
        if not prompts:
            return []
        ids = [original.prompt.ids for original in prompts]
        with self._weights.frozen():
            return self._generator.generate(ids, [0] * len(prompts), most, self.between_tokens)

    def _token_logp(self) -> float | None:
        if not (chosen := self.sample.chosen):
            return None
        total = float(self._runner.get_logprobs(chosen, [list(range(len(chosen)))]).sum())
        if not math.isfinite(total):
            message = "After the last step, the model's log-probabilities are not finite. Lower training.learningRate."
            raise JobError(Reason.NON_FINITE_LOSS, message)
        return total / max(1, sum(example.scored_lengths[0] for example in chosen))

    def answer(self, max_new_tokens: int) -> Answers:
        token_logp = self._token_logp()
        return Answers(self._generate(self.sample.prompts, max_new_tokens), token_logp, max_new_tokens)

    def answer_first(self) -> Answers:
        """The starting model's answers. It also chooses the limit of tokens that all later answers must have."""
        prompts, spec, ceiling = self.sample.prompts, self._context.job.spec, self.sample.max_new_tokens
        if not prompts:
            return self.answer(ceiling)
        if not spec.evaluation_or_default.max_new_tokens:
            ceiling = int(min(_MOST_TOKENS_IF_SLOW if self._generator.is_slow else MOST_TOKENS, self.sample.room))
        answers = self.answer(min(self.sample.max_new_tokens, ceiling))
        # A model that says more than the data does would show neither that it stops, nor that it no longer does.
        more = min(_MORE_ROOM * answers.max_new_tokens, ceiling)
        if more > answers.max_new_tokens and not (_most_end(answers.completions) or is_guessing(answers.completions)):
            longer = self._generate(prompts, more)
            answers = Answers(longer, answers.token_logp, more) if _most_end(longer) else answers
        count = f"{len(prompts)} prompt{'s' * (len(prompts) != 1)}"
        how = "" if spec.online else f". {self._generator.how}"
        self._context.progress.say(f"Each check answers {count}, with up to {answers.max_new_tokens} tokens{how}")
        return answers

    def _evidence(self, start: Answers, now: Answers) -> list[str]:
        def end_with_more_room(places: list[int]) -> int:
            most = int(min(max(_MORE_ROOM * now.max_new_tokens, self.sample.ample_tokens), self.sample.room))
            return sum(again.ended for again in self._generate([self.sample.prompts[at] for at in places], most))

        evidence = answers_evidence(start.completions, now.completions, end_with_more_room)
        if start.token_logp is not None and now.token_logp is not None:
            evidence += likelihood_evidence(start.token_logp, now.token_logp)
        return evidence

    def compare(
        self, start: Answers, now: Answers, win_rate: WinRate | None, step: int
    ) -> tuple[AnswerMetrics, list[AnswerLine]]:
        """The check's metrics, and a line for each prompt. The model must still have the weights that gave `now`."""
        prompts, held_out = self.sample.prompts, self.sample.held_out
        wins: Sequence[float | None] = [None] * len(prompts)
        if win_rate:
            wins = win_rate.points([original.prompt for original in prompts], start.completions, now.completions, step)
        # A win on a prompt that trains says less, so those count only where there are no others.
        counted = [win for win in wins[: held_out or None] if win is not None]
        fields = {
            "prompts": len(prompts),
            "max_new_tokens": now.max_new_tokens if prompts else None,
            **_figures(now),
            **_figures(start, "start_"),
            "win_rate": fmean(counted) if counted else None,
            "collapse": "; ".join(self._evidence(start, now)) or None,
        }
        lines = [
            AnswerLine(
                row=original.row,
                mix=original.mix,
                held_out=place < held_out,
                prompt=original.prompt.given,
                start=_as_answer(start.completions[place]),
                answer=_as_answer(now.completions[place]),
                win=wins[place],
            )
            for place, original in enumerate(prompts)
        ]
        return AnswerMetrics.model_validate({name: value for name, value in fields.items() if value is not None}), lines
