"""Examples of a given length that take most memory, for a plan that does not have the data."""

from dpojob_api.spec.spec import Spec
from dpojob_trainer.data.example import Example, Kind
from dpojob_trainer.data.reader import kind_for
from dpojob_trainer.objectives.choice import choose_objective


def _answers(spec: Spec) -> int:
    return 2 if kind_for(spec) in (Kind.PAIR, Kind.PROMPT) else 1


def _answer_tokens(spec: Spec, length: int) -> int:
    return max(1, min(length - 1, spec.online.max_new_tokens if spec.online else length))


def extremes(spec: Spec, length: int) -> tuple[Example, Example]:
    """With so many tokens in a prompt and its answer: the example with the longest answers, and with the shortest."""

    def with_answers(answer: int) -> Example:
        prompt = max(1, min(length - answer, spec.data.max_prompt_length or length))
        answers = tuple(range(number, number + answer) for number in range(_answers(spec)))
        return choose_objective(spec, None).in_backward_passes([Example(range(prompt), answers)])[0]

    return with_answers(_answer_tokens(spec, length)), with_answers(1)


def extremes_of_a_pair(spec: Spec, tokens: int) -> tuple[Example, Example]:
    """The same, with so many tokens in a prompt and all its answers together."""
    return extremes(spec, sequence_length(spec, tokens))[0], extremes(spec, tokens - _answers(spec) + 1)[1]


def pair_tokens(spec: Spec, length: int) -> int:
    """The most tokens in a prompt and all its answers, if it has at most `length` together with any one of them."""
    return length + (_answers(spec) - 1) * _answer_tokens(spec, length)


def sequence_length(spec: Spec, tokens: int) -> int:
    """The inverse of `pair_tokens`, rounded down."""
    return max(2, tokens - (_answers(spec) - 1) * _answer_tokens(spec, tokens // 2 + 1))
