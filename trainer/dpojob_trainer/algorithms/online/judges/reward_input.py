"""Lays a prompt and an answer out as TRL's RewardTrainer does when it trains a reward model."""

import json
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from dpojob_api.schema import Json
from dpojob_trainer.algorithms.online.rollout import Completion
from dpojob_trainer.data.example import Prompt

Row = dict[str, list[int]]

_DECODERS = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys()


def _as_text(prompt: Any) -> str:
    return prompt if isinstance(prompt, str) else "\n\n".join(str(message.get("content") or "") for message in prompt)


def _template_arguments(columns: Json) -> Json:
    given = (columns.get(name) or None for name in ("tools", "chat_template_kwargs"))
    tools, extra = (json.loads(value) if isinstance(value, str) else value for value in given)
    return {"tools": tools or None, "columns": columns, **(extra or {})}


class Encoder:
    """Tokenizes a prompt and a completion for a reward model. Input that is too long loses its start."""

    def __init__(self, tokenizer: Any, config: Any) -> None:
        self._tokenizer, self._config = tokenizer, config.get_text_config()
        positions = getattr(self._config, "max_position_embeddings", None)
        is_decoder = self._config.model_type in _DECODERS
        self._takes_pairs = bool(tokenizer.sep_token) and not is_decoder
        # RoBERTa and its kin keep their first two positions for padding.
        self._most = min(tokenizer.model_max_length, positions - 2 * (not is_decoder) if positions else 2**24)
        tokenizer.truncation_side = "left"

    def _texts(self, prompt: Prompt, completion: Completion) -> tuple[list[str], bool]:
        """One text or a pair, and whether the tokenizer is to add its special tokens."""
        tokenizer, is_chat = self._tokenizer, not isinstance(prompt.given, str)
        content = completion.text.removeprefix(completion.separator) if is_chat else completion.text
        if is_chat and tokenizer.chat_template:
            conversation = [*prompt.given, {"role": "assistant", "content": content}]
            arguments = _template_arguments(prompt.columns)
            return [tokenizer.apply_chat_template(conversation, tokenize=False, **arguments)], False
        if self._takes_pairs:
            return [_as_text(prompt.given), content], True
        text = _as_text(prompt.given) + "\n\n" * is_chat + content
        if completion.ended and tokenizer.eos_token and not text.endswith(tokenizer.eos_token):
            text += tokenizer.eos_token
        return [text], not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))

    def encode(self, prompt: Prompt, completion: Completion) -> Row:
        texts, special = self._texts(prompt, completion)
        # As batches of one: the tokenizer would take an empty answer for no second text.
        batches = ([text] for text in texts)
        found = self._tokenizer(*batches, add_special_tokens=special, truncation=True, max_length=self._most)
        row = {name: found[name][0] for name in ("input_ids", "token_type_ids") if name in found}
        if not row["input_ids"]:
            raise ValueError("the prompt and the answer have no tokens")
        if (highest := max(row["input_ids"])) >= getattr(self._config, "vocab_size", highest + 1):
            raise ValueError(f"it gives token {highest:,}, and the model has {self._config.vocab_size:,} embeddings")
        return row
