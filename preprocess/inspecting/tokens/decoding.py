"""From stored ids back to text."""

from collections.abc import Iterable, Iterator

import numpy as np

from dprep.formats.tokens.collection import Provenance
from dprep.formats.tokens.store import Mask
from dprep.preprocess.tokenizer import load
from dprep.preprocess.tokenizer.model import TokenizerModel


def recorded_tokenizer(job: Provenance) -> TokenizerModel | None:
    info = job.catalog.tokenizer
    return load.from_record(info, job.tokenizer_content()) if info else None


def trained_spans(model: TokenizerModel, ids: list[int], mask: Mask) -> list[tuple[int, int]]:
    """Where each run of trained tokens starts and ends in the decoded text."""
    cuts = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    positions, position = [], 0
    for before, start, end in zip([0, 0, *cuts], [0, *cuts], cuts, strict=False):
        # Each run is decoded after the one before, as a decoder may drop a text's first space.
        position += len(model.decode(ids[before:end])) - len(model.decode(ids[before:start]))
        positions.append(position)
    return list(zip(positions[::2], positions[1::2], strict=True))


def split_by_marks(
    text: str, span: tuple[int, int], marked: Iterable[tuple[int, int]]
) -> Iterator[tuple[str, bool]]:
    """Cut a span of `text` into pieces, each with whether it is one of the `marked` spans."""
    start, end = span
    for low, high in marked:
        if start <= low < high <= end:
            yield from ((text[start:low], False), (text[low:high], True))
            start = high
    yield text[start:end], False
