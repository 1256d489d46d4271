"""Contiguous ids for one column, in bounded memory.

A table takes hashes until it is full, so it holds exactly those that appear first. The values
that it had no room for are spilled in order, and are the input of the next round. Each round's
ids follow the last one's. Then the rounds are merged, from the last back to the first.
"""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.base.jit import kernel
from dprep.formats.criteo.catalog import FIRST_KEPT_ID, RARE_ID, vocabulary_file
from dprep.formats.criteo.rows import Hashes
from dprep.formats.errors import DamagedError, InputError
from dprep.formats.storage import npy
from dprep.preprocess.criteo.hash_table import ABSENT, BYTES_PER_HASH, HashTable, count_into
from dprep.preprocess.criteo.scratch import Chain, Clip, Tape, ids_file, spans
from dprep.preprocess.criteo.settings import MAX_TABLE_SIZE, Saved
from dprep.preprocess.criteo.tally import TALLY, Tally
from dprep.preprocess.runner.progress import Share
from dprep.preprocess.runner.task import Task, TaskContext

_BLOCK = 1 << 17
_CAPACITIES = range(256, 1 << 30)


class Vocabulary(Struct, frozen=True):
    size: int
    """One more than the highest id."""
    unseen: int
    """How many values a saved vocabulary did not hold."""


class _Round(NamedTuple):
    numbers: Clip
    """The table's number for each value, or ABSENT."""
    ids: Clip
    """The id for each number."""
    kept: Clip
    """The hashes that have an id of their own."""


def task_name(column: int) -> str:
    return f"vocabulary-{column}"


class VocabularyTask(Task[Vocabulary], frozen=True):
    column: int
    min_count: int
    saved: Saved | None
    memory: int

    def run(self, context: TaskContext) -> Vocabulary:
        hashes = context.result(TALLY, Tally).hashes(context.output, self.column)
        numbering = _Numbering(context, self.min_count, hashes)
        capacity = int(np.clip(self.memory // BYTES_PER_HASH, _CAPACITIES[0], _CAPACITIES[-1]))
        if self.saved:
            for known in self._saved_hashes(self.saved, capacity):
                numbering.look_up(known)
        else:
            while numbering.pending:
                numbering.admit(min(capacity, len(numbering.pending)))
        if numbering.next_id > MAX_TABLE_SIZE:
            raise InputError(
                f"column C{self.column + 1} has more values than int32 ids can number",
                "Pass --min-count, or --ids raw.",
            )
        vocabulary = context.create(vocabulary_file(self.column))
        vocabulary.write(npy.header(np.uint32, (numbering.next_id - FIRST_KEPT_ID,)))
        for each in numbering.rounds:
            for block in each.kept.blocks(_BLOCK):
                vocabulary.write(block)
        ids, share = context.create(ids_file(self.column)), Share(context.advance, self.size)
        for block in numbering.ids():
            ids.write(block)
            share.advance(len(block), len(hashes))
        return Vocabulary(numbering.next_id, unseen=len(numbering.pending))

    def _saved_hashes(self, saved: Saved, capacity: int) -> Iterator[Hashes]:
        path = os.path.join(saved.folder, vocabulary_file(self.column))
        layout = npy.read_layout(path)
        if storage.checksum_file(path) != saved.vocabulary[self.column].xxh3_128:
            raise DamagedError(
                f"{path} does not have the checksum that its manifest gives",
                "Delete it, and run the command that wrote it again.",
            )
        for span in spans(range(layout.shape[0]), capacity):
            known = np.empty(len(span), np.uint32)
            storage.read_into(path, layout.offset + span.start * known.itemsize, known)
            yield known


class _Numbering:
    def __init__(self, context: TaskContext, min_count: int, hashes: Chain) -> None:
        self.pending: Chain | Clip = hashes
        """The values that no round has resolved."""
        self.rounds: list[_Round] = []
        self.next_id = FIRST_KEPT_ID
        self._min_count = min_count
        self._tape, self._overflow = Tape(context.spill()), Tape(context.spill())

    def admit(self, capacity: int) -> None:
        """A round that takes new hashes."""
        table = HashTable(capacity)
        numbers = self._sift(table.add)
        counts = np.full(len(table.hashes), self._min_count == 1, np.uint32)
        if self._min_count > 1:
            for block in numbers.blocks(_BLOCK):
                count_into(counts, block, self._min_count)
        self._close_round(numbers, table.hashes, counts >= self._min_count)

    def look_up(self, known: Hashes) -> None:
        """A round that takes only these, the next of a saved vocabulary."""
        table = HashTable(len(known))
        table.add(known)
        self._close_round(self._sift(table.find), known, np.ones(len(known), np.bool_))

    def ids(self) -> Iterator[Hashes]:
        """The id of every value. Those that are still pending are rare."""
        later: Clip | None = None
        for each in reversed(self.rounds[1:]):
            for block in _merge(each, later):
                self._tape.append(block)
            later = self._tape.cut()
        if self.rounds:
            return _merge(self.rounds[0], later)
        return (np.full_like(block, RARE_ID) for block in self.pending.blocks(_BLOCK))

    def _sift(self, number: Callable[[Hashes], Hashes]) -> Clip:
        for hashes in self.pending.blocks(_BLOCK):
            self._tape.append(numbers := number(hashes))
            if numbers.max() == ABSENT:
                self._overflow.append(hashes[numbers == ABSENT])
        self.pending = self._overflow.cut()
        return self._tape.cut()

    def _close_round(self, numbers: Clip, hashes: Hashes, kept: npt.NDArray[np.bool_]) -> None:
        ids = np.cumsum(kept, dtype=np.uint32)
        ids += self.next_id - 1
        ids[~kept] = RARE_ID
        self._tape.append(ids)
        id_of_number = self._tape.cut()
        self._tape.append(hashes[kept])
        self.rounds.append(_Round(numbers, id_of_number, self._tape.cut()))
        self.next_id += len(self.rounds[-1].kept)


def _merge(each: _Round, later: Clip | None) -> Iterator[Hashes]:
    """A round's ids, with its gaps filled in order from the rounds after it."""
    id_of_number = each.ids.read(range(len(each.ids)))
    for block in each.numbers.blocks(_BLOCK):
        if gaps := _translate(block, id_of_number):
            block[block == ABSENT] = RARE_ID if later is None else later.take(gaps)
        yield block


@kernel
def _translate(numbers: Hashes, id_of_number: Hashes) -> int:
    """Replace numbers with their ids, and count those that are ABSENT."""
    gaps = 0
    for at in range(len(numbers)):
        if numbers[at] == ABSENT:
            gaps += 1
        else:
            numbers[at] = id_of_number[numbers[at]]
    return gaps
