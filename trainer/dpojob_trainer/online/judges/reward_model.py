"""A sequence-classification model, with its own tokenizer. Under ZeRO-3 it is sharded like the policy."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from dpojob_api.failures import Reason
from dpojob_api.handoff import Handoff
from dpojob_api.schema import Json
from dpojob_trainer.device import Device
from dpojob_trainer.engine import Engine
from dpojob_trainer.model.load import load_classifier, load_config, load_tokenizer
from dpojob_trainer.model.source import Source, Sources
from dpojob_trainer.online.match import Match, Moment, Verdict
from dpojob_trainer.sharded.weights import Weights

Row = dict[str, list[int]]


def _as_text(prompt: Any) -> str:
    return prompt if isinstance(prompt, str) else "\n\n".join(str(it.get("content") or "") for it in prompt)


class Encoder:
    """Lays a prompt and an answer out as the reward model expects them. A long one loses its start."""

    def __init__(self, tokenizer: Any, config: Any) -> None:
        self._tokenizer, positions = tokenizer, getattr(config.get_text_config(), "max_position_embeddings", None)
        # RoBERTa and its kin keep their first two positions for padding.
        self._most = min(tokenizer.model_max_length, positions - 2 if positions else 2**24)
        tokenizer.truncation_side = "left"

    def encode(self, match: Match, side: int) -> Row:
        tokenizer, prompt, answer = self._tokenizer, match.prompt, match.answers[side].text
        if tokenizer.chat_template and not isinstance(prompt.given, str):
            conversation = [*prompt.given, *match.completion(side)]
            text = tokenizer.apply_chat_template(conversation, tokenize=False, columns=prompt.columns)
            texts, special = [text], False
        elif tokenizer.sep_token:
            texts, special = [_as_text(prompt.given), answer], True
        else:
            texts = [
                prompt.given + answer if isinstance(prompt.given, str) else f"{_as_text(prompt.given)}\n\n{answer}"
            ]
            special = not (tokenizer.bos_token and texts[0].startswith(tokenizer.bos_token))
        # As batches of one: the tokenizer would take an empty answer for no second text.
        found = tokenizer(*([it] for it in texts), add_special_tokens=special, truncation=True, max_length=self._most)
        row = {name: found[name][0] for name in ("input_ids", "token_type_ids") if name in found}
        if not row["input_ids"]:
            raise ValueError("the prompt and the answer have no tokens")
        return row


class RewardModel:
    field = "online.judge.rewardModel"

    def __init__(self, job: Handoff, sources: Sources, zero_config: Json, device: Device) -> None:
        source = Source(sources, f"{self.field}.source")
        config = load_config(source)
        if config.num_labels != 1:
            message = f"has {config.num_labels} outputs, and a reward model has one. For any other, use a python judge."
            raise source.error(message, Reason.BAD_JUDGE)
        self._encoder = Encoder(load_tokenizer(source, config, writes=False), config)
        self._engine = Engine(
            job, load_classifier(source, config, zero_config, device.dtype), Weights(), zero_config, device
        )
        # No probe has compared the fast kernels with this model, so it runs its own code.
        self._engine.kernels.use([])
        self._engine.start([])
        self._config = self._engine.model.config.get_text_config()
        self._own_padding: int | None = getattr(self._config, "pad_token_id", None)
        self._budget, self._in_step = job.resolved.micro_batch_tokens, job.spec.zero.stage == 3

    def _score(self, rows: list[Row]) -> list[float]:
        lengths, where = [len(it["input_ids"]) for it in rows], self._engine.device.where
        # A decoder finds a row's end by its padding token. Without one, any token will do that ends no row.
        unused = min(set(range(len(rows) + 1)) - {it["input_ids"][-1] for it in rows})
        padding = self._config.pad_token_id = unused if self._own_padding is None else self._own_padding
        inputs = {
            name: [it[name] + [padding * (name == "input_ids")] * (max(lengths) - len(it[name])) for it in rows]
            for name in rows[0]
        }
        inputs["attention_mask"] = [[1] * it + [0] * (max(lengths) - it) for it in lengths]
        output = self._engine(**{name: torch.tensor(it, device=where) for name, it in inputs.items()})
        scores: list[float] = output.logits[:, 0].float().tolist()
        return scores

    def _batches(self, rows: dict[int, Row]) -> list[list[int]]:
        batches: list[list[int]] = []
        for place in sorted(rows, key=lambda it: -len(rows[it]["input_ids"])):
            if batches and (len(batches[-1]) + 1) * len(rows[batches[-1][0]]["input_ids"]) <= self._budget:
                batches[-1].append(place)
            else:
                batches.append([place])
        if self._in_step:
            passes = torch.tensor(len(batches), device=self._engine.device.where)
            dist.all_reduce(passes, dist.ReduceOp.MAX)
            batches += [[]] * (int(passes) - len(batches))
        return batches

    def __call__(self, matches: Sequence[Match], moment: Moment) -> list[Verdict]:
        rows: dict[int, Row] = {}
        verdicts: dict[int, Verdict] = {}
        for number, match in enumerate(matches):
            try:
                rows |= {2 * number + side: self._encoder.encode(match, side) for side in (0, 1)}
            except Exception as error:  # A template is a program, and can raise anything.
                verdicts[number] = Verdict(failure=f"its tokenizer refuses the row: {str(error)[:400]}")
        scores = [math.nan] * (2 * len(matches))
        with self._engine.evaluating():
            for batch in self._batches(rows):
                for place, score in zip(
                    batch, self._score([rows[it] for it in batch] or [{"input_ids": [0, 1]}]), strict=False
                ):
                    scores[place] = score
        return [verdicts.get(it) or Verdict.of(*scores[2 * it : 2 * it + 2]) for it in range(len(matches))]
