"""The lines that end a job's log: how the exported model compares with the starting one."""

import json
import textwrap

from dpojob_api.status.status import AnswerMetrics, Metrics
from dpojob_trainer.reporting.log_lines import number
from dpojob_trainer.reporting.records import AnswerLine

_SHOWN_CHARACTERS = 240


def comparison(before: Metrics, after: Metrics) -> list[str]:
    """The lines that compare the first evaluation with the exported step's."""
    if after.tie_rate is not None:
        scores = f"Held-out judge score: {number(before.score, '.3f')} before, {number(after.score, '.3f')} after"
        wins = f"Held-out win rate against the starting model: {number(after.win_rate, '.2f')}"
        return [wins] if after.score is None else [scores, wins]
    if before.reward_accuracy is None or after.reward_accuracy is None:
        name = "loss" if after.perplexity is None else "perplexity"
        first, last = (number(getattr(metrics, name), ".4g") for metrics in (before, after))
        return [f"Held-out {name}: {first} before, {last} after"]
    ties = " (every pair ties)" if before.reward_margin == 0 else ""
    accuracy = f"Held-out reward accuracy: {before.reward_accuracy:.2f} before{ties}, {after.reward_accuracy:.2f} after"
    interval = f"Its 95% interval is {after.reward_accuracy_low:.2f} to {after.reward_accuracy_high:.2f}"
    if before.likelihood_accuracy is None or after.likelihood_accuracy is None:
        return [accuracy, interval]
    return [
        accuracy,
        f"{interval}, and the rule that the longer answer wins gets {after.length_accuracy:.2f}",
        f"Held-out likelihood accuracy: {before.likelihood_accuracy:.2f} before, {after.likelihood_accuracy:.2f} after",
    ]


def answers_comparison(answers: AnswerMetrics) -> list[str]:
    if not answers.prompts:
        return []
    ending = (
        f"Answers that end within {answers.max_new_tokens} tokens: {answers.start_end_rate:.0%} before, "
        f"{answers.end_rate:.0%} after. Their mean length: {answers.start_answer_length:.0f} before, "
        f"{answers.answer_length:.0f} after"
    )
    wins = f"Win rate against the starting model, by evaluation.judge: {number(answers.win_rate, '.2f')}"
    return [ending] + [wins] * (answers.win_rate is not None)


def _quoted(text: str) -> str:
    return json.dumps(textwrap.shorten(text, _SHOWN_CHARACTERS, placeholder=" ..."), ensure_ascii=False)


def example(lines: list[AnswerLine]) -> list[str]:
    """The first prompt whose answer has changed, with both answers."""
    if not (line := next((line for line in lines if line.answer.text != line.start.text), None)):
        return []
    prompt = line.prompt if isinstance(line.prompt, str) else str(line.prompt[-1].get("content") or "")
    return [f"Prompt: {_quoted(prompt)}", f"Before: {_quoted(line.start.text)}", f"After:  {_quoted(line.answer.text)}"]
