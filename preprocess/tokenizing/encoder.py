"""Records to framed documents: the work that one thread does on one block."""

from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from itertools import chain, compress, islice
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dprep.formats.corpus.records import Records, Reject
from dprep.formats.errors import InputError
from dprep.formats.tokens.choices import TokenFormat
from dprep.formats.tokens.nanotron import loadable_name
from dprep.formats.tokens.registry import Layout
from dprep.formats.tokens.store import Counts, Documents, offsets_of
from dprep.preprocess.chat.settings import ChatSettings
from dprep.preprocess.tokenizer.engines import Encoded, choose_engine
from dprep.preprocess.tokenizer.model import TokenizerModel
from dprep.preprocess.tokenizing.sentences import Punkt, sentence_splitter


class Framing(Struct, frozen=True):
    before: tuple[int, ...] = ()
    """Ids put before each sequence."""
    after: tuple[int, ...] = ()
    end: tuple[int, ...] = ()
    """Ids put after a document's last sequence."""
    keep_empty: bool = False
    """Megatron's rule: a text without tokens is still framed, and is still a document."""

    @property
    def bos_id(self) -> int | None:
        return self.before[0] if self.before else None

    @property
    def eos_id(self) -> int | None:
        return closing[-1] if (closing := self.after + self.end) else None


class EncodeOptions(Struct, frozen=True):
    tokenizer: TokenizerModel
    framing: Framing
    dtype: str
    parse_special: bool = True
    fast: bool = True
    punkt: Punkt | None = None
    format: TokenFormat = "megatron"
    chat: ChatSettings | None = None

    @property
    def masked(self) -> bool:
        return self.chat is not None

    @property
    def layout(self) -> Layout:
        return Layout(self.format, self.dtype, self.masked, loadable_name(self.tokenizer.name))


class Account(NamedTuple):
    """What became of one chunk's records. Lines count from 1 at the start of the chunk."""

    document_lines: list[int]
    span: int
    read: int
    empty: int
    rejects: list[Reject]


class Batch(NamedTuple):
    documents: Documents
    accounts: list[Account]
    special_tokens: Counter[str]
    left_out: Mapping[str, int] = {}
    """For each thing that a chat template has no place for, how many conversations held it."""
    doubled: Mapping[str, int] = {}
    """How many texts already had the BOS, or the EOS, that was added."""


class Encoder:
    def __init__(self, options: EncodeOptions) -> None:
        model = options.tokenizer
        self.engine = choose_engine(model, parse_special=options.parse_special, fast=options.fast)
        self._options = options
        self._split = sentence_splitter(options.punkt) if options.punkt else None
        self._special_ids = np.array([id_ for _, id_ in model.special_tokens], np.uint32)

    def encode(self, chunks: list[Records]) -> Batch:
        """Several chunks share one call, since a call costs as much as a small file does."""
        if self._split:
            chunks = [self._in_sentences(records) for records in chunks]
        try:
            return self._encode(chunks)
        except InputError:
            return self._encode([self._encodable(records) for records in chunks])

    def _encode(self, chunks: list[Records]) -> Batch:
        framing = self._options.framing
        texts = list(chain.from_iterable(records.texts for records in chunks))
        counts = np.array([n for records in chunks for n in records.text_counts()], np.int64)
        encoded = self.engine.encode(texts)
        documents = frame(encoded, counts, framing, self._options.dtype)
        filled = documents.sequence_counts > 0
        if not framing.keep_empty:
            documents = replace(documents, sequence_counts=documents.sequence_counts[filled])
        accounts, flags = [], iter(filled.tolist())
        for records in chunks:
            with_tokens = list(compress(records.lines, islice(flags, len(records.lines))))
            lines = records.lines if framing.keep_empty else with_tokens
            empty = len(records.lines) - len(with_tokens)
            accounts.append(Account(lines, records.span, len(records), empty, records.rejects))
        special = self._count_special(texts, encoded)
        return Batch(
            documents, accounts, special, {}, _doubled(encoded, framing) if special else {}
        )

    def _in_sentences(self, records: Records) -> Records:
        assert self._split
        split = Records(records.span, rejects=records.rejects)
        for line, text in records.values():
            split.add(line, self._split(text) if isinstance(text, str) else text)
        return split

    def _encodable(self, records: Records) -> Records:
        kept = Records(records.span, rejects=list(records.rejects))
        for line, text in records.values():
            texts = [text] if isinstance(text, str) else text
            try:
                self.engine.encode(texts)
                kept.add(line, text)
            except InputError as error:
                kept.reject(line, error, "\n".join(texts))
        kept.rejects.sort()
        return kept

    def _count_special(self, texts: list[str], encoded: Encoded) -> Counter[str]:
        if not len(self._special_ids):
            return Counter()
        suspects: Iterable[str] = texts
        if self._options.parse_special:  # looking through ids is far quicker than through text
            low, high = self._special_ids.min(), self._special_ids.max()
            if low > encoded.ids.max(initial=0):
                return Counter()
            places = np.flatnonzero(encoded.ids - low <= high - low)
            places = places[np.isin(encoded.ids[places], self._special_ids)]
            numbers = np.searchsorted(offsets_of(encoded.lengths), places, "right") - 1
            suspects = (texts[number] for number in set(numbers.tolist()))
        find = self._options.tokenizer.special_pattern.findall
        return Counter(token for text in suspects for token in find(text))


def _doubled(encoded: Encoded, framing: Framing) -> Counter[str]:
    offsets, filled = offsets_of(encoded.lengths), encoded.lengths > 0
    firsts, lasts = encoded.ids[offsets[:-1][filled]], encoded.ids[offsets[1:][filled] - 1]
    bos, eos = np.isin(firsts, framing.before), np.isin(lasts, framing.after + framing.end)
    return +Counter(BOS=int(bos.sum()), EOS=int(eos.sum()))


def _load(options: EncodeOptions) -> Encoder:
    if not options.chat:
        return Encoder(options)
    from dprep.preprocess.tokenizing.chat_encoder import ChatEncoder  # Jinja is slow to import

    return ChatEncoder(options)


@lru_cache(maxsize=1)
def loading_encoder(options: EncodeOptions) -> Future[Encoder]:
    """One for all the tasks of a process. It is slow to load, so that happens on a thread."""
    loader = ThreadPoolExecutor(1)
    encoder = loader.submit(_load, options)
    loader.shutdown(wait=False)
    return encoder


def encoder_for(options: EncodeOptions) -> Encoder:
    try:
        return loading_encoder(options).result()
    except Exception:
        loading_encoder.cache_clear()
        raise


def frame(encoded: Encoded, counts: Counts, framing: Framing, dtype: str) -> Documents:
    """Add the framing ids. Document `d` owns `counts[d]` texts, and tokenless ones vanish."""
    around = len(framing.before) + len(framing.after)
    kept = encoded.lengths + (around if framing.keep_empty else 0) > 0
    boundaries = offsets_of(kept)[offsets_of(counts)]
    counts = np.diff(boundaries)
    last_sequences = boundaries[1:][counts > 0] - 1

    bare = encoded.lengths[kept]
    lengths = bare + around
    lengths[last_sequences] += len(framing.end)
    offsets = offsets_of(lengths)
    tokens = np.empty(offsets[-1], dtype)
    is_text = np.ones(len(tokens), np.bool_)
    for places, ids in (
        (offsets[:-1], framing.before),
        (offsets[:-1] + len(framing.before) + bare, framing.after),
        (offsets[last_sequences + 1] - len(framing.end), framing.end),
    ):
        for shift, token_id in enumerate(ids):
            tokens[places + shift] = token_id
            is_text[places + shift] = False
    tokens[is_text] = encoded.ids.astype(dtype)
    return Documents(tokens, lengths, counts)
