"""Turns examples into token ids that fit."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from dpojob_api.schema import Json
from dpojob_trainer.data.budget import OverBudget, within_budget
from dpojob_trainer.data.errors import RowError
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.limits import max_text_bytes
from dpojob_trainer.data.text_example import TextExample, shared_start

Ids = list[int]

# Without verbose=False, the tokenizer warns of lengths that are about to be cut.
_ONLY_IDS = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
# A template may follow its last end-of-sequence token with a line break or two.
_ENDING_TOKENS = 4
_CALL_CHARACTERS = 2**20
_ERROR_CHARACTERS = 1000
_AS_TEXT = {"tokenize": False, "sanitize_control_tokens": False}
_AS_IDS = {"tokenize": True, "return_dict": True, "tokenizer_kwargs": _ONLY_IDS}
# A row's chat_template_kwargs can hold these, and they are not the template's.
_TOKENIZER_ARGUMENTS = {"sanitize_control_tokens", "truncation", "max_length", "padding"}
_MEND_TEMPLATE = "Shorten the row or, if the template loops, set model.chatTemplate to one that does not."
_TOO_MUCH_FROM_TEMPLATE = ("the chat template gives", _MEND_TEMPLATE)


def _answers(example: TextExample) -> tuple[Any, ...]:
    return () if example.chosen is None else (example.chosen, example.rejected)


def _plain_texts(examples: list[TextExample], tokenizer: Any) -> list[str]:
    """Each example's prompt alone, and then with each answer."""
    texts = []
    for example in examples:
        texts.append(example.prompt)
        texts += [(example.prompt + answer).removesuffix(tokenizer.eos_token) for answer in _answers(example)]
    return texts


def _calls(texts: list[str]) -> Iterator[list[str]]:
    """Groups texts into calls of bounded size, because the tokenizer keeps far more than the ids until it returns."""
    call, size = list[str](), 0
    for text in texts:
        if call and size + len(text) > _CALL_CHARACTERS:
            yield call
            call, size = [], 0
        call.append(text)
        size += len(text)
    yield call


def _text_ids(texts: list[str], tokenizer: Any, *, add_special_tokens: bool) -> list[Ids]:
    options = {"add_special_tokens": add_special_tokens, **_ONLY_IDS}
    try:
        return [ids for call in _calls(texts) for ids in tokenizer(call, **options)["input_ids"]]
    except (TypeError, UnicodeError) as error:
        raise RowError(f"the tokenizer refuses the row; look for a broken \\u escape. ({error})") from None


def _through_template(examples: list[TextExample], tokenizer: Any, **options: Any) -> list[Any]:
    """Applies the chat template. Returns the texts or the ids, in the order of `_plain_texts`."""

    def render(conversations: list[Any], **more: Any) -> list[Any]:
        arguments = more | examples[0].template_arguments | options

        def apply(given: Any) -> Any:
            result = tokenizer.apply_chat_template(given, **arguments)
            return result["input_ids"] if options["tokenize"] else result

        # A tokenizer with its own code may take only one conversation at a time.
        return list(apply(conversations) if len(examples) > 1 and conversations else map(apply, conversations))

    try:
        prompts = render([example.prompt for example in examples], add_generation_prompt=True)
        wholes = iter(render([example.prompt + answer for example in examples for answer in _answers(example)]))
        each = len(_answers(examples[0]))
        return [result for prompt in prompts for result in (prompt, *(next(wholes) for _ in range(each)))]
    except MemoryError:
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        raise RowError(f"the chat template refuses the row: {str(error)[:_ERROR_CHARACTERS]}") from None


def _chat_texts(examples: list[TextExample], tokenizer: Any) -> list[str]:
    if not tokenizer.chat_template:
        raise RowError("the row is a conversation, and the model has no chat template. Set model.chatTemplate.")
    try:
        with within_budget():
            return _through_template(examples, tokenizer, **_AS_TEXT)
    except OverBudget as excess:
        raise RowError(f"the chat template takes {excess} for the row. {_MEND_TEMPLATE}") from None


def _text_is_all_it_needs(tokenizer: Any, arguments: Json) -> bool:
    """Whether `apply_chat_template` would do no more than to tokenize the template's text."""
    is_stock = type(tokenizer).apply_chat_template is PreTrainedTokenizerBase.apply_chat_template
    return is_stock and not tokenizer.sanitize_control_tokens and not arguments.keys() & _TOKENIZER_ARGUMENTS


def encode(examples: Sequence[TextExample], tokenizer: Any, max_length: int = 0) -> list[list[Ids]]:
    """Tokenizes each example's prompt alone, and then with each answer.

    Examples with the same options share a call. Several can be too large together, so after a RowError, try them one
    at a time.
    """
    bos, groups = tokenizer.bos_token, dict[Any, list[int]]()
    for number, example in enumerate(examples):
        is_text = isinstance(example.prompt, str)
        options = bool(bos and example.prompt.startswith(bos)) if is_text else repr(example.template_arguments)
        groups.setdefault(options, []).append(number)
    results: list[list[Ids]] = [[] for _ in examples]
    limit, total = max_text_bytes(max_length), 0
    for options, numbers in groups.items():
        group, is_text = [examples[number] for number in numbers], isinstance(options, bool)
        texts = (_plain_texts if is_text else _chat_texts)(group, tokenizer)
        sizes = [len(text[: limit + 1].encode(errors="surrogatepass")) for text in texts]
        each, total = 1 + len(_answers(group[0])), total + sum(sizes)
        if max(sizes) > limit or total > each * limit:
            what, remedy = ("the prompt and an answer have", "Shorten the row.") if is_text else _TOO_MUCH_FROM_TEMPLATE
            raise RowError(f"{what} more than {limit:,} bytes of text, far more than data.maxLength keeps. {remedy}")
        if is_text or _text_is_all_it_needs(tokenizer, group[0].template_arguments):
            ids = _text_ids(texts, tokenizer, add_special_tokens=is_text and not options)
        else:
            ids = _through_template(group, tokenizer, **_AS_IDS)
        for at, number in enumerate(numbers):
            results[number] = ids[at * each : (at + 1) * each]
    return results


class SpecialTokens:
    """Gives a sequence one BOS and one EOS token, whether the text, the template or the tokenizer adds them."""

    def __init__(self, tokenizer: Any) -> None:
        self.bos: int | None = tokenizer.bos_token_id
        self._bos_text: str | None = tokenizer.bos_token
        self._eos: int = tokenizer.eos_token_id
        self._eos_text: str = tokenizer.eos_token
        self._appends_eos = tokenizer("a")["input_ids"][-1:] == [self._eos]
        # An answer's first token needs something to follow.
        self._start = self._eos if self.bos is None else self.bos

    def _opened(self, ids: Ids, example: TextExample) -> Ids:
        if not ids and not isinstance(example.prompt, str):
            raise RowError("the chat template gives no text for the row.")
        return ids[1:] if ids[:2] == [self.bos] * 2 and self.bos != self._eos else ids

    def _closed(self, ids: Ids, answer: Any) -> Ids:
        if isinstance(answer, str):
            return ids if ids[-1:] == [self._eos] else [*ids, self._eos]
        if answer[-1].get("content", "").endswith(self._eos_text):
            for at in range(len(ids) - 1, max(len(ids) - _ENDING_TOKENS, 0), -1):
                if ids[at] == ids[at - 1] == self._eos:
                    return ids[:at] + ids[at + 1 :]
        return ids

    def pair(self, example: TextExample, encoded: list[Ids]) -> Example:
        """Splits the result of `encode` into a prompt and its two completions."""
        prompt, chosen, rejected = (self._opened(ids, example) for ids in encoded)
        chosen, rejected = self._closed(chosen, example.chosen), self._closed(rejected, example.rejected)
        # Tokens can merge across the prompt's end, and a generation prompt can add some that no answer has.
        split = min(shared_start(prompt, chosen), shared_start(prompt, rejected), len(chosen) - 1, len(rejected) - 1)
        return Example(
            array("i", prompt[:split] or [self._start]), (array("i", chosen[split:]), array("i", rejected[split:]))
        )

    def prompt(self, example: TextExample, encoded: list[Ids]) -> Ids:
        """The prompt from the result of `encode`, without an EOS token that the tokenizer has appended."""
        ids, bos_text = self._opened(encoded[0], example), self._bos_text
        if (
            self._appends_eos
            and isinstance(example.prompt, str)
            and not (bos_text and example.prompt.startswith(bos_text))
        ):
            ids = ids[:-1]
        return ids or [self._start]


def keep_end(prompt: Sequence[int], keep: int, bos_id: int | None) -> Sequence[int]:
    """The last `keep` tokens. A leading BOS token stays, in place of the first of them."""
    kept = array("i", prompt[-keep:])
    if keep > 1 and prompt[0] == bos_id:
        kept[0] = prompt[0]
    return kept


def truncate(example: Example, max_length: int, max_prompt_length: int | None, bos_id: int | None) -> Example:
    """Cuts the start of the prompt, and then the ends of the completions. Each can count on half of `max_length`."""
    room = max(max_length - (example.length - len(example.prompt)), max_length // 2)
    keep = min(len(example.prompt), room, max_prompt_length or room)
    completions = tuple(completion[: max_length - keep] for completion in example.completions)
    masks = tuple(mask and mask[: max_length - keep] for mask in example.masks)
    return Example(keep_end(example.prompt, keep, bos_id), completions, masks=masks)
