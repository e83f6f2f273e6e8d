"""Reads, tokenizes, counts and splits a run's data, a batch at a time, into a folder."""

from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpojob_api.schema import Record
from dpojob_api.spec.spec import Spec
from dpojob_api.status.failures import JobError, Reason
from dpojob_api.status.status import DataCounts, SourceCounts
from dpojob_trainer.data.chat.renderer import clock_stopped_at, reads_the_clock, source_of
from dpojob_trainer.data.conditions import Conditions
from dpojob_trainer.data.errors import Drop, bad_data
from dpojob_trainer.data.example import Kind
from dpojob_trainer.data.originals import ORIGINALS, OriginalWriter, index_of
from dpojob_trainer.data.reader import kind_for
from dpojob_trainer.data.records import RECORDS
from dpojob_trainer.data.sources.origin import Origin
from dpojob_trainer.data.traits import as_table, write_traits
from dpojob_trainer.data.writer import RecordWriter
from dpojob_trainer.storage.digest import file_digest

SUMMARY = "summary.json"


class Summary(Record):
    """What preparing the data found. It is stored beside the records."""

    kind: Kind
    counts: DataCounts
    longest: int
    room: int
    """The most tokens that a sequence may have, by `max_length` and the model's context."""
    highest_token: int
    digest: str
    """A hash of the records and of which ones are held out. Checkpoints store it."""
    train_digest: str
    """The start of `digest`, which covers the records and which ones train."""
    layouts: dict[str, int]
    """How many rows have each dataset format."""
    files: list[str]
    lengths: dict[int, int]
    """How many rows have each length, before truncation."""
    cut: dict[str, int]
    """How many rows lose some of their prompt or of an answer, and how many tokens they lose."""
    warnings: list[str]
    notes: list[str]
    """What was done to suit the chat template."""
    unused_columns: list[str]
    max_length: int
    """`data.maxLength`, or its default for this model."""
    is_dated: bool
    """Whether any row went through a template that can print the date."""


class _Written(NamedTuple):
    """What came of one source."""

    origin: Origin
    bounds: NDArray[np.int64]
    rows: int
    dropped: Counter[str]


def prompt_room(spec: Spec, max_length: int) -> int:
    """The most tokens in a prompt of an online run."""
    assert spec.online
    return min(max_length - spec.online.max_new_tokens, spec.data.max_prompt_length or max_length)


def _check_settings(spec: Spec, tokenizer: Any, max_length: int) -> None:
    """Refuses settings that cannot work with this model."""
    if spec.online and spec.online.max_new_tokens >= max_length:
        message = f"online.maxNewTokens leaves no room for a prompt in the model's context of {max_length} tokens."
        raise JobError(Reason.BAD_SPEC, f"{message} Lower it.")
    if kind_for(spec) == Kind.PAIR and any(columns.completion for columns in spec.data.columns_in_use()):
        message = f"columns.completion names one answer, and {spec.loss.name} compares two. Set loss.type to sft or"
        raise JobError(Reason.BAD_SPEC, f"{message} kto, or name the columns as chosen and rejected.")
    source = source_of(tokenizer)
    if unread := [name for name in spec.data.chat_template_kwargs or () if name not in source]:
        message = f"data.chatTemplateKwargs: the chat template has no variable {unread[0]!r}. Remove it."
        raise JobError(Reason.BAD_SPEC, message)


def _split(spec: Spec, writer: RecordWriter, written: list[_Written]) -> list[NDArray[np.intp]]:
    """The numbers of the training records, of the held-out ones, and of those that are neither."""
    fraction = spec.data.eval_fraction
    origins, sizes = [each.origin for each in written], [len(each.bounds) for each in written]
    is_held = (
        writer.keys.held_out(fraction, sizes) if fraction else np.repeat([each.is_eval for each in origins], sizes)
    )
    train, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    if not len(train):
        raise bad_data(origins[0].source, "all rows have one prompt, so data.evalFraction cannot split them.")
    is_trained = writer.keys.also_trained(is_held) if len(held) else np.zeros(0, np.bool_)
    if is_trained.any():
        # A run from an earlier release was not refused for this, and must be able to go on.
        if is_trained.all() and not writer.conditions.by_earlier_rules:
            remedy = "Raise data.maxLength." if fraction else "Give it other prompts, or use data.evalFraction instead."
            raise bad_data(origins[-1].source, f"every held-out row has a prompt that also trains. {remedy}")
        writer.tally.dropped[Drop.ALSO_TRAINED.value] += int(is_trained.sum())
    return [train, held[~is_trained], held[is_trained]]


def _source_counts(spec: Spec, written: list[_Written], splits: list[NDArray[Any]]) -> list[SourceCounts] | None:
    """The counts of each source of a mix. `splits` has the traits of the records that `_split` gives."""
    counts = []
    for number, (file, source) in enumerate(zip(spec.data.mix or (), written, strict=False)):
        train, held, neither = (int((traits["mix"] == number).sum()) for traits in splits)
        if not train:
            raise bad_data(file.source, "data.evalFraction holds out all its prompts. Add rows, or use data.eval.")
        dropped = source.dropped + Counter({Drop.ALSO_TRAINED.value: neither})
        per_epoch = max(1, round(train * (file.weight or 1)))
        counts.append(SourceCounts(rows=source.rows, train=train, per_epoch=per_epoch, eval=held, dropped=dropped))
    return counts or None


def _balance_of_labels(spec: Spec, traits: NDArray[Any], counts: DataCounts) -> list[str]:
    """A warning if one label outweighs the other. The range is that of KTO's paper, widened by a third."""
    times = np.array([each.per_epoch / each.train for each in counts.sources])[traits["mix"]] if counts.sources else 1
    good, bad = (float((traits["weight"] * times)[traits["is_desirable"] == label].sum()) for label in (True, False))
    if not (good and bad):
        return [
            f"Every answer is labelled {'good' if good else 'bad'}, and kto learns best from both. Check the labels."
        ]
    for_good, for_bad = spec.loss.desirable_weight or 1, spec.loss.undesirable_weight or 1
    if 3 / 4 <= (ratio := for_good * good / (for_bad * bad)) <= 16 / 9:
        return []
    return [
        f"The good answers weigh {ratio:.2g} times as much as the bad ones, and kto does best at 1 to 1.33. "
        f"Set loss.desirableWeight to {for_good * 1.15 / ratio:.2g}."
    ]


def _write(writer: RecordWriter, origin: Origin) -> _Written:
    rows, dropped = writer.tally.rows, writer.tally.dropped.copy()
    return _Written(origin, writer.write(origin), writer.tally.rows - rows, writer.tally.dropped - dropped)


def prepare(spec: Spec, tokenizer: Any, conditions: Conditions, origins: list[Origin], folder: Path) -> None:
    """Fills the folder. `origins` are those of the sources to train on and, if there is one, of `data.eval`."""
    held_spec, max_length = spec.data.eval, conditions.max_length(spec.data)
    if held_spec and not held_spec.split and held_spec.source not in origins[-1].files and origins[-1] in origins[:-1]:
        raise bad_data(held_spec.source, "data.eval would read the files of data.train. Use data.evalFraction instead.")
    _check_settings(spec, tokenizer, max_length)
    with (
        (folder / RECORDS).open("wb") as file,
        (folder / ORIGINALS).open("wb") as originals,
        clock_stopped_at(conditions.now or datetime.now()),
    ):
        writer = RecordWriter(spec, tokenizer, conditions, file, OriginalWriter(originals))
        written = [_write(writer, origin) for origin in origins]
    bounds, tally, traits = np.concatenate([each.bounds for each in written]), writer.tally, as_table(writer.traits)
    train, held, neither = _split(spec, writer, written)
    for name, numbers in (("train", train), ("eval", held)):
        write_traits(folder, name, traits[numbers])
        (folder / name).write_bytes(bounds[numbers].ravel().data)
        (folder / index_of(name)).write_bytes(writer.originals.bounds()[numbers].ravel().data)
    is_truncated = np.frombuffer(writer.is_truncated, np.bool_)
    truncated = int(is_truncated[train].sum() + is_truncated[held].sum())
    digests = [file_digest(folder / name) for name in (RECORDS, "train", "eval")]
    sources = _source_counts(spec, written, [traits[numbers] for numbers in (train, held, neither)])
    counts = DataCounts(
        rows=tally.rows, train=len(train), eval=len(held), truncated=truncated, dropped=tally.dropped, sources=sources
    )
    assert tally.kind
    if tally.kind == Kind.LABELLED:
        tally.warnings += _balance_of_labels(spec, traits[train], counts)
    summary = Summary(
        kind=tally.kind,
        counts=counts,
        longest=writer.longest,
        room=min(max_length, conditions.context or max_length),
        highest_token=writer.highest,
        digest="".join(digests),
        train_digest="".join(digests[:2]),
        layouts=tally.layouts,
        files=[name for origin in origins for name in origin.files],
        lengths=writer.lengths,
        cut=writer.cut,
        warnings=tally.warnings,
        notes=sorted(writer.encoder.notes),
        unused_columns=tally.unused_columns,
        max_length=max_length,
        is_dated=tally.has_conversations and reads_the_clock(tokenizer),
    )
    (folder / SUMMARY).write_text(summary.model_dump_json(), encoding="utf-8")
