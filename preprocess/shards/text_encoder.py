"""Records to framed documents: the work that one thread does on one block."""

from collections import Counter
from dataclasses import replace
from itertools import chain, compress, islice

import numpy as np
from msgspec import Struct

from dprep.formats.base.jit import kernel
from dprep.formats.corpus.packed import joined
from dprep.formats.corpus.records import Records
from dprep.formats.errors import InputError
from dprep.formats.tokens.store import Counts, Documents, Tokens, offsets_of
from dprep.preprocess.shards.rows import EncodedBlock, EncodedChunk
from dprep.preprocess.tokenizer.chat.settings import ChatSettings
from dprep.preprocess.tokenizer.engines import Encoded, choose_engine
from dprep.preprocess.tokenizer.model import TokenizerModel

_WORTH_COMPILING = 100_000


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


class EncodeOptions(Struct, frozen=True, tag=True):
    tokenizer: TokenizerModel
    framing: Framing
    dtype: str
    parse_special: bool = True
    fast: bool = True
    chat: ChatSettings | None = None

    @property
    def cure(self) -> str:
        """For when every record is rejected."""
        return "" if self.chat else "Check --text-key. Or pass --input-format."


class TextEncoder:
    def __init__(self, options: EncodeOptions) -> None:
        model = options.tokenizer
        self.engine = choose_engine(model, parse_special=options.parse_special, fast=options.fast)
        self._options = options

    def encode(self, chunks: list[Records]) -> EncodedBlock:
        """Several chunks share one call, since a call costs as much as a small file does."""
        try:
            return self._encode(chunks)
        except InputError:
            return self._encode([self._encodable(records) for records in chunks])

    def _encode(self, chunks: list[Records]) -> EncodedBlock:
        framing = self._options.framing
        texts = joined(records.texts for records in chunks)
        counts = np.fromiter(chain.from_iterable(map(Records.text_counts, chunks)), np.int64)
        encoded = self.engine.encode(texts)
        documents = frame(encoded, counts, framing, self._options.dtype)
        filled = documents.sequence_counts > 0
        if not framing.keep_empty:
            documents = replace(documents, sequence_counts=documents.sequence_counts[filled])
        kept, flags = [], iter(filled.tolist())
        for records in chunks:
            with_tokens = list(compress(records.lines, islice(flags, len(records.lines))))
            lines = records.lines if framing.keep_empty else with_tokens
            kept.append(EncodedChunk(lines, records.span, records.rejects))
        special = self.engine.count_special(self._options.tokenizer, texts)
        doubled = _doubled(encoded, framing) if special else {}
        return EncodedBlock([documents], kept, int(np.sum(~filled)), special, doubled=doubled)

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


def _doubled(encoded: Encoded, framing: Framing) -> Counter[str]:
    offsets, filled = offsets_of(encoded.lengths), encoded.lengths > 0
    firsts, lasts = encoded.ids[offsets[:-1][filled]], encoded.ids[offsets[1:][filled] - 1]
    bos, eos = np.isin(firsts, framing.before), np.isin(lasts, framing.after + framing.end)
    return +Counter(BOS=int(bos.sum()), EOS=int(eos.sum()))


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
    for places, ids in (
        (offsets[:-1], framing.before),
        (offsets[:-1] + len(framing.before) + bare, framing.after),
        (offsets[last_sequences + 1] - len(framing.end), framing.end),
    ):
        for shift, token_id in enumerate(ids):
            tokens[places + shift] = token_id
    starts = offsets[:-1] + len(framing.before)
    if len(tokens) < _WORTH_COMPILING:
        shifts = np.repeat(starts - offsets_of(bare)[:-1], bare)
        tokens[shifts + np.arange(len(shifts))] = encoded.ids
    else:
        _place(encoded.ids, bare, starts, tokens)
    return Documents(tokens, lengths, counts)


@kernel
def _place(ids: Tokens, lengths: Counts, starts: Counts, tokens: Tokens) -> None:
    done = 0
    for text, length in enumerate(lengths):
        source, target = ids[done:], tokens[starts[text] :]
        for at in range(length):
            target[at] = source[at]
        done += length
