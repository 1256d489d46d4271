"""Check that the index arrays of a blend or a Megatron cache fit each other and the data."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats.blend.ranges import Ranges, within
from dprep.formats.findings import Finding, Rule, Violations
from dprep.formats.storage.npy import Array
from dprep.formats.tokens.store import Counts, offsets_of, runs_of

_ROWS = 1 << 16
_ENTRIES = 1 << 18
_MAX_DOCUMENTS_PER_SAMPLE = 1 << 22
_SPOT_ROWS = 8

SPOT_CHECKS = 64
"""At how many places samples are checked if the documents' lengths do not fit in memory."""
STALE = "the index does not fit its data"
_FALLING = Rule(
    "offsets", "row", "positions must not fall, but row {position} has {found} after {expected}"
)
_WRONG_SPAN, _PAST_THE_END, _PAST_THE_SHARD, _OVERDRAWN = (
    Rule("stale-index", unit, f"{STALE}: {problem}")
    for unit, problem in [
        ("row", "the sample of row {position} spans {found} tokens, not {expected}"),
        ("row", "row {position} reaches token {found} of a document that has {expected}"),
        ("row", "row {position} reaches token {found} of a shard that has {expected}"),
        ("entry", "entry {position} asks for sample {found} of a dataset that has {expected}"),
    ]
)
_OUT_OF_TURN = Rule(
    "permutation",
    "entry",
    "each dataset's samples must come in turn, but entry {position} holds {found}, not {expected}",
)


class DocumentLengths:
    """Kept in memory, 4 bytes each, if they fit, and otherwise read one at a time."""

    def __init__(
        self, documents: range, read: Callable[[int, int], Iterator[npt.NDArray[Any]]], memory: int
    ) -> None:
        self.documents = documents
        self._in_memory = 8 * len(documents) <= memory
        self.tokens = 0
        self._read = read
        self._lengths = np.empty(len(documents) * self._in_memory, np.int32)
        filled = 0
        for block in read(documents.start, documents.stop):
            self.tokens += int(block.sum(dtype=np.int64))
            if self._in_memory:
                self._lengths[filled : (filled := filled + len(block))] = block

    def of(self, numbers: npt.NDArray[Any]) -> npt.NDArray[Any]:
        if self._in_memory:
            return np.asarray(self._lengths.take(numbers - self.documents.start))
        return np.array([next(self._read(n, n + 1))[0] for n in numbers.tolist()], np.int64)

    def rows_to_check(self, rows: int) -> Iterator[range]:
        """All rows if the lengths are in memory, and otherwise a sample of them."""
        size = _ROWS if self._in_memory else _SPOT_ROWS
        step = size if self._in_memory else max(size, rows // SPOT_CHECKS)
        return (range(first, min(first + size, rows)) for first in range(0, rows, step))


def check_range(array: Array, values: range, column: int | None = None) -> list[Finding]:
    valid = f"{values.start} to {values.stop - 1}"
    wording = "entry {position} holds {found}, which is not from " + valid
    outside = Violations(Rule("index-range", "entry", wording), array.path)
    for start, rows in array.numbered_blocks(_ENTRIES):
        block = rows if column is None else rows[:, column]
        outside.check((block < values.start) | (block >= values.stop), start, block)
    return list(outside)


def check_split(documents: Array, ranges: Ranges, column: int | None) -> list[Finding]:
    wording = "entry {position} holds document {found}, which is in another split"
    outside = Violations(Rule("index-range", "entry", wording), documents.path)
    edges = np.array(ranges)
    for start, rows in documents.numbered_blocks(_ENTRIES):
        block = rows if column is None else rows[:, column]
        outside.check(~within(block, edges), start, block)
    return list(outside)


def check_positions(rows: Array, entries: int) -> list[Finding]:
    """A sample index's positions in the document index must be in range, and in order."""
    column = 0 if rows.width > 1 else None
    falls, last = Violations(_FALLING, rows.path), 0
    for start, block in rows.numbered_blocks(_ENTRIES):
        positions = np.append(last, block if column is None else block[:, column])
        falls.check(positions[1:] < positions[:-1], start, positions[1:], positions[:-1])
        last = positions[-1]
    return [*check_range(rows, range(entries), column), *falls]


def check_spans(
    documents: Array, rows: Array, lengths: DocumentLengths, stride: int, *, restarts: bool
) -> list[Finding]:
    """From each row to the next must be `stride` tokens. The arrays' values must be in range.

    With `restarts` each epoch starts afresh, so the step to a document's start may be shorter.
    """
    spans, overruns = Violations(_WRONG_SPAN, rows.path), Violations(_PAST_THE_END, rows.path)
    for span in lengths.rows_to_check(rows.rows - 1):
        block = rows.read(span.start, span.stop + 1).astype(np.int64)
        for low, high in runs_of(block[:, 0], _ENTRIES):
            (positions, offsets), first = block[low : high + 1].T, span.start + low
            if positions[-1] - positions[0] > _MAX_DOCUMENTS_PER_SAMPLE:
                spans.add(first, f"{positions[-1] - positions[0]} documents'", stride)
                continue
            own = lengths.of(documents.read(int(positions[0]), int(positions[-1]) + 1))
            positions = positions - positions[0]
            steps = np.diff(offsets_of(own)[positions] + offsets)
            may_be_short = (offsets[1:] == 0) & restarts
            if block[high, 0] == documents.rows - 1 and offsets[-1] >= own[-1] - 1:
                may_be_short[-1] = True  # Megatron may keep the partial sample at the very end
            wrong = (steps != stride) & ~(may_be_short & (steps >= 0) & (steps < stride))
            spans.check(wrong, first, steps, stride)
            sizes = own[positions[1:]]
            overruns.check((offsets[1:] < 0) | (offsets[1:] > sizes), first + 1, offsets[1:], sizes)
    return [*spans, *overruns]


def check_pieces(pieces: Array, lengths: DocumentLengths) -> list[Finding]:
    """Each row is a document in range, an offset and a length."""
    overruns = Violations(_PAST_THE_END, pieces.path)
    for span in lengths.rows_to_check(pieces.rows):
        numbers, offsets, sizes = pieces.read(span.start, span.stop).astype(np.int64).T
        whole, ends = lengths.of(numbers), offsets + sizes
        overruns.check((offsets < 0) | (sizes < 0) | (ends > whole), span.start, ends, whole)
    return list(overruns)


def check_windows(windows: Array, shard_tokens: list[int], width: int) -> list[Finding]:
    """Each row is a shard, a document, and the token at which a window starts."""
    if found := check_range(windows, range(len(shard_tokens)), 0):
        return found
    overruns = Violations(_PAST_THE_SHARD, windows.path)
    for first, block in windows.numbered_blocks(_ROWS):
        starts, sizes = block[:, 2], np.take(shard_tokens, block[:, 0])
        overruns.check((starts < 0) | (starts > sizes - width), first, starts + width, sizes)
    return list(overruns)


def check_draws(
    datasets: Array, samples: Array, sizes: Sequence[int | None], used: int, *, in_turn: bool
) -> list[Finding]:
    """Check the first `used` entries of a blend's two arrays. A size of None is not checked."""
    for array, rows in (datasets, max(used, datasets.rows)), (samples, datasets.rows):
        if array.rows != rows:
            problem = f"it has {array.rows:,} entries, but the blend has {rows:,} samples"
            return [Finding.of("shape", array.path, problem, found=array.rows, expected=rows)]
    if found := check_range(datasets, range(len(sizes))):
        return found
    overdrawn = Violations(_OVERDRAWN, samples.path)
    unordered = Violations(_OUT_OF_TURN, samples.path)
    limits = np.array([np.iinfo(np.int64).max if size is None else size for size in sizes])
    drawn = np.zeros(len(sizes), np.int64)
    for start, chosen in datasets.numbered_blocks(_ROWS, range(used)):
        numbers, own = samples.read(start, start + len(chosen)), limits.take(chosen)
        overdrawn.check((numbers < 0) | (numbers >= own), start, numbers, own)
        if in_turn:
            expected = _expected_samples(chosen, drawn)
            unordered.check(numbers != expected, start, numbers, expected)
    return [*overdrawn, *unordered]


def _expected_samples(chosen: npt.NDArray[Any], drawn: Counts) -> Counts:
    """How often each entry's dataset came before it. Updates `drawn`."""
    counts = np.bincount(chosen.astype(np.intp), minlength=len(drawn))
    ranks = np.arange(len(chosen)) + np.repeat(drawn - offsets_of(counts)[:-1], counts)
    expected = np.empty(len(chosen), np.int64)
    keys = chosen.astype(np.uint8) if len(drawn) <= 256 else chosen  # bytes sort faster
    expected[np.argsort(keys, kind="stable")] = ranks
    drawn += counts
    return expected
