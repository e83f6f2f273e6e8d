"""Loads a causal language model: the policy's or the reference's."""

import copy
import logging
from functools import cached_property
from typing import Any

import torch
from transformers import AutoConfig

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.schema import Json
from dpojob_api.status.failures import Reason
from dpojob_trainer.data.chat.stops import stop_ids
from dpojob_trainer.data.conditions import Conditions
from dpojob_trainer.model.borrowed_template import borrow_template
from dpojob_trainer.model.layout import Layout
from dpojob_trainer.model.load import load_tokenizer, loading, prepare_model, untie
from dpojob_trainer.model.new_tokens import NewTokens, first_values, resize_tables
from dpojob_trainer.model.nf4_layers import use_packed_weights
from dpojob_trainer.model.quantized_config import Quantization, unmark
from dpojob_trainer.model.quantizer import Quantizer
from dpojob_trainer.model.refusals import check_known_type, language_family
from dpojob_trainer.model.saved_adapter import SavedAdapter
from dpojob_trainer.model.source import TEMPLATE_FROM, Source, Sources
from dpojob_trainer.model.source_files import SourceFiles
from dpojob_trainer.model.stop_tokens import declared_stops
from dpojob_trainer.model.streaming import load_streamed
from dpojob_trainer.model.transformers_patches import on_meta
from dpojob_trainer.zero.weights import Weights

_log = logging.getLogger(__name__)

POLICY, REFERENCE = "model.source", "reference.source"


def load_config(source: Source) -> Any:
    """The source's config, as it is once MXFP4 or FP8 is dequantized. Other formats are refused."""
    with loading(source, "a config"):
        refusal = Quantization(source.folder).refusal
        check_known_type(source)
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=source.trusted)
    if refusal:
        raise source.error(refusal)
    unmark(config)
    return config


class ModelLoader:
    """The model that a field of the spec names: its config, its tokenizer, and the model with or without weights.

    Making one reads and checks all but the weights. A `lazy` one reads only the config, and the rest when asked for it.
    Fetching from the Hub or a bucket is collective, so every rank must make the same calls.

    The config, the tokenizer and the model all have the tokens that `model.adapter` and `model.chatTemplateFrom` add.
    """

    def __init__(
        self, job: JobConfig, sources: Sources, field: str = POLICY, *, lazy: bool = False, given: Source | None = None
    ) -> None:
        """`given` takes the place of the field's model or, if it is an adapter, of `model.adapter`."""
        self.spec, self._sources, self._is_policy = job.spec, sources, field == POLICY
        self.source = given if given and not given.is_adapter else Source(sources, field)
        self.config = load_config(self.source)
        self.family = language_family(self.source, self.config)
        self._stored_rows: int = getattr(self.config.get_text_config(), "vocab_size", 0)
        adapter = given if given and given.is_adapter else None
        if not given and self._is_policy and self.spec.model.adapter:
            adapter = Source(sources, "model.adapter")
        self.adapter = self._open_adapter(adapter) if adapter else None
        """The adapter that the policy starts from, if it has one."""
        self._known_rows = self._stored_rows + (self.adapter.added_rows if self.adapter else 0)
        self._borrowed = borrow_template(sources)
        self.new_tokens = self._find_new_tokens()
        self._make_room()
        if not lazy:
            self._check_router()
            self.tokenizer = self.load_tokenizer()

    def _check_router(self) -> None:
        has_router = hasattr(self.config.get_text_config(), "output_router_logits")
        if self._is_policy and self.spec.loss.router_aux_weight and not has_router:
            raise self.source.error("has no router, so loss.routerAuxWeight would do nothing.", Reason.BAD_SPEC)

    def _open_adapter(self, source: Source) -> SavedAdapter:
        layout = Layout.of(self.build_meta(torch.float32))
        adapter = SavedAdapter(source, self.spec.lora, layout)
        if adapter.changes_towers:
            self.family.keep_towers()
        return adapter

    @cached_property
    def tokenizer(self) -> Any:
        return self.load_tokenizer()

    @property
    def tokenizer_source(self) -> Source:
        """The folder that the tokenizer comes from."""
        # A base model often has no chat template, and the adapter's folder holds the one that it learned.
        if self.adapter and (self.adapter.source.folder / "tokenizer_config.json").exists():
            return self.adapter.source
        return self.source

    def _stored_tokenizer(self) -> Any:
        return load_tokenizer(self.tokenizer_source, self.config)

    def load_tokenizer(self) -> Any:
        """A new tokenizer, which the loader does not keep. The policy's has the job's chat template."""
        tokenizer = self._stored_tokenizer()
        if self._borrowed:
            self._borrowed.put_in(tokenizer)
        if self._is_policy and self.spec.model.chat_template:
            tokenizer.chat_template = self.spec.model.chat_template
        return tokenizer

    @cached_property
    def own_stops(self) -> list[int]:
        """The tokens at which the model stops as it comes."""
        tokenizer = self._stored_tokenizer() if self._borrowed else self.tokenizer
        sources = [self.source, *([self.adapter.source] if self.adapter else [])]
        stops = [token for source in sources for token in declared_stops(source, tokenizer)]
        return list(dict.fromkeys(stops + [tokenizer.eos_token_id] * bool(self._borrowed or not stops)))

    @cached_property
    def _known_stops(self) -> tuple[int, ...]:
        vocabulary = self.tokenizer.get_vocab() if self._borrowed else {}
        borrowed = [vocabulary[name] for name in self._borrowed.stops if name in vocabulary] if self._borrowed else []
        return tuple(dict.fromkeys(self.own_stops + borrowed))

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens at which the trained model must stop. Every trained answer ends on one."""
        return stop_ids(self.tokenizer, self._known_stops)

    def _find_new_tokens(self) -> NewTokens:
        if not self._borrowed:
            return {}
        stored, rows = self._stored_tokenizer(), self._known_rows
        before, after = stored.get_vocab(), self.tokenizer.get_vocab()
        names = [token.content for token in self._borrowed.tokens if before.get(token.content, rows) >= rows]
        spellings = {after[name]: stored.encode(name, add_special_tokens=False) for name in names}
        return first_values(spellings, self.stop_ids, next((end for end in self.own_stops if end < rows), 0), rows)

    def _make_room(self) -> None:
        """Gives the config the adapter's vocabulary, and grows it if the new tokens do not fit in its spare rows."""
        text, rows = self.config.get_text_config(), max(self.new_tokens, default=-1) + 1
        by_layer = [size for name, size in vars(text).items() if name.startswith("vocab_size_") and size]
        if any(size < rows for size in by_layer):
            problem = f"has embeddings for each layer, which cannot take the new tokens of {TEMPLATE_FROM}."
            raise self.source.error(f"{problem} Take the template from a model of its own family.", Reason.BAD_SPEC)
        if self.adapter and any(self._stored_rows <= size < self._known_rows for size in by_layer):
            problem = "adds tokens to a model with embeddings for each layer, and PEFT does not save those."
            raise self.adapter.source.error(f"{problem} Merge it with PEFT, and give the result as model.source.")
        self._rows = max(rows, self._known_rows)
        if self._rows != self._stored_rows:
            text.vocab_size = self._rows

    def resize(self, model: Any, weights: Weights) -> None:
        """Gives a model that has the source's embeddings those of the config."""
        resize_tables(model, self._rows, self.new_tokens, weights)

    @property
    def trains_tables(self) -> bool:
        """Whether a new adapter also trains the embedding and the head, for the borrowed template's tokens."""
        is_new = self.spec.lora and self._borrowed and not self.adapter
        return bool(is_new and (self.new_tokens or set(self.stop_ids) - set(self.own_stops)))

    def notes(self) -> list[str]:
        """What `model.adapter` and `model.chatTemplateFrom` change in the model, for the user."""
        names = ", ".join(self.tokenizer.convert_ids_to_tokens(list(self.new_tokens)))
        added = f"{TEMPLATE_FROM} adds tokens to the model: {names}."
        trained = "The embedding and the output head train with the adapter, to learn the template's tokens."
        return (self.adapter.notes() if self.adapter else []) + [added] * bool(names) + [trained] * self.trains_tables

    @property
    def conditions(self) -> Conditions:
        """What preparing the data needs to know of the model."""
        context = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return Conditions(context=context, stop_ids=self._known_stops)

    def build_meta(self, dtype: torch.dtype) -> Any:
        """The model on the meta device, from its config alone. It has no adapter."""
        with loading(self.source, "a config"), on_meta():
            model = self.family.from_config(self.config, dtype)
        prepare_model(model)
        return model

    @property
    def quantizer(self) -> Quantizer | None:
        """`model.quantization`. It holds for `reference.source` too, which must fit where the policy does."""
        if not (self.spec.lora and self.spec.model.quantization):
            return None
        return Quantizer(self.spec.lora, self.adapter)

    def _stored_apart(self, dtype: torch.dtype) -> tuple[str, str] | None:
        with loading(self.source, "a config"), on_meta():
            model = self.family.from_config(self.config, dtype)
        with loading(self.source, "weights"):
            return SourceFiles(model, self.source.folder).stored_apart(self._sources.coordinator)

    def _untie_if_stored_apart(self, dtype: torch.dtype) -> None:
        """Some merges leave a config that says tied beside a head of its own."""
        sections = self.config, self.config.get_text_config()
        is_tied = any(getattr(section, "tie_word_embeddings", False) for section in sections)
        if is_tied and (names := self._stored_apart(dtype)):
            _log.warning("%s holds different values for %s and %s, so the two are not tied.", self.source.name, *names)
            untie(self.config)
            if names := self._stored_apart(dtype):
                problem = f"holds different values for {names[0]} and {names[1]}, which its class always ties."
                raise self.source.error(f"{problem} Remove one of them from its files.")

    def load(self, deepspeed_config: Json | None, dtype: torch.dtype) -> Any:
        """The model with its weights and no adapter. Each rank reads its share of them.

        With no DeepSpeed configuration, the weights are fetched and checked, but the model stays on the meta device,
        and has no rows for the new tokens yet.
        """
        source, config = self.source, self.config
        source.fetch_weights()
        self._untie_if_stored_apart(dtype)
        source.barrier()
        if self._rows != self._stored_rows:
            config = copy.deepcopy(config)
            config.get_text_config().vocab_size = self._stored_rows
        packers = self.quantizer.converters if self.quantizer else None
        model = load_streamed(self.family, source, config, deepspeed_config, dtype, packers)
        use_packed_weights(model)
        if deepspeed_config:
            self.resize(model, Weights())
        prepare_model(model)
        return model
