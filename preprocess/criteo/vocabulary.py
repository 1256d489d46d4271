"""Contiguous ids for one column, in bounded memory.

A hash table takes hashes until it is full, so it holds exactly those that appear first. The values
that did not fit are spilled in order, and are the input of the next round. Each round's ids
continue from the previous round's. Then the rounds are merged, from the last back to the first.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.base.jit import kernel
from dprep.formats.criteo.catalog import FIRST_KEPT_ID, RARE_ID, vocabulary_file
from dprep.formats.criteo.columns import SPARSE
from dprep.formats.criteo.rows import Hashes
from dprep.formats.criteo.stages import stages_of
from dprep.formats.errors import DamagedError, InputError
from dprep.formats.storage import npy
from dprep.preprocess.criteo.hash_table import ABSENT, BYTES_PER_HASH, HashTable, count_into
from dprep.preprocess.criteo.scratch import JoinedFiles, column_hashes, ids_file, spans
from dprep.preprocess.criteo.settings import MAX_TABLE_SIZE, CriteoSettings, EarlierOutput
from dprep.preprocess.criteo.shuffle import DESTINATIONS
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
    """How many values were not in a saved vocabulary, or in one fitted on train."""


class _Round(NamedTuple):
    numbers: SpilledArray
    """The table's number for each value, or ABSENT."""
    ids: SpilledArray
    """The id for each number."""
    kept: SpilledArray
    """The hashes that have an id of their own."""


def task_name(column: int) -> str:
    return f"vocabulary-{column}"


def vocabulary_counts(context: TaskContext) -> list[VocabularyCounts]:
    return [context.result(task_name(column), VocabularyCounts) for column in range(SPARSE)]


class VocabularyTask(Task[VocabularyCounts], frozen=True):
    column: int
    settings: CriteoSettings
    memory: int

    def run(self, context: TaskContext) -> VocabularyCounts:
        tally = context.result(TALLY, Tally)
        hashes = column_hashes(context.output, tally.part_rows, self.column)
        vocabulary = context.create(vocabulary_file(self.column))
        ids, share = context.create(ids_file(self.column)), Share(context.advance, self.size)

        def write(block: Hashes) -> None:
            ids.write(block)
            share.advance(len(block), len(hashes))

        assigner = _IdAssigner(context, hashes, write)
        if self.settings.fit_on == "train":
            trained = ArraySpill(context.spill()).finish(self._trained(context, tally, hashes))
            self._fit(fitted := _IdAssigner(context, trained))
            assigner.number_known(fitted.kept(self._capacity))
        else:
            self._fit(assigner)
        vocabulary.write(npy.header(np.uint32, (assigner.next_id - FIRST_KEPT_ID,)))
        for block in assigner.kept(_BLOCK):
            vocabulary.write(block)
        assigner.finish()
        return VocabularyCounts(assigner.next_id, unseen=len(assigner.pending))

    @property
    def _capacity(self) -> int:
        return min(max(self.memory // BYTES_PER_HASH, _MIN_CAPACITY), _MAX_CAPACITY)

    def _fit(self, assigner: "_IdAssigner") -> None:
        if saved := self.settings.saved:
            assigner.number_known(self._saved_hashes(saved).blocks(self._capacity))
        while assigner.pending and (not saved or saved.extended):
            assigner.number_new(min(self._capacity, len(assigner.pending)), self.settings.min_count)
        if assigner.next_id > MAX_TABLE_SIZE:
            raise InputError(
                f"column C{self.column + 1} has more values than int32 ids can number",
                "Pass --min-count, or --ids raw.",
            )

    def _trained(self, context: TaskContext, tally: Tally, hashes: JoinedFiles) -> Iterator[Hashes]:
        """The hashes of train's rows, in input order."""
        stages = zip(tally.day_ranges, stages_of(tally.days), strict=True)
        trained = [rows for rows, stage in stages if stage == "train"]
        if not (self.settings.split and self.settings.shuffle):
            yield from (hashes.read(span) for rows in trained for span in spans(rows, _BLOCK))
            return
        destinations = JoinedFiles(context.output, {DESTINATIONS: tally.shuffled_rows})
        for span in spans(range(tally.shuffled_rows), _BLOCK):
            yield hashes.read(span)[destinations.read(span) < trained[0].stop]

    def _saved_hashes(self, saved: EarlierOutput) -> npy.Array:
        path = os.path.join(saved.folder, vocabulary_file(self.column))
        layout = npy.read_layout(path)
        if storage.checksum_file(path) != saved.vocabulary[self.column].xxh3_128:
            problem = f"{path} does not have the checksum that its manifest gives"
            raise DamagedError(problem, npy.REWRITE_CURE)
        return npy.Array(path, layout)


class _IdAssigner:
    """Gives `write` the id of every value, in order."""

    def __init__(
        self,
        context: TaskContext,
        hashes: JoinedFiles | SpilledArray,
        write: Callable[[Hashes], None] = lambda ids: None,
    ) -> None:
        self.pending = hashes
        """The values that have no id yet."""
        self.next_id = FIRST_KEPT_ID
        self._rounds: list[_Round] = []
        self._write, self._advance = write, context.advance
        self._spill, self._overflow = ArraySpill(context.spill()), ArraySpill(context.spill())

    def number_new(self, capacity: int, min_count: int) -> None:
        """A round that gives ids to the first `capacity` distinct hashes that are pending."""
        table = HashTable(capacity)
        numbers = self._look_up_pending(table.add, keeps_all=min_count == 1)
        counts = np.full(len(table.hashes), min_count == 1, np.uint32)
        if min_count > 1:
            for block in numbers.blocks(_BLOCK):
                count_into(counts, block, min_count)
        self._end_round(numbers, table.hashes, counts >= min_count)

    def number_known(self, vocabulary: Iterable[Hashes]) -> None:
        """A round for each block of a vocabulary, which gives ids only to its hashes."""
        for known in vocabulary:
            table = HashTable(len(known))
            table.add(known)
            numbers = self._look_up_pending(table.find, keeps_all=True)
            self._end_round(numbers, known, np.ones(len(known), np.bool_))

    def kept(self, size: int) -> Iterator[Hashes]:
        """The vocabulary, in blocks."""
        return (block for round_ in self._rounds for block in round_.kept.blocks(size))

    def finish(self) -> None:
        """Write the remaining ids. Values that are still pending are rare."""
        later: SpilledArray | None = None
        for round_ in reversed(self._rounds[1:]):
            later = self._spill.finish(_merge(round_, later))
        rare = (np.full_like(block, RARE_ID) for block in self.pending.blocks(_BLOCK))
        for block in _merge(self._rounds[0], later) if self._rounds else rare:
            self._write(block)

    def _look_up_pending(
        self, number: Callable[[Hashes], Hashes], *, keeps_all: bool
    ) -> SpilledArray:
        """Spill each pending value's number. The ABSENT ones stay pending.

        If the first round keeps every hash, its ids are final and are written, up to the first gap.
        """
        final = keeps_all and not self._rounds
        for hashes in self.pending.blocks(_BLOCK):
            if (numbers := number(hashes)).max() == ABSENT:
                self._overflow.append(hashes[numbers == ABSENT])
                final = False
            if final:
                self._write(np.add(numbers, FIRST_KEPT_ID, out=numbers))
            else:
                self._spill.append(numbers)
                self._advance(0)  # where an interruption can stop it
        self.pending = self._overflow.finish()
        return self._spill.finish()

    def _end_round(
        self, numbers: SpilledArray, hashes: Hashes, kept: npt.NDArray[np.bool_]
    ) -> None:
        ids = np.cumsum(kept, dtype=np.uint32)
        ids += self.next_id - 1
        ids[~kept] = RARE_ID
        finish = self._spill.finish
        self._rounds.append(_Round(numbers, finish([ids]), finish([hashes[kept]])))
        self.next_id += len(self._rounds[-1].kept)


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
