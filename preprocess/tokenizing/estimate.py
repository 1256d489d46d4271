"""How much a job will write, scaled up from samples of its input."""

from contextlib import closing

import numpy as np

from dprep.formats.corpus.reader import PieceReader
from dprep.formats.corpus.records import ReadOptions
from dprep.formats.corpus.source import Piece
from dprep.formats.units import KIB
from dprep.preprocess.tokenizing.encoder import EncodeOptions, Encoder, encoder_for

_SAMPLES, _SAMPLE_BYTES = 8, 1024 * KIB
_INDEX_BYTES_PER_SEQUENCE = 20


def estimate_output(
    pieces: list[Piece], reading: ReadOptions, encoding: EncodeOptions
) -> tuple[int, int]:
    """Tokens and bytes. A piece's chance of being sampled follows its size."""
    ends = np.cumsum([piece.size for piece in pieces])
    marks = (np.arange(_SAMPLES) + 0.5) * ends[-1] / _SAMPLES
    numbers, hits = np.unique(np.searchsorted(ends, marks), return_counts=True)
    rates = [_per_stored_byte(pieces[n], reading, encoder_for(encoding)) for n in numbers]
    tokens, sequences = np.average(rates, axis=0, weights=hits) * ends[-1]
    token_bytes = tokens * (np.dtype(encoding.dtype).itemsize + encoding.masked)
    return int(tokens), int(token_bytes + sequences * _INDEX_BYTES_PER_SEQUENCE)


def _per_stored_byte(piece: Piece, reading: ReadOptions, encoder: Encoder) -> tuple[float, float]:
    """Tokens and sequences, from the start of a piece."""
    reader = PieceReader(piece, reading, 32 * KIB)
    tokens = sequences = size = 0
    stored = piece.size
    with closing(iter(reader)) as chunks:
        for chunk in chunks:
            documents = encoder.encode([chunk.parse()]).documents
            tokens += len(documents.tokens)
            sequences += len(documents.sequence_lengths)
            if (size := size + chunk.size) >= _SAMPLE_BYTES:
                stored = reader.consumed
                break
    return tokens / max(1, stored), sequences / max(1, stored)
