"""Whether the `model/` and `adapter/` of a finished run are still whole. Users may edit any file but the weights."""

import json
import re
from collections.abc import Iterator

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.identity import Export, Run
from dpojob_trainer.storage.folder import Folder, crc32

# Nothing loads an export without this file, so it is written last.
EXPORT_MARKERS = {"model": "config.json", "adapter": "adapter_config.json"}
_CARD, INDEX = "README.md", "model.safetensors.index.json"


def holds_weights(name: str) -> bool:
    return name == INDEX or bool(re.fullmatch(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors", name))


def _is_cut_short(folder: Folder, name: str) -> bool:
    """Whether the file is truncated, as far as its own format tells."""
    try:
        if not name.endswith(".safetensors"):
            return not (content := folder.read(name)) or (name.endswith(".json") and json.loads(content) is None)
        size = sum(map(len, folder.chunks(name)))
        if size < 8 or size < (start := 8 + int.from_bytes(folder.read(name, range(8)), "little")):
            return True
        header = json.loads(folder.read(name, range(8, start)))
        return bool(size != start + max(entry.get("data_offsets", [0, 0])[1] for entry in header.values()))
    except ValueError:
        return True


def _expected(folder: Folder, export: Export) -> dict[str, int | None]:
    """The files of a part, with their checksums where the run has recorded them."""
    prefix = f"{folder.name}/"
    if recorded := {
        path.removeprefix(prefix): checksum for path, checksum in export.checksums.items() if path.startswith(prefix)
    }:
        return dict(recorded)
    weights = ["adapter_model.safetensors" if folder.name == "adapter" else "model.safetensors"]
    if folder.has(INDEX):
        is_cut = _is_cut_short(folder, INDEX)
        weights = [INDEX] if is_cut else json.loads(folder.read(INDEX))["weight_map"].values()
    return dict.fromkeys((EXPORT_MARKERS[folder.name], "tokenizer_config.json", _CARD, *weights))


def _damage(folder: Folder, export: Export) -> Iterator[str]:
    present = set(folder.names())
    for name, checksum in sorted(_expected(folder, export).items()):
        if name == _CARD:
            continue
        if name not in present:
            yield f"{folder.name}/{name} is missing"
        elif holds_weights(name) and checksum is not None:
            if crc32(folder.chunks(name)) != checksum:
                yield f"{folder.name}/{name} is cut short or changed"
        # A file of the source's may have been empty or broken all along.
        elif _is_cut_short(folder, name) and (checksum is None or crc32(folder.chunks(name)) != checksum):
            yield f"{folder.name}/{name} is cut short"


def why_export_again(job: JobConfig, run: Run) -> str | None:
    """Why a finished run must be exported again. None if its export is whole, and is what the job asks for."""
    assert run.export
    if run.export.dtype != job.spec.output.dtype:
        return f"output.dtype was {run.export.dtype}, and is now {job.spec.output.dtype}"
    if run.held_out and run.export.held_out != run.held_out:
        return "data.eval has changed"
    recorded = {path.partition("/")[0] for path in run.export.checksums}
    if recorded and (lacking := [part for part in job.resolved.exports if part not in recorded]):
        return f"the last export had no {lacking[0]}/"
    parts = (claim.destination(job) / part for part in job.resolved.exports)
    return next((damage for folder in parts for damage in _damage(folder, run.export)), None)


def keep_edits(job: JobConfig, export: Export) -> list[str]:
    """Copies each file that was edited since the last export, for the next one replaces it. Returns the copies."""
    copies = []
    for part in job.resolved.exports:
        folder = claim.destination(job) / part
        for name, checksum in _expected(folder, export).items():
            if holds_weights(name) or not folder.has(name) or _is_cut_short(folder, name):
                continue
            if crc32([content := folder.read(name)]) != checksum:
                copy = f"{name}.{crc32([content]):08x}.old"
                folder.write(copy, content, durable=True)
                copies.append(f"{part}/{copy}")
    return copies
