"""The tensors that the export takes from the source's files, which may have changed since the model was loaded."""

from collections import Counter

import torch

from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.export.tensorfiles import Digests, Tensors, digests, is_finite
from dpojob_trainer.model.source import Source
from dpojob_trainer.model.stored import StoredWeights
from dpojob_trainer.runtime.diagnosis import diagnose


class SourceTensors:
    """Reads the source's tensors for an export in `dtype`. Making one reads only the files' headers.

    Reading is collective: each rank reads its share of a tensor, and gathers the rest.
    """

    def __init__(self, source: Source, loaded_as: torch.dtype, dtype: torch.dtype) -> None:
        self._source, self._dtype, self._stored = source, dtype, StoredWeights(source.folder, loaded_as)
        self.headers = self._stored.headers
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self.headers.values():
            sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
        self._usual = max(sizes, key=sizes.__getitem__, default=dtype)
        self._remembered: Digests = {}
        self._carried_as: dict[str, torch.dtype] = {}

    def exported_dtype(self, stored: torch.Tensor) -> torch.dtype:
        """The export's type, unless the tensor is no ordinary weight, or is stored wider than the others on purpose."""
        is_ordinary = stored.is_floating_point() and 1 < stored.dtype.itemsize <= self._usual.itemsize
        return self._dtype if is_ordinary else stored.dtype

    def exported_bytes(self, name: str) -> int:
        return self.headers[name].numel() * self.exported_dtype(self.headers[name]).itemsize

    def _changed(self, name: str) -> JobError:
        return self._source.error(
            f"has changed or gone since the job loaded it, and the export takes {name} from there. Put it back as it "
            "was, if it is a folder, and run the job again. It trains no step again."
        )

    def read(self, name: str) -> torch.Tensor:
        """A copy of the tensor, as it is stored."""
        try:
            return self._stored.read(name).clone(memory_format=torch.contiguous_format)
        except Exception as error:
            if diagnose(error).reason != Reason.CRASHED:
                raise
            raise self._changed(name) from error
        finally:
            self._stored.raw.unmap()

    def close(self) -> None:
        """Lets go of the files. The next read finds them as they are by then."""
        self._stored.raw.close()

    def carried_header(self, name: str) -> torch.Tensor:
        """What `carried` will give, on the meta device.

        The first call reads the tensor and notes its checksum, so that `carried` gives these values or fails.
        """
        if name not in self._remembered:
            self._remembered |= digests({name: (tensor := self.read(name))})
            # Such as a mask's -1e9, which fp16 cannot hold.
            fits = is_finite(tensor.to(dtype := self.exported_dtype(tensor)))
            self._carried_as[name] = dtype if fits else tensor.dtype
        return self.headers[name].to(self._carried_as[name])

    def carried(self, name: str, stored: torch.Tensor) -> Tensors:
        """The tensor as the export holds it, given what `read` gave. It is not collective."""
        if digests({name: stored})[name] != self._remembered[name]:
            raise self._changed(name)
        return {name: stored.to(self._carried_as[name])}
