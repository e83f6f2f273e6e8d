"""The steps that loading any model shares."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.utils import set_z3_leaf_module
from trl.trainer.utils import add_fused_lm_head, disable_dropout_in_model

from dpojob_api.status.failures import Reason
from dpojob_trainer.data.dataset import Dataset
from dpojob_trainer.model.source import Source
from dpojob_trainer.model.tokenizer import NEEDED_FILES, open_tokenizer
from dpojob_trainer.runtime.diagnosis import diagnose
from dpojob_trainer.runtime.outages import in_brief
from dpojob_trainer.runtime.retryable import is_temporary

_log = logging.getLogger(__name__)


@contextmanager
def loading(source: Source, what: str) -> Iterator[None]:
    """Reports an unexplained error as the source's: it has `what` that cannot be loaded."""
    try:
        yield
    except Exception as error:
        if diagnose(error).reason != Reason.CRASHED:
            raise
        # A model's own code may be in another repository, or download more.
        if is_temporary(error):
            problem = f"has {what} for which something is out of reach ({in_brief(error)}). Check the network."
            raise source.error(problem, Reason.DOWNLOAD_FAILED) from error
        if "trust_remote_code" in str(error):
            raise source.error("brings its own code. To run it, set model.trustRemoteCode: true.") from error
        raise source.error(f"has {what} that cannot be loaded: {' '.join(str(error).split())[:600]}") from error


def load_tokenizer(source: Source, config: Any, *, generates: bool = True) -> Any:
    """The source's tokenizer. A model that `generates` needs an end-of-sequence token."""
    with loading(source, "a tokenizer"):
        tokenizer = open_tokenizer(source.folder, config, trusted=source.trusted)
    # With no tokenizer files, transformers makes an empty tokenizer of the model's class.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise source.error(f"has no tokenizer with a vocabulary. {NEEDED_FILES}")
    if generates and tokenizer.eos_token is None:
        raise source.error("has no tokenizer with an end-of-sequence token. Set eos_token in tokenizer_config.json.")
    return tokenizer


def check_tokens(source: Source, config: Any, data: Dataset[Any]) -> None:
    """Refuses data with a token or a position beyond the model's tables.

    On a GPU, that would be an assertion that names nothing.
    """
    text, highest, longest = config.get_text_config(), data.highest_token, data.longest
    if highest >= getattr(text, "vocab_size", highest + 1):
        remedy = "Save the model, or the adapter that added the token, with its resized embeddings."
        raise source.error(f"has {text.vocab_size:,} embeddings, and the tokenizer gives token {highest:,}. {remedy}")
    limit = getattr(text, "max_position_embeddings", None)
    if limit and longest > limit:
        message = f"has {limit} positions, and the longest pair has {longest} tokens."
        # Rotary positions go on past the limit; a learned table does not.
        if not getattr(text, "rope_parameters", None):
            raise source.error(f"{message} Set data.maxLength to {limit} or less.", Reason.BAD_SPEC)
        _log.warning("%s", source.error(message))


def _as_in_inference(module: torch.nn.Module, _inputs: Any) -> None:
    module.training = False


def _turn_dropout_off(model: Any) -> None:
    """Makes a pass in training compute what one in inference does: with no dropout, and no noise in routers."""
    disable_dropout_in_model(model)
    decoder = model.get_decoder() if model.config.get_text_config() is not model.config else None
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if ("dropout" in name or name.endswith("layerdrop")) and isinstance(value, float):
                setattr(module, name, 0.0)
        # What joins the towers to the decoder may insist, in training, on being told where the images are.
        joins_towers = module is not model and decoder in module.children()
        if joins_towers or any("jitter" in name and value for name, value in vars(module).items()):
            module.register_forward_pre_hook(_as_in_inference)


def untie(config: Any) -> None:
    for section in (config, config.get_text_config()):
        section.tie_word_embeddings = False


def finish_loading(model: Any, source: Source, sharding: Any) -> None:
    """What follows the last weight. `sharding` is the model's `HfDeepSpeedConfig`, which lives as long as it does."""
    source.barrier()
    model._dpojob_sharding = sharding
    for block in model.modules():
        # Ranks route to different experts, and would wait for each other's gathers for ever.
        if isinstance(getattr(block, "experts", None), torch.nn.ModuleList | torch.nn.ModuleDict):
            set_z3_leaf_module(block, True)
    _turn_dropout_off(model)


def prepare_model(model: Any) -> None:
    """Makes a causal language model compute as it does in training. The memory estimate traces the same."""
    _turn_dropout_off(model)
    add_fused_lm_head(model)
