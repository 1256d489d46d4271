"""Rows held in memory, to be given back in another order."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats.tokens.store import BLOCK_BYTES, Counts, Documents, mask_of, offsets_of, runs_of
from dprep.preprocess.shards.rows import DOCUMENT_BYTES, Rows

Values = npt.NDArray[Any]

_SHORT_RUN = 32
"""Below this many values, indexing each is quicker than slicing the run."""


class SortBuffer:
    """It keeps its memory when emptied, since fresh pages cost more than the copying does."""

    def __init__(self, tensors: int, *, masked: bool) -> None:
        self.size = 0
        self._tensors = [_Tensor(masked and not number) for number in range(tensors)]
        self._keys, self._places = _Column(), _Column()

    def add(self, rows: Rows, keys: Counts) -> None:
        self.size += rows.size
        self._keys.append(keys)
        self._places.append(rows.places)
        for tensor, batch in zip(self._tensors, rows.tensors, strict=True):
            tensor.append(batch)

    def drain(self) -> Iterator[tuple[Rows, Counts]]:
        """The rows and their keys, sorted by key, a block at a time."""
        if not self.size:
            return
        self.size, keys, places = 0, self._keys.take(), self._places.take()
        order, whole = np.argsort(keys, kind="stable"), [tensor.take() for tensor in self._tensors]
        offsets = [(t.offsets(), offsets_of(t.sequence_counts)) for t in whole]
        sizes = np.full(len(order), DOCUMENT_BYTES)
        for tensor, (tokens_at, _) in zip(whole, offsets, strict=True):
            sizes += np.diff(tokens_at) * tensor.tokens.itemsize
        for low, high in runs_of(offsets_of(sizes[order]), BLOCK_BYTES):
            chosen = order[low:high]
            tensors = [_taken(t, chosen, *at) for t, at in zip(whole, offsets, strict=True)]
            yield Rows(tensors, places[chosen]), keys[chosen]


class _Tensor:
    def __init__(self, masked: bool) -> None:
        self._tokens, self._lengths, self._counts = _Column(), _Column(), _Column()
        self._mask = _Column() if masked else None

    def append(self, batch: Documents) -> None:
        self._tokens.append(batch.tokens)
        self._lengths.append(batch.sequence_lengths)
        self._counts.append(batch.sequence_counts)
        if self._mask:
            self._mask.append(mask_of(batch))

    def take(self) -> Documents:
        mask = self._mask.take() if self._mask else None
        return Documents(self._tokens.take(), self._lengths.take(), self._counts.take(), mask)


class _Column:
    def __init__(self) -> None:
        self._values: Values = np.empty(0)
        self._filled = 0

    def append(self, values: Values) -> None:
        start, self._filled = self._filled, self._filled + len(values)
        if self._filled >= len(self._values):  # pages that are never filled take no memory
            held, self._values = self._values[:start], np.empty(2 * self._filled, values.dtype)
            self._values[:start] = held
        np.copyto(self._values[start : self._filled], values, "no")

    def take(self) -> Values:
        """All that it holds, which the next `append` overwrites."""
        values, self._filled = self._values[: self._filled], 0
        return values


def _taken(batch: Documents, chosen: Counts, tokens_at: Counts, sequences_at: Counts) -> Documents:
    return Documents(
        _gathered(batch.tokens, tokens_at, chosen),
        _gathered(batch.sequence_lengths, sequences_at, chosen),
        batch.sequence_counts[chosen],
        None if batch.loss_mask is None else _gathered(batch.loss_mask, tokens_at, chosen),
    )


def _gathered(values: Values, offsets: Counts, chosen: Counts) -> Values:
    starts, ends = offsets[chosen], offsets[chosen + 1]
    if (gathered_at := offsets_of(ends - starts))[-1] < _SHORT_RUN * len(chosen):
        shifts = np.repeat(starts - gathered_at[:-1], ends - starts)
        return values.take(shifts + np.arange(len(shifts)))
    view, runs = values.data, zip(starts.tolist(), ends.tolist(), strict=True)
    return np.frombuffer(b"".join([view[start:end] for start, end in runs]), values.dtype)
