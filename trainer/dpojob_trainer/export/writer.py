"""All ranks write an export's weights together, each its share of the bytes, and read that share back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import zip_longest

import torch

from dpojob_trainer.destination.stretches import Stretches, pieces_of
from dpojob_trainer.export.rounds import Round, Writers, plan_rounds, room_of_pods
from dpojob_trainer.export.tensorfiles import TensorFile
from dpojob_trainer.runtime.host_memory import free_memory
from dpojob_trainer.runtime.ranks import Ranks
from dpojob_trainer.storage.folder import crc32, crc32_of_both


def _shortened(writers: Writers, grain: int) -> Writers:
    """The same writers, of a file that has only the start of each one's stretch."""
    return {
        rank: range(number * grain, number * grain + min(len(span), grain))
        for number, (rank, span) in enumerate(writers.items())
    }


class WeightWriter:
    """Writes safetensors files to a draft. Every method is collective."""

    def __init__(self, stretches: Stretches, ranks: Ranks) -> None:
        self._stretches, self._ranks = stretches, ranks

    @contextmanager
    def _then_waiting(self) -> Iterator[None]:
        """A rank that fails removes the draft. It waits first, or another would fail of that and hide the cause."""
        try:
            yield
        finally:
            self._ranks.barrier()

    def _content(self, files: list[TensorFile], own: TensorFile | None, span: range) -> memoryview:
        """Gathers the tensors of the files, and returns that span of this rank's own.

        The files take turns, so that their writers merge, round and copy at the same time.
        """
        content = torch.empty(len(span), dtype=torch.uint8, device="cpu")
        if own:
            own.put_header(content, span)
        for turn in zip_longest(*(file.groups for file in files)):
            finish = None
            for file, group in zip(files, turn, strict=True):
                if group and file is own and own.overlaps(group, span):
                    finish = partial(own.put, content, span, group, group.gather())
                elif group:
                    group.take_part()
            if finish:
                finish()
        return content.numpy().data

    def _write(self, name: str | None, writers: Writers, content: memoryview) -> None:
        """Writes this rank's stretch of the file `name`, and reads it back. A rank that has no file only waits."""
        ranks, stretches = self._ranks, self._stretches
        first, start = next(iter(writers), 0), writers[ranks.rank].start if name else 0
        with ExitStack() as stack:
            leads = name and len(writers) > 1 and ranks.rank == first
            with self._then_waiting():
                shared_as = stack.enter_context(stretches.sharing(name)) if name and leads else None
            shared_as = ranks.all_gather(shared_as)[first]
            with self._then_waiting():
                receipts = stretches.write(name, start, content, shared_as) if name else []
            by_rank = ranks.all_gather(receipts)
            if name and leads:
                stretches.complete(name, shared_as, [receipt for rank in writers for receipt in by_rank[rank]])
        ranks.barrier()
        with self._then_waiting():
            if name:
                stretches.verify(name, start, content)

    def _run(self, files: dict[str, TensorFile], writers: Round, *, sample: bool) -> dict[str, int]:
        rank = self._ranks.rank
        name = next((name for name in writers if rank in writers[name]), None)
        own, span = (files[name], writers[name][rank]) if name else (None, range(0))
        content = self._content([files[name] for name in writers], own, span)
        if sample:
            content = content[: self._stretches.grain]
            writers = {name: _shortened(writers[name], self._stretches.grain) for name in writers}
        self._write(name, writers[name] if name else {}, content)
        by_rank, checksums = self._ranks.all_gather(crc32(pieces_of(content))), dict.fromkeys(writers, 0)
        for name in writers:
            for writer, span in writers[name].items():
                checksums[name] = crc32_of_both(checksums[name], by_rank[writer], len(span))
        return checksums

    def write(self, files: dict[str, TensorFile], *, sample: bool) -> dict[str, int]:
        """Returns the files' checksums. For a `sample`, each rank makes all its stretch and writes only the start."""
        sizes, stretches = {name: file.size for name, file in files.items()}, self._stretches
        pods = self._ranks.all_gather(self._ranks.node)
        room = room_of_pods(pods, self._ranks.all_gather(free_memory()))
        needs = {name: file.host_bytes for name, file in files.items()}
        checksums: dict[str, int] = {}
        for writers in plan_rounds(sizes, needs, pods, room, stretches.grain, pods_can_share=stretches.pods_can_share):
            checksums |= self._run(files, writers, sample=sample)
        return checksums
