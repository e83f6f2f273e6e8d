"""`model.quantization`: which of a model's weights are held in NF4."""

from functools import partial
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from transformers.pytorch_utils import Conv1D

from dpojob_api.spec.spec import Lora
from dpojob_trainer.distributed.torch_patches import parameter_dict
from dpojob_trainer.model.layout import Layout
from dpojob_trainer.model.lora_targets import TargetChoice
from dpojob_trainer.model.nf4 import Kernel, Packing, kernel_for, only_allocates
from dpojob_trainer.model.nf4_layers import use_packed_weights
from dpojob_trainer.model.saved_adapter import SavedAdapter
from dpojob_trainer.model.streaming import Convert
from dpojob_trainer.zero.weights import Weights


class Quantizer:
    """The language model's linear layers and experts, but for the head, the routers and whatever trains in full."""

    def __init__(self, lora: Lora, adapter: SavedAdapter | None = None) -> None:
        self._lora = lora
        self._saved = adapter.modules_to_save if adapter else lora.modules_to_save

    def _packings(self, model: Any, dtype: torch.dtype, kernel: Kernel) -> dict[torch.Tensor, Packing]:
        """For a model with no adapter yet, on the meta device."""
        layout = Layout.of(model)
        saved = tuple(f"{name}." for name in layout.modules if layout.answers_to(name) & set(self._saved))
        chosen = {name for name in TargetChoice(layout, self._lora).matrices() if not name.startswith(saved)}
        named = dict(model.named_parameters(remove_duplicate=False))
        # A weight that is tied to one that stays dense stays too, as does one that the family wants in fp32.
        stays = {weight for name, weight in named.items() if name not in chosen or weight.dtype != dtype}
        columns = {module.weight for module in model.modules() if isinstance(module, Conv1D)}
        return {
            weight: Packing(weight.shape, dtype, kernel, weight in columns)
            for weight in named.values()
            if weight not in stays and weight.numel()
        }

    def converters(self, model: Any, dtype: torch.dtype) -> dict[torch.Tensor, Convert]:
        """What packs each weight as it loads."""
        packings = self._packings(model, dtype, kernel_for(get_accelerator().current_device_name(), dtype))
        return {weight: packing.pack_in_shares for weight, packing in packings.items()}

    def pack_on_meta(self, model: Any, dtype: torch.dtype) -> None:
        """Gives a model with no weights the sizes and the code of a quantized one."""
        packed = {
            weight: packing.parameter(torch.empty(packing.size, dtype=torch.uint8, device="meta"))
            for weight, packing in self._packings(model, dtype, only_allocates).items()
        }
        for table in map(parameter_dict, model.modules()):
            table.update({name: packed[weight] for name, weight in table.items() if weight in packed})
        use_packed_weights(model)

    def round_on_disk(self, model: Any, dtype: torch.dtype, weights: Weights) -> None:
        """Makes the weights of a model that stays in its files read as they would after quantizing."""
        for weight, packing in self._packings(model, dtype, kernel_for("cpu", dtype)).items():
            weights.replace(weight, partial(_rounded, weight, packing))


def _rounded(weight: torch.Tensor, packing: Packing, weights: Weights) -> torch.Tensor:
    return packing.unpack(packing.pack(weights.whole(weight), "cpu")).contiguous()
