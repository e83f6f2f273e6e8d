"""The questions that a reader has about a run, each answered from its figures."""

from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean

from dpojob_api.status.status import AnswerMetrics, Metrics
from dpojob_trainer.reporting.interval import wilson_interval
from dpojob_trainer.reporting.page.stored_run import StoredRun

# What is worth a caveat. These only choose words: the rules for a collapse are the trainer's, and need far more.
_FEWER_END, _MORE_REPETITION, _LENGTH_FACTOR, _SHRINKING, _LIKELIHOOD_FALL = 0.25, 0.2, 1.5, 3, 0.25
_PERPLEXITY_CHANGE = 0.02


class Tone(StrEnum):
    """How a finding or a verdict is coloured."""

    GOOD = "good"
    NEUTRAL = "neutral"
    CAUTION = "caution"
    BAD = "bad"


@dataclass(frozen=True)
class Finding:
    """A question, its answer in a word or two, and the figures behind that."""

    question: str
    answer: str
    tone: Tone
    evidence: str
    clause: str = ""
    """What the verdict says of it, if anything."""


@dataclass(frozen=True)
class Share:
    """A measured share, with its 95% interval."""

    value: float
    count: int
    low: float
    high: float

    @classmethod
    def of(cls, value: float | None, count: int) -> "Share | None":
        if value is None or not 0 <= value <= 1:
            return None
        return cls(value, count, *(wilson_interval(value, count) if count > 0 else (0, 1)))

    def of_all(self, things: str) -> str:
        if not self.count:
            return f"{self.value:.0%} of the {things}, whose number is not recorded"
        return f"{self.value:.0%} of {self.count:,} {things} (95% interval: {self.low:.0%} to {self.high:.0%})"


def evaluation_of(run: StoredRun) -> Metrics:
    return Metrics() if run.evaluation_step is None else run.evaluations[run.evaluation_step]


def check_of(run: StoredRun) -> AnswerMetrics:
    return AnswerMetrics() if run.check_step is None else run.checks[run.check_step]


def accuracy_of(run: StoredRun) -> Share | None:
    """The held-out accuracy. Online it is left out: there the model is tested on pairs of its own making."""
    now = evaluation_of(run)
    if now.reward_accuracy is None or now.tie_rate is not None:
        return None
    if now.reward_accuracy_low is None or now.reward_accuracy_high is None:
        return Share.of(now.reward_accuracy, run.held_out)
    return Share(now.reward_accuracy, run.held_out, now.reward_accuracy_low, now.reward_accuracy_high)


def win_rate_of(run: StoredRun) -> Share | None:
    # It counts the prompts that the judge decided, and the training prompts only if none is held out.
    check, held_out = check_of(run), [line for line in run.answers if line.held_out]
    counted = sum(line.win is not None for line in held_out or run.answers) or check.prompts
    return Share.of(check.win_rate, counted) or Share.of(evaluation_of(run).win_rate, run.held_out)


def _how_it_ranks(run: StoredRun) -> tuple[str, str]:
    """What the reward accuracy counts, and among what."""
    if run.training.objective == "kto":
        return "moved more toward the good answer", "pairings of a good and a bad held-out answer"
    return "moved toward the chosen answer" if run.has_reference else "prefers the chosen answer", "held-out pairs"


def prediction(run: StoredRun) -> Finding | None:
    """For SFT, which has no accuracy."""
    before, now = run.evaluations.get(min(run.evaluations, default=0), Metrics()), evaluation_of(run)
    if now.perplexity is None or not before.perplexity or now is before:
        return None
    question = "Did it learn the answers?"
    clause = f"its perplexity on the held-out answers went from {before.perplexity:.3g} to {now.perplexity:.3g}"
    evidence = f"{clause.capitalize()}. Lower is better, and 1 is certainty."
    if abs(now.perplexity / before.perplexity - 1) < _PERPLEXITY_CHANGE:
        return Finding(question, "Not shown", Tone.NEUTRAL, evidence, clause)
    is_better = now.perplexity < before.perplexity
    return Finding(question, "Yes" if is_better else "No", Tone.GOOD if is_better else Tone.BAD, evidence, clause)


def ranking(run: StoredRun) -> Finding | None:
    if not (accuracy := accuracy_of(run)):
        return None
    question, margin = "Did it learn the preference?", evaluation_of(run).reward_margin or 0
    does, things = _how_it_ranks(run)
    evidence = f"It {does} in {accuracy.of_all(things)}. Chance is 50%."
    if run.training.objective == "kto":
        shares = f"{accuracy.value:.0%} of the {things} (95% interval: {accuracy.low:.0%} to {accuracy.high:.0%})"
        evidence = f"It {does} in {shares}. Chance is 50%."
    if run.check_step not in (None, run.evaluation_step):
        evidence += f" That was at step {run.evaluation_step:,}."
    # Against another model than itself, the starting model has an accuracy of its own to beat.
    start = run.evaluations.get(0, Metrics())
    before = start.reward_accuracy if abs(start.reward_margin or 0) > 1e-3 or not run.has_reference else None
    if before is not None:
        evidence += f" The starting model{', which is not the reference,' * run.has_reference} had {before:.0%}."
    if run.settings.get("reference.sync"):
        evidence += " The reference follows the model, so this counts only what the reference has not caught up with."
    if accuracy.low > max(0.5, before or 0):
        clause = f"it {does} in {accuracy.value:.0%} of the {things}"
        return Finding(question, "Yes", Tone.GOOD, evidence, clause)
    # A tie counts against the accuracy, so a model that has hardly changed has a low one too.
    ties = sum(pair.margin == 0 for pair in run.pairs) / (len(run.pairs) or 1) * (run.pairs_step == run.evaluation_step)
    if accuracy.high + ties < (0.5 if before is None else before) and margin < (start.reward_margin or 0):
        clause = f"it {does} in only {accuracy.value:.0%} of the {things}"
        return Finding(question, "No", Tone.BAD, evidence, clause)
    if ties or not margin:
        evidence += f" {ties or 1:.0%} of the pairs tie, and count as wrong."
    baseline = "chance" if before is None else "the starting model's"
    clause = f"its held-out accuracy of {accuracy.value:.0%} is not clearly above {baseline}"
    return Finding(question, "Not shown", Tone.NEUTRAL, evidence, clause)


def length_rule(run: StoredRun) -> Finding | None:
    accuracy, longer = accuracy_of(run), evaluation_of(run).length_accuracy
    if not accuracy or longer is None:
        return None
    question, best = "Is it more than length?", max(longer, 1 - longer)
    evidence = f"The rule “the longer answer wins” gets {longer:.0%} of those pairs right"
    evidence += "." if longer >= 0.5 else f", so “the shorter answer wins” gets {best:.0%}."
    if accuracy.low > best:
        return Finding(question, "Yes", Tone.GOOD, f"{evidence} The model does clearly better.")
    evidence += " The model does not do clearly better."
    if accuracy.low <= 0.5:
        return Finding(question, "Not shown", Tone.NEUTRAL, evidence)
    clause = f"picking the {'longer' if longer >= 0.5 else 'shorter'} answer would do about as well"
    return Finding(question, "Not shown", Tone.CAUTION, evidence, clause)


def judged(run: StoredRun) -> Finding | None:
    if not (wins := win_rate_of(run)):
        return None
    question = "Does the judge prefer it?"
    evidence = f"Its answer beats the starting model's on {wins.of_all('prompts')}. A tie counts half."
    clause = f"its win rate against the starting model is {wins.value:.0%}"
    if wins.low > 0.5:
        return Finding(question, "Yes", Tone.GOOD, evidence, clause)
    if wins.high < 0.5:
        return Finding(question, "No", Tone.BAD, evidence, clause)
    return Finding(question, "Not shown", Tone.NEUTRAL, evidence, f"{clause}, which could be chance")


def judged_on_new_prompts(run: StoredRun) -> Finding | None:
    if check_of(run).win_rate is None or not run.answers or any(line.held_out for line in run.answers):
        return None
    evidence = "Nothing is held out, so the win rate is on training prompts. Set data.eval or data.evalFraction."
    clause = "the judge saw only prompts that it trained on"
    return Finding("Was it judged on new prompts?", "No", Tone.CAUTION, evidence, clause)


def stopping(run: StoredRun) -> Finding | None:
    question, check = "Does it still stop?", check_of(run)
    if check.end_rate is None or check.start_end_rate is None:
        clause = "nothing shows whether it still stops" if run.evaluation_step else ""
        return Finding(question, "Not measured", Tone.NEUTRAL, "The run has no answers from after its start.", clause)
    now, before = (round(rate * check.prompts) for rate in (check.end_rate, check.start_end_rate))
    evidence = f"{now} of {check.prompts} answers end within {check.max_new_tokens} tokens. At the start, {before} did."
    if check.start_end_rate - check.end_rate >= _FEWER_END:
        if check.collapse and now <= before / 2:
            return Finding(question, "No", Tone.BAD, evidence, "many of its answers no longer end")
        return Finding(question, "Less often", Tone.CAUTION, evidence, "fewer of its answers end")
    if check.end_rate < 0.5:
        remedy = "To see whether the others would, raise evaluation.maxNewTokens."
        clause = "fewer of its answers end" if now <= before - 2 else ""
        return Finding(question, "Not shown", Tone.NEUTRAL, f"{evidence} {remedy}", clause)
    return Finding(question, "Yes", Tone.GOOD, evidence)


def repetition(run: StoredRun) -> Finding | None:
    question, check = "Does it repeat itself more?", check_of(run)
    if check.repetition is None or check.start_repetition is None:
        return None
    evidence = (
        f"{check.repetition:.0%} of an answer repeats earlier words. At the start, {check.start_repetition:.0%} did."
    )
    if check.repetition - check.start_repetition >= _MORE_REPETITION:
        return Finding(
            question, "Yes", Tone.BAD if check.collapse else Tone.CAUTION, evidence, "it repeats itself more"
        )
    is_more = check.repetition - check.start_repetition >= _MORE_REPETITION / 4
    return Finding(question, "A little" if is_more else "No", Tone.GOOD, evidence)


def length(run: StoredRun) -> Finding | None:
    question, check = "Did its answers grow longer?", check_of(run)
    now, before = check.answer_length, check.start_answer_length
    if now is None or not before:
        return None
    evidence = f"An answer has {now:.0f} tokens on average. At the start, it had {before:.0f}."
    if now >= before * _LENGTH_FACTOR:
        return Finding(question, "Yes", Tone.CAUTION, evidence, f"its answers are {now / before:.1f} times as long")
    # Data that prefers short answers is meant to shorten them.
    chosen = fmean(run.chosen_lengths) if run.chosen_lengths else before
    if now <= min(before, chosen) / _SHRINKING:
        return Finding(question, "No, far shorter", Tone.CAUTION, evidence, "its answers have become very short")
    if now <= before / _LENGTH_FACTOR:
        return Finding(question, "No, shorter", Tone.NEUTRAL, evidence)
    return Finding(question, "A little" if now > before * 1.1 else "No", Tone.GOOD, evidence)


def likelihood(run: StoredRun) -> Finding | None:
    question, check = "Did chosen answers get less likely?", check_of(run)
    # A check's two figures are of the same pairs. Those of two evaluations are not, if data.eval has changed.
    now, before = check.token_logp, check.start_token_logp
    if now is None or before is None:
        return None
    evidence = f"The log-probability of a chosen answer's token went from {before:,.2f} to {now:,.2f}."
    if now >= before:
        return Finding(question, "No", Tone.GOOD, evidence)
    if before - now <= abs(before) * _LIKELIHOOD_FALL:
        return Finding(question, "A little", Tone.GOOD, f"{evidence} A small fall is usual in DPO.")
    evidence += " The model has moved toward text that is neither answer."
    tone = Tone.BAD if check.collapse else Tone.CAUTION
    return Finding(question, "Yes", tone, evidence, "the chosen answers became less likely")


def regressions(run: StoredRun) -> Finding | None:
    if not run.pairs:
        return None
    question, wrong = "Did any pairs get worse?", sum(pair.margin < 0 for pair in run.pairs)
    at = "" if run.pairs_step == run.check_step else f" at step {run.pairs_step:,}"
    does = "moved toward" if run.has_reference else "prefers"
    question = question if run.has_reference else "Does it get any pairs wrong?"
    evidence = f"It {does} the rejected answer in {wrong:,} of {len(run.pairs):,} held-out pairs{at}."
    if wrong:
        return Finding(question, "Yes", Tone.NEUTRAL, f"{evidence} The worst are shown below.")
    return Finding(question, "No", Tone.GOOD, evidence)
