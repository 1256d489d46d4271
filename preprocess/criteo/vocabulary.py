"""Contiguous ids for one column, in bounded memory.

A hash table takes hashes until it is full, so it holds exactly those that appear first. The values
that did not fit are spilled in order, and are the input of the next round. Each round's ids
continue from the previous round's. Then the rounds are merged, from the last back to the first.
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
from dprep.preprocess.criteo.scratch import JoinedFiles, column_hashes, ids_file
from dprep.preprocess.criteo.settings import MAX_TABLE_SIZE, EarlierOutput
from dprep.preprocess.criteo.spill import ArraySpill, SpilledArray
from dprep.preprocess.criteo.tally import TALLY, Tally
from dprep.preprocess.runner.progress import Share
from dprep.preprocess.runner.task import Task, TaskContext

_BLOCK = 1 << 17
_MIN_CAPACITY, _MAX_CAPACITY = 256, (1 << 30) - 1


class VocabularyCounts(Struct, frozen=True):
    size: int
    """One more than the highest id."""
    unseen: int
    """How many values a saved vocabulary did not hold."""


class _Round(NamedTuple):
    numbers: SpilledArray
    """The table's number for each value, or ABSENT."""
    ids: SpilledArray
    """The id for each number."""
    kept: SpilledArray
    """The hashes that have an id of their own."""


def task_name(column: int) -> str:
    return f"vocabulary-{column}"


class VocabularyTask(Task[VocabularyCounts], frozen=True):
    column: int
    min_count: int
    saved: EarlierOutput | None
    memory: int

    def run(self, context: TaskContext) -> VocabularyCounts:
        hashes = column_hashes(context.output, context.result(TALLY, Tally).part_rows, self.column)
        assigner = _IdAssigner(context, self.min_count, hashes)
        capacity = min(max(self.memory // BYTES_PER_HASH, _MIN_CAPACITY), _MAX_CAPACITY)
        if self.saved:
            for known in self._saved_hashes(self.saved).blocks(capacity):
                assigner.number_known(known)
        else:
            while assigner.pending:
                assigner.number_new(min(capacity, len(assigner.pending)))
        if assigner.next_id > MAX_TABLE_SIZE:
            raise InputError(
                f"column C{self.column + 1} has more values than int32 ids can number",
                "Pass --min-count, or --ids raw.",
            )
        vocabulary = context.create(vocabulary_file(self.column))
        vocabulary.write(npy.header(np.uint32, (assigner.next_id - FIRST_KEPT_ID,)))
        for round_ in assigner.rounds:
            for block in round_.kept.blocks(_BLOCK):
                vocabulary.write(block)
        ids, share = context.create(ids_file(self.column)), Share(context.advance, self.size)
        for block in assigner.ids():
            ids.write(block)
            share.advance(len(block), len(hashes))
        return VocabularyCounts(assigner.next_id, unseen=len(assigner.pending))

    def _saved_hashes(self, saved: EarlierOutput) -> npy.Array:
        path = os.path.join(saved.folder, vocabulary_file(self.column))
        layout = npy.read_layout(path)
        if storage.checksum_file(path) != saved.vocabulary[self.column].xxh3_128:
            problem = f"{path} does not have the checksum that its manifest gives"
            raise DamagedError(problem, npy.REWRITE_CURE)
        return npy.Array(path, layout)


class _IdAssigner:
    def __init__(self, context: TaskContext, min_count: int, hashes: JoinedFiles) -> None:
        self.pending: JoinedFiles | SpilledArray = hashes
        """The values that have no id yet."""
        self.rounds: list[_Round] = []
        self.next_id = FIRST_KEPT_ID
        self._min_count = min_count
        self._spill, self._overflow = ArraySpill(context.spill()), ArraySpill(context.spill())

    def number_new(self, capacity: int) -> None:
        """A round that gives ids to the first `capacity` distinct hashes that are pending."""
        table = HashTable(capacity)
        numbers = self._look_up_pending(table.add)
        counts = np.full(len(table.hashes), self._min_count == 1, np.uint32)
        if self._min_count > 1:
            for block in numbers.blocks(_BLOCK):
                count_into(counts, block, self._min_count)
        self._end_round(numbers, table.hashes, counts >= self._min_count)

    def number_known(self, known: Hashes) -> None:
        """A round that gives ids only to `known`, the next block of a saved vocabulary."""
        table = HashTable(len(known))
        table.add(known)
        self._end_round(self._look_up_pending(table.find), known, np.ones(len(known), np.bool_))

    def ids(self) -> Iterator[Hashes]:
        """The id of every value. Those that are still pending are rare."""
        later: SpilledArray | None = None
        for round_ in reversed(self.rounds[1:]):
            later = self._spill.finish(_merge(round_, later))
        if self.rounds:
            return _merge(self.rounds[0], later)
        return (np.full_like(block, RARE_ID) for block in self.pending.blocks(_BLOCK))

    def _look_up_pending(self, number: Callable[[Hashes], Hashes]) -> SpilledArray:
        """Spill each pending value's number. The ABSENT ones stay pending."""
        for hashes in self.pending.blocks(_BLOCK):
            self._spill.append(numbers := number(hashes))
            if numbers.max() == ABSENT:
                self._overflow.append(hashes[numbers == ABSENT])
        self.pending = self._overflow.finish()
        return self._spill.finish()

    def _end_round(
        self, numbers: SpilledArray, hashes: Hashes, kept: npt.NDArray[np.bool_]
    ) -> None:
        ids = np.cumsum(kept, dtype=np.uint32)
        ids += self.next_id - 1
        ids[~kept] = RARE_ID
        finish = self._spill.finish
        self.rounds.append(_Round(numbers, finish([ids]), finish([hashes[kept]])))
        self.next_id += len(self.rounds[-1].kept)


def _merge(round_: _Round, later: SpilledArray | None) -> Iterator[Hashes]:
    """A round's ids, with its gaps filled in order from the rounds after it."""
    id_of_number = round_.ids.read(range(len(round_.ids)))
    for block in round_.numbers.blocks(_BLOCK):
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
