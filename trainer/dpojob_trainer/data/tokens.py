"""Turns an example into token ids that fit."""

from array import array
from typing import Any

from dpojob_trainer.data.layouts import Example, RowError, shared_start
from dpojob_trainer.data.pair import Pair


def _text_ids(example: Example, tokenizer: Any) -> list[list[int]]:
    eos, eos_id = tokenizer.eos_token, tokenizer.eos_token_id

    def ids(text: str, *, ends: bool) -> list[int]:
        """At most one BOS and one EOS, whether they come from the text, the tokenizer or neither."""
        has_bos = bool(tokenizer.bos_token and example.prompt.startswith(tokenizer.bos_token))
        tokens: list[int] = tokenizer(text.removesuffix(eos) if ends else text, add_special_tokens=not has_bos)[
            "input_ids"
        ]
        if ends and tokens[-1:] != [eos_id]:
            tokens.append(eos_id)
        return tokens

    answers = [ids(example.prompt + it, ends=True) for it in (example.chosen, example.rejected)]
    return [ids(example.prompt, ends=False), *answers]


def _chat_ids(example: Example, tokenizer: Any) -> list[list[int]]:
    if not tokenizer.chat_template:
        raise RowError("the row is a conversation, and the model has no chat template. Set model.chatTemplate.")
    answers: list[Any] = [[], example.chosen, example.rejected]
    try:
        return [
            tokenizer.apply_chat_template(
                example.prompt + answer,
                add_generation_prompt=not answer,
                return_dict=True,
                **example.template_arguments,
            )["input_ids"]
            for answer in answers
        ]
    except Exception as error:  # A template is a program, and can raise anything.
        raise RowError(f"the chat template refuses the row: {error}") from None


def tokenize(example: Example, tokenizer: Any) -> Pair:
    encode = _text_ids if isinstance(example.prompt, str) else _chat_ids
    try:
        prompt, chosen, rejected = encode(example, tokenizer)
    except (TypeError, UnicodeError) as error:
        raise RowError(f"the tokenizer refuses the row; look for a broken \\u escape. ({error})") from None
    if not (chosen and rejected):
        raise RowError("the chat template gives no text for the row.")
    # Tokens can merge across the prompt's end, and a generation prompt can add some that no answer has.
    split = min(shared_start(prompt, chosen, rejected), len(chosen) - 1, len(rejected) - 1)
    # An answer's first token needs something to follow.
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return Pair(array("i", prompt[:split] or [start]), array("i", chosen[split:]), array("i", rejected[split:]))


def truncate(pair: Pair, max_length: int, max_prompt_length: int | None, bos_id: int | None) -> Pair:
    """The prompt loses its start, and then the answers their ends. Each can count on half of `max_length`."""
    room = max(max_length - (pair.length - len(pair.prompt)), max_length // 2)
    keep = min(len(pair.prompt), room, max_prompt_length or room)
    prompt = array("i", pair.prompt[-keep:])
    if keep > 1 and pair.prompt[0] == bos_id:
        prompt[0] = pair.prompt[0]
    return Pair(prompt, pair.chosen[: max_length - keep], pair.rejected[: max_length - keep])
