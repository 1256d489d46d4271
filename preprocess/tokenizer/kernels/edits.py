"""Steps that add, replace or strip fixed text."""

import numpy as np

from dprep.formats.base.jit import helper, kernel
from dprep.formats.base.simd import Text
from dprep.preprocess.tokenizer.kernels.spans import (
    Flags,
    Ints,
    RewriteArrays,
    Spans,
    after_spaces,
    as_text,
    before_spaces,
    matches_at,
)


def replace(spans: Spans, old: str, new: str, *, swallow_spaces: bool = False) -> Spans:
    """`old` must not be empty. With `swallow_spaces`, the spaces after it go too."""
    pattern, content = as_text(old), as_text(new)
    matches = int(np.count_nonzero(spans.text == pattern[0]))
    room = len(spans.text) + matches * len(content)
    return spans.rewritten(room, _replace, pattern, content, swallow_spaces)


def prepend(spans: Spans, prefix: str, *, repeat: bool, only: Flags | None = None) -> Spans:
    """An empty span stays empty. Without `repeat`, one that has the prefix gets no other."""
    chosen = np.ones(len(spans.starts), np.bool_) if only is None else only
    room = len(spans.text) + len(spans.starts) * len(prefix.encode())
    return spans.rewritten(room, _prepend, as_text(prefix), repeat, chosen)


def strip(spans: Spans, *, left: bool, right: bool) -> Spans:
    starts, ends = spans.starts.copy(), spans.ends.copy()
    _strip(spans.text, starts, ends, left, right)
    return spans._replace(starts=starts, ends=ends)


@kernel
def _replace(arrays: RewriteArrays, old: Text, new: Text, swallow_spaces: bool) -> None:
    text, starts, ends, new_text, new_starts = arrays
    size = 0
    for span in range(len(starts)):
        new_starts[span] = size
        at, end = starts[span], ends[span]
        while at < end:
            if text[at] == old[0] and matches_at(text, at, end, old):
                size = _append(new_text, size, new)
                at += len(old)
                while swallow_spaces and at < end and text[at] == 0x20:
                    at += 1
            else:
                new_text[size] = text[at]
                size += 1
                at += 1
    new_starts[len(starts)] = size


@kernel
def _prepend(arrays: RewriteArrays, prefix: Text, repeat: bool, chosen: Flags) -> None:
    text, starts, ends, new_text, new_starts = arrays
    size = 0
    for span in range(len(starts)):
        new_starts[span] = size
        start, end = starts[span], ends[span]
        if start < end and chosen[span] and (repeat or not matches_at(text, start, end, prefix)):
            size = _append(new_text, size, prefix)
        size = _append(new_text, size, text[start:end])
    new_starts[len(starts)] = size


@kernel
def _strip(text: Text, starts: Ints, ends: Ints, left: bool, right: bool) -> None:
    for span in range(len(starts)):
        if left:
            starts[span] = after_spaces(text, starts[span], ends[span])
        if right:
            ends[span] = before_spaces(text, starts[span], ends[span])


@helper
def _append(text: Text, size: int, more: Text) -> int:
    for at in range(len(more)):
        text[np.uint64(size + at)] = more[at]
    return size + len(more)
