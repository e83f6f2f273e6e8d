"""Safetensors files whose layout is known before their values, so that a rank can make any stretch of one."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

from dpojob_api.schema import Json
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.model.raw_weights import DTYPES, as_bytes

Tensors = dict[str, torch.Tensor]
Digests = dict[str, tuple[torch.Size, torch.dtype, int]]

# A file ends with the first layer that takes it past this size.
FILE_BYTES = 64 * 2**20
_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel() or tensor.dtype.itemsize == 1:
        return True
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def check_finite(name: str, weight: torch.Tensor) -> None:
    if is_finite(weight):
        return
    if weight.dtype == torch.float16:
        message = f"{name} is too large for fp16. Set output.dtype to bf16 or fp32, and run the job again."
        raise JobError(Reason.BAD_EXPORT, message)
    raise JobError(Reason.NON_FINITE_LOSS, f"{name} is not finite in the export. Lower training.learningRate.")


def digests(tensors: Tensors) -> Digests:
    return {name: (part.shape, part.dtype, zlib.crc32(as_bytes(part).numpy().data)) for name, part in tensors.items()}


def compare(place: str, trained: Digests, found: Digests) -> None:
    if wrong := sorted(name for name in trained.keys() | found.keys() if trained.get(name) != found.get(name)):
        raise RuntimeError(f"{place} does not read back as the trained weights: {', '.join(wrong[:3])}")


@dataclass(frozen=True)
class Group:
    """Tensors of a file that are made together. Mostly it is one."""

    headers: Tensors
    """On the meta device."""
    gather: Callable[[], Callable[[], Tensors]]
    """For a rank that writes the tensors. It is collective, and what it returns is not."""
    take_part: Callable[[], object]
    """What the other ranks call meanwhile. It makes the same collectives, and keeps nothing."""
    is_converted: bool = False
    """Whether the model has them in another layout, as it has fused experts."""

    @property
    def host_bytes(self) -> int:
        """What making them takes. Converting them, and back again as a check, makes two more copies."""
        return sum(header.nbytes for header in self.headers.values()) * (3 if self.is_converted else 1)


class TensorFile:
    """The layout of a safetensors file. The library itself writes only whole files, from one process."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        self.headers = {name: header for group in groups for name, header in group.headers.items()}
        table: Json = {"__metadata__": {"format": "pt"}}
        end = 0
        # The widest types come first, so that every tensor is aligned.
        for name, header in sorted(self.headers.items(), key=lambda item: (-item[1].itemsize, item[0])):
            offsets = [end, end := end + header.nbytes]
            table[name] = {"dtype": _TYPE_NAMES[header.dtype], "shape": list(header.shape), "data_offsets": offsets}
        text = json.dumps(table, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        self._header = bytearray(len(text).to_bytes(8, "little") + text)
        self._starts = {name: len(self._header) + table[name]["data_offsets"][0] for name in self.headers}
        self.size = len(self._header) + end
        self.host_bytes = self.size + max((group.host_bytes for group in groups), default=0)
        """The most host memory that a writer takes: the file, and the group that it is making."""

    def overlaps(self, group: Group, span: range) -> bool:
        return any(
            self._starts[name] < span.stop and self._starts[name] + header.nbytes > span.start
            for name, header in group.headers.items()
        )

    def put_header(self, content: torch.Tensor, span: range) -> None:
        """Copies into `content`, which is that span of the file, what it holds of the header."""
        _copy(content, span, torch.frombuffer(self._header, dtype=torch.uint8), 0)

    def put(self, content: torch.Tensor, span: range, group: Group, make: Callable[[], Tensors]) -> None:
        """The same for a group's tensors."""
        tensors = make()
        for name, header in group.headers.items():
            if (tensors[name].shape, tensors[name].dtype) != (header.shape, header.dtype):
                raise RuntimeError(f"{name} does not have the shape and type that the export had planned for it")
            _copy(content, span, as_bytes(tensors[name]), self._starts[name])


def _copy(content: torch.Tensor, span: range, values: torch.Tensor, place: int) -> None:
    start, stop = max(span.start, place), min(span.stop, place + len(values))
    if start < stop:
        content[start - span.start : stop - span.start].copy_(values[start - place : stop - place])


def model_files(layers: list[list[Group]]) -> dict[str, TensorFile]:
    """A model's files of weights, by their names. They are numbered if there are several."""
    files: list[list[Group]] = []
    size = FILE_BYTES
    for layer in layers:
        if size >= FILE_BYTES:
            files.append([])
            size = 0
        files[-1] += layer
        size += sum(header.nbytes for group in layer for header in group.headers.values())
    count = len(files)
    return {
        f"model{f'-{number:05}-of-{count:05}' * (count > 1)}.safetensors": TensorFile(groups)
        for number, groups in enumerate(files, 1)
    }


def index_of(files: dict[str, TensorFile]) -> bytes:
    """The content of `model.safetensors.index.json`."""
    places = {tensor: name for name, file in files.items() for tensor in file.headers}
    size = sum(header.nbytes for file in files.values() for header in file.headers.values())
    index = {"metadata": {"total_size": size}, "weight_map": places}
    return (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()
