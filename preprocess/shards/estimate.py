"""How much a job will write, scaled up from samples of its input."""

from contextlib import closing

import numpy as np

from dprep.formats.base.units import KIB
from dprep.formats.corpus.reader import PieceReader
from dprep.formats.corpus.source import Piece
from dprep.formats.tokens.format import ShardLayout
from dprep.preprocess.shards.record_feed import Block, RecordFeed

_SAMPLES, _SAMPLE_BYTES = 8, 1024 * KIB
INDEX_BYTES = 20
"""For each sequence."""


def estimate_output(feeds: list[RecordFeed], layout: ShardLayout) -> tuple[int, int]:
    """Tokens and bytes. A piece's chance of being sampled follows its size."""
    pieces = [piece for feed in feeds for piece in feed.pieces]
    ends = np.cumsum([piece.size for piece in pieces])
    marks = (np.arange(_SAMPLES) + 0.5) * ends[-1] / _SAMPLES
    numbers, hits = np.unique(np.searchsorted(ends, marks), return_counts=True)
    rates = [_per_stored_byte(pieces[number], feeds[0]) for number in numbers]
    tokens, sequences = np.average(rates, axis=0, weights=hits) * ends[-1]
    token_bytes = tokens * (np.dtype(layout.dtype).itemsize + layout.masked)
    return int(tokens), int(token_bytes + sequences * INDEX_BYTES)


def _per_stored_byte(piece: Piece, feed: RecordFeed) -> tuple[float, float]:
    """Tokens and sequences, from the start of a piece."""
    reader = PieceReader(piece, feed.reading, 32 * KIB)
    tokens = sequences = size = 0
    stored = piece.size
    with closing(iter(reader)) as chunks:
        for chunk in chunks:
            documents = feed.encode(Block([chunk]))[1].tensors[0]
            tokens += len(documents.tokens)
            sequences += len(documents.sequence_lengths)
            if (size := size + chunk.size) >= _SAMPLE_BYTES:
                stored = reader.consumed
                break
    return tokens / max(1, stored), sequences / max(1, stored)
