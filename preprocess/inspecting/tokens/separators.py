"""Infer the BOS and EOS of documents, and find where they are missing or doubled."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dprep.formats import storage
from dprep.formats.findings import Finding, Rule, Violations
from dprep.formats.tokens.store import ENTRIES, Counts, Tokens, TokenStore
from dprep.preprocess.tokenizer.model import TokenizerModel

_SHARDS, _PLACES, _DOCUMENTS = 8, 4, 256
"""The sample: 256 documents in all, from 4 places in each of up to 8 shards."""
_EDGE = 256
"""How many tokens are sampled at each end of a document."""


def _warning(name: str, what: str, values: str = "") -> Rule:
    wording = f"{what}: {{count:,}}. The first is document {{position}}{values}"
    return Rule(name, "document", wording, "warning")


_RULES = (
    _warning("empty-documents", "empty documents"),
    _warning("missing-bos", "documents missing the BOS {expected}", ", which starts with {found}"),
    _warning("doubled-bos", "documents with the BOS {found} doubled"),
    _warning("missing-eos", "documents missing the EOS {expected}", ", which ends in {found}"),
    _warning("doubled-eos", "documents with the EOS {found} doubled"),
)


class Separators(NamedTuple):
    bos_id: int | None = None
    eos_id: int | None = None
    doubt: str | None = None
    """Why an inferred EOS may be wrong."""


def infer_separators(stores: Sequence[TokenStore], tokenizer: TokenizerModel | None) -> Separators:
    """From a sample: a separator is at the edge of most documents, and seldom inside them."""
    stores = [store for store in stores if store.tokens and store.dtype.kind != "f"]
    chosen = stores[:: max(1, -(-len(stores) // _SHARDS))]
    edges = [pair for store in chosen for pair in _sample(store, _DOCUMENTS // len(chosen))]
    if not edges:
        return Separators()
    special = None
    if tokenizer and (tokenizer.special_tokens or tokenizer.eos_id is not None):
        special = {*dict(tokenizer.special_tokens).values(), tokenizer.eos_id, tokenizer.bos_id}
    bos_id, bos_is_common = _separator([head for head, _ in edges if len(head) > 1], special)
    eos_id, eos_is_common = _separator([tail[::-1] for _, tail in edges], special)
    # A prompt's template may start every document with the same word.
    bos_is_common |= special is not None and bos_id not in special
    doubt = None
    if eos_is_common:
        doubt = f"the documents end in {eos_id}, which is common inside them too"
    elif eos_id is not None and tokenizer and tokenizer.eos_id not in (None, eos_id):
        doubt = f"the documents end in {eos_id}, but the tokenizer's EOS is {tokenizer.eos_id}"
    return Separators(None if bos_is_common else bos_id, eos_id, doubt)


def _sample(store: TokenStore, wanted: int) -> Iterator[tuple[Tokens, Tokens]]:
    """The first and last tokens of documents, from a few evenly spaced places."""
    step = wanted // _PLACES
    firsts = range(0, store.documents, max(step, -(-store.documents // _PLACES)))
    stretches = [store.offsets(first, min(first + step, store.documents)) for first in firsts]
    spans = [
        (start, end)
        for offsets in stretches
        for start, end in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)
        if start < end
    ]
    width = store.dtype.itemsize
    places = [at * width for start, end in spans for at in (start, max(start, end - _EDGE))]
    read = storage.read_ranges(store.data_path, places, _EDGE * width)
    for (start, end), head, tail in zip(spans, read[::2], read[1::2], strict=True):
        yield store.ids(head)[: end - start], store.ids(tail)[: end - start]


def _separator(edges: list[Tokens], special: set[int | None] | None) -> tuple[int | None, bool]:
    """The id that most of these start with, if any, and whether it is common inside them too."""
    if not edges:
        return None, False
    [(token, count)] = Counter(int(edge[0]) for edge in edges).most_common(1)
    share = count / len(edges)
    inside = sum(int(np.count_nonzero(edge[2:-1] == token)) for edge in edges)
    if special is not None and token in special and share >= 0.2:
        return token, False
    if special is None and (
        (count >= 2 and share > 0.5 and inside <= count / 4) or (count >= 10 > 50 * inside)
    ):
        return (token, False) if share >= 0.2 else (None, False)
    return (token, bool(inside)) if count >= 5 and share >= 0.95 else (None, False)


class SeparatorCheck:
    """Each window must begin with at least the last two tokens of the one before."""

    def __init__(self, store: TokenStore, separators: Separators) -> None:
        self._store, self._separators = store, separators
        self._breaches = [Violations(rule, store.data_path) for rule in _RULES]
        self._next = 0
        self._offsets = np.zeros(1, np.int64)
        """The offsets of the documents from `_next` on, as far as they have been read."""
        self._head: Tokens = np.empty(0, store.dtype)
        """The first two tokens of document `_next`, which may lie in an earlier window."""

    def add(self, window: Tokens, start: int) -> None:
        documents = self._store.documents
        while self._next < documents:
            if len(self._offsets) == 1:
                last = min(self._next + ENTRIES, documents)
                self._offsets = self._store.offsets(self._next, last)
            if not (ended := int(np.searchsorted(self._offsets[1:], start + len(window), "right"))):
                break
            self._check(window, self._offsets[: ended + 1] - start)
            self._offsets, self._next = self._offsets[ended:], self._next + ended
        if (begun := self._offsets[0] - start) >= 0:
            self._head = window[begun : begun + 2].copy()

    def __iter__(self) -> Iterator[Finding]:
        return (finding for breaches in self._breaches for finding in breaches)

    def _check(self, window: Tokens, edges: Counts) -> None:
        bos_id, eos_id, _ = self._separators
        empty, no_bos, two_bos, no_eos, two_eos = self._breaches
        lengths, marks = np.diff(edges), np.zeros(len(edges) - 1, np.int8)
        not_empty, fits_two = lengths > 0, lengths > 1 + (bos_id == eos_id)
        if bos_id is not None:
            first, second = (window.take(edges[:-1] + at, mode="clip") for at in (0, 1))
            if edges[0] < 0:
                first[0], second[0] = self._head
            marks += (opened := first == bos_id)
            no_bos.check(not_empty & ~opened, self._next, first, bos_id)
            two_bos.check(fits_two & opened & (second == bos_id), self._next, bos_id)
        if eos_id is not None:
            last, before = (window.take(edges[1:] - at, mode="clip") for at in (1, 2))
            marks += (closed := last == eos_id)
            no_eos.check(not_empty & ~closed, self._next, last, eos_id)
            two_eos.check(fits_two & closed & (before == eos_id), self._next, eos_id)
        empty.check(lengths <= marks, self._next)
