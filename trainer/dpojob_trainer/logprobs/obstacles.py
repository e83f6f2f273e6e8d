"""What keeps a model from packed rows, or from sharing them between ranks, as far as shows without its weights."""

from collections.abc import Sequence
from typing import Any

import torch

from dpojob_api.status.failures import Reason
from dpojob_trainer.distributed.torch_patches import FakeTensorMode
from dpojob_trainer.kernels import attention
from dpojob_trainer.kernels.attention.layout import PackedLayout
from dpojob_trainer.logprobs.rope import can_share_a_pass
from dpojob_trainer.model.loader import ModelLoader
from dpojob_trainer.model.transformers_patches import AttentionSwitch

WITHOUT_SHARING = "Remove training.sequenceParallel. training.offloadActivations also makes room for long pairs."


def known_obstacle(model: Any) -> str | None:
    """A reason why the model cannot take packed rows, of those that a short probe would miss or could not run."""
    config = model.config.get_text_config()
    if model.is_remote_code() or not model.is_backend_compatible():
        return "the model's attention cannot be replaced"
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"the model has layers of type {', '.join(sorted(others))}"
    if type(model.get_output_embeddings()) is not torch.nn.Linear:
        return "the output head is not a plain linear layer"
    return None


def _sharing_obstacle(model: Any) -> str | None:
    if not can_share_a_pass(model, 2**31):
        # Each rank would scale it for the highest of its own positions.
        return "each layer scales its rotary embedding by the length"
    return known_obstacle(model)


def _refused_by_attention(model: Any) -> str | None:
    """What packed attention has against a model on the meta device, in as much of a pass as runs without values."""
    AttentionSwitch(model).use(attention.NAME)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            ids = torch.zeros(1, 2, dtype=torch.long, device="meta")
            model.base_model(input_ids=ids, position_ids=ids, use_cache=False, pair_layout=PackedLayout.of([(0, 2)]))
    except Exception as error:  # Any other error says nothing about the real model. The start-up probe tries that.
        return str(error) if isinstance(error, attention.Unsupported) else None
    return None


def _heads(model: Any) -> int:
    return getattr(model.config.get_text_config(), "num_attention_heads", None) or 1


def sharing_sizes(model: Any) -> list[int]:
    """The values of training.sequenceParallel that the model can take, from 1 up."""
    heads = 1 if _sharing_obstacle(model) else _heads(model)
    return [size for size in range(1, heads + 1) if heads % size == 0]


def one_of(sizes: Sequence[int]) -> str:
    *others, last = map(str, sizes)
    return f"{', '.join(others)} or {last}" if others else last


def check_rows_can_be_shared(loader: ModelLoader) -> None:
    """Refuses a training.sequenceParallel that the model cannot take, and names those that it can."""
    if (size := loader.spec.training.ranks_for_a_row) == 1:
        return
    model = loader.build_meta(torch.float32)
    if obstacle := _sharing_obstacle(model) or _refused_by_attention(model):
        message = f"cannot share a row between ranks, because {obstacle}. {WITHOUT_SHARING}"
        raise loader.source.error(message, Reason.BAD_SPEC)
    if size not in (sizes := sharing_sizes(model)):
        ranks = loader.spec.workers.ranks
        here = [size for size in sizes if ranks % size == 0]
        others = [size for size in sizes if size not in here]
        more = f" On a multiple of that many ranks, {one_of(others)} would work too." if others else ""
        message = f"has {_heads(model)} attention heads, which {size} ranks cannot share evenly."
        remedy = f"On {ranks} ranks, set training.sequenceParallel to {one_of(here)}.{more}"
        raise loader.source.error(f"{message} {remedy}", Reason.BAD_SPEC)
