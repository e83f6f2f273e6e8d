"""Tokenizes and truncates a source's rows into records, and keeps the statistics."""

import itertools
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from dpojob_api.spec.spec import Spec
from dpojob_trainer.data.chat.conversations import RewritesTurns
from dpojob_trainer.data.conditions import Conditions
from dpojob_trainer.data.earlier_rules import EarlierEncoder
from dpojob_trainer.data.encoder import Encoder
from dpojob_trainer.data.errors import Drop, DroppedRow, RowError, bad_data
from dpojob_trainer.data.example import Example, Kind
from dpojob_trainer.data.forest import Forest
from dpojob_trainer.data.formats.messages import Template
from dpojob_trainer.data.formats.turns import by_turn, has_several_turns
from dpojob_trainer.data.held_out import PromptKeys
from dpojob_trainer.data.judge_row import judged_prompt, prompt_to_evaluate
from dpojob_trainer.data.originals import OriginalWriter
from dpojob_trainer.data.reader import Entry, Reader, Tally
from dpojob_trainer.data.records import example_record, prompt_record
from dpojob_trainer.data.sources.origin import Origin
from dpojob_trainer.data.text_example import TextExample
from dpojob_trainer.data.traits import NONE, Traits
from dpojob_trainer.data.truncation import Limits, TooLong, Truncator
from dpojob_trainer.runtime import heartbeat

_MOST_LOST_TO_LENGTH = 0.1
_BY_TURN_NOTE = (
    "The chat template shows a turn otherwise once another follows, so each turn of the assistant is an example of its "
    "own, as it is served. The counts and globalBatchSize are of those."
)
_TOO_LONG_NOTE = (
    "In a conversation that is too long, each turn of the assistant is an example of its own, with as many of the "
    "earlier turns as fit. The counts and globalBatchSize are of those."
)
_REMEDIES = {
    Drop.NO_LABEL: "Check data.columns.label and labelValues.",
    Drop.ZERO_WEIGHT: "Check the weights.",
    Drop.FILTERED: "Widen data.filters.",
    Drop.NO_FILTER_VALUE: "Check the columns in data.filters.",
    Drop.IDENTICAL_ONCE_TRUNCATED: "Raise data.maxLength.",
    Drop.SCORE_GAP: "Lower data.minScoreGap.",
    Drop.CONTROL_TOKENS: "Their text holds the markers of a chat template. Remove those: the model's own are added.",
}


def _example(result: Example | Drop) -> Example:
    if isinstance(result, Drop):
        raise DroppedRow(result)
    return result


class RecordWriter:
    """Appends a record to the file for each usable row."""

    def __init__(
        self, spec: Spec, tokenizer: Any, conditions: Conditions, file: BinaryIO, originals: OriginalWriter
    ) -> None:
        self._spec, self._file, self.conditions, self.originals = spec, file, conditions, originals
        self._watcher = spec.evaluation_or_default.judge
        self._limits = limits = Limits.of(spec, conditions)
        earlier = conditions.by_earlier_rules
        self.encoder = (
            EarlierEncoder(tokenizer, limits.total)
            if earlier
            else Encoder(tokenizer, conditions.stop_ids, limits.total)
        )
        self._template = Template(tokenizer.chat_template, self.encoder.is_applied_to)
        self._truncator = Truncator(limits, tokenizer, self._encode_one, knows_turns=not earlier)
        self.tally, self.keys = Tally(), PromptKeys(conditions.split_seed, splits_by_tokens=earlier)
        self.lengths: Counter[int] = Counter()
        self.cut = {"prompts": 0, "answers": 0, "tokens": 0}
        self.is_truncated, self.traits = bytearray(), bytearray()
        self._goes_by_turn = False
        self._data, self._mix = spec.data, NONE
        """The settings of the source that is being written, and its place in `data.mix`."""
        self.longest = self.highest = self._needed = self._needed_by_a_prompt = 0

    def _encode(self, rows: list[TextExample]) -> list[Example | Drop]:
        heartbeat.tick("the data")
        return self.encoder.encode(rows)

    def _encode_one(self, row: TextExample) -> Example:
        return _example(self._encode([row])[0])

    def _count(self, entry: Entry, whole: Example, example: Example) -> None:
        tree = entry.root.number if entry.root else NONE
        self.traits += Traits(tree, entry.weight, self._mix, entry.example.is_desirable).packed()
        self.longest = max(self.longest, self._limits.length(example))
        self.highest = max(self.highest, *map(max, (example.prompt, *example.completions)))
        self.is_truncated.append(example is not whole)
        if example is not whole:
            prompt_cut, cut = len(whole.prompt) - len(example.prompt), whole.tokens - example.tokens
            self.cut["prompts"] += prompt_cut > 0
            self.cut["answers"] += cut > prompt_cut
            self.cut["tokens"] += cut
        if self._spec.data.eval_fraction or self._spec.data.eval:
            self.keys.add(entry.root.example if entry.root else entry.example, example)

    def _record(self, entry: Entry, whole: Example) -> bytes:
        if whole.completions[1:] and whole.chosen == whole.rejected:
            raise DroppedRow(Drop.IDENTICAL)
        self.lengths[whole.length] += 1
        try:
            example = self._truncator.fit(entry.example, whole)
        except TooLong as row:
            self._needed = max(self._needed, self._limits.length(row.shortest))
            self._needed_by_a_prompt = max(self._needed_by_a_prompt, len(row.shortest.prompt))
            raise
        if example.completions[1:] and example.chosen == example.rejected:
            raise DroppedRow(Drop.IDENTICAL_ONCE_TRUNCATED)
        self._count(entry, whole, example)
        return self._stored(entry, example)

    def _stored(self, entry: Entry, example: Example) -> bytes:
        """Writes the original, and returns the record."""
        data, online, row, text = self._data, self._spec.online, entry.row, entry.example
        if online and not self._watcher:
            self.originals.add(entry.number, None)
        else:
            self.originals.add(entry.number, prompt_to_evaluate(data, self._watcher, row, text, self._template))
        if online:
            return prompt_record(judged_prompt(data, online.judge, row, text, self._template, example.prompt))
        return example_record(example)

    def _can_go_by_turn(self, entry: Entry) -> bool:
        """Whether the entry's turns can be examples of their own. Only a loss that sums over tokens stays the same."""
        return self.tally.kind == Kind.ANSWER and has_several_turns(entry.example)

    def _by_turn(self, entry: Entry, forest: Forest) -> list[Entry]:
        root = entry.root or forest.new(entry.example)
        return [replace(entry, example=turn, root=root) for turn in by_turn(entry.example)]

    def _records(self, entries: list[Entry], forest: Forest) -> Iterator[bytes]:
        batch: list[Entry] = []
        for entry in entries:
            batch += self._by_turn(entry, forest) if self._goes_by_turn and self._can_go_by_turn(entry) else [entry]
        try:
            together = self._encode([entry.example for entry in batch]) if len(batch) > 1 else None
        except RowError:
            together = None  # Encoding the rows one at a time finds the line at fault.
        for number, entry in enumerate(batch):
            try:
                whole = _example(together[number]) if together else self._encode_one(entry.example)
                if whole.length > self._limits.total and not self._limits.may_cut and self._can_go_by_turn(entry):
                    self.encoder.notes.add(_TOO_LONG_NOTE)
                    yield from self._records(self._by_turn(entry, forest), forest)
                else:
                    yield self._record(entry, whole)
            except DroppedRow as drop:
                self.tally.dropped[drop.reason.value] += 1
            except RowError as error:
                if not (isinstance(error, RewritesTurns) and self._can_go_by_turn(entry)):
                    raise bad_data(entry.where, str(error)) from None
                self._goes_by_turn = True
                self.encoder.notes.add(_BY_TURN_NOTE)
                yield from self._records(batch[number:], forest)
                return

    def _too_many_too_long(self, lost: int, kept: int) -> str:
        limits, needed, context = self._limits, self._needed, self.conditions.context
        problem = f"{lost:,} of {lost + kept:,} rows are too long, even without their earlier turns."
        changes = [f"data.maxLength to {needed}"] * (needed > limits.total)
        if limits.prompt and self._needed_by_a_prompt > limits.prompt and (limits.may_cut or not changes):
            changes.append(f"data.maxPromptLength to {self._needed_by_a_prompt}")
        remedy = f"To keep them, set {' and '.join(changes)}"
        if context and needed > context:
            remedy += f", with a model whose context is that long: this one's is {context}"
        return f"{problem} {remedy}." + f" To cut them, set data.maxLength to {limits.total}." * (not limits.may_cut)

    def write(self, origin: Origin) -> NDArray[np.int64]:
        """Writes a source's records. Returns the start and the end of each in the file."""
        data = self._data = self._spec.data.for_file(origin.field)
        self._mix = list(data.files()).index(origin.field) if data.mix and not origin.is_eval else NONE
        most = data.max_samples
        ends, before = array("q", [self._file.tell()]), self.tally.dropped.copy()
        reader = Reader(
            self._spec, origin, self._template, self.tally, text_stays_plain=self.conditions.by_earlier_rules
        )

        def room() -> int | None:
            return most and most - (len(ends) - 1)

        with closing(reader.batches(room)) as batches:
            for batch in batches:
                # A conversation that goes by turn gives more records than the reader has counted.
                for record in itertools.islice(self._records(batch, reader.forest), room()):
                    ends.append(ends[-1] + self._file.write(record))
        dropped, kept = self.tally.dropped - before, len(ends) - 1
        if (lost := dropped[Drop.TOO_LONG.value]) > _MOST_LOST_TO_LENGTH * (lost + kept):
            raise bad_data(origin.source, self._too_many_too_long(lost, kept))
        if not kept:
            remedy = _REMEDIES.get(Drop(dropped.most_common()[0][0]), "Check the columns with dpojob validate.")
            counts = ", ".join(f"{count:,} dropped as {reason}" for reason, count in dropped.most_common())
            raise bad_data(origin.source, f"no usable row: {counts}. {remedy}")
        return np.lib.stride_tricks.sliding_window_view(np.frombuffer(ends, np.int64), 2)
