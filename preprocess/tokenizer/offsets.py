"""Which tokens overlap given spans of a text.

Only `tokenizers` reports offsets, and it is slow. Where a text is exactly its tokens' bytes, one
after another, their widths tell the same.
"""

import unicodedata
from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np
import numpy.typing as npt

from dprep.formats.tokens.store import Counts, offsets_of
from dprep.preprocess.tokenizer.engines import Encoded, Engine, cannot_encode
from dprep.preprocess.tokenizer.model import TokenizerModel, failures_as
from dprep.preprocess.tokenizer.structure import token_text_form

CharSpans = Sequence[tuple[int, int]]
Mask = npt.NDArray[np.bool_]


class SpanEncoder:
    def __init__(self, model: TokenizerModel, engine: Engine) -> None:
        self._model, self._engine = model, engine
        self._form = "bytes" if model.kind == "bytes" else token_text_form(model.content)
        self._widths = np.ones(model.vocab_size, np.int64)
        self._is_added = np.zeros(model.vocab_size, np.bool_)
        if self._form and model.kind == "huggingface":
            self._measure_tokens()

    def encode(self, texts: list[str], spans: list[CharSpans]) -> tuple[Encoded, Mask]:
        """The ids, and which of them overlap a span. Spans are of characters, and in order."""
        if not self._form:
            found = [self._with_offsets(*each) for each in zip(texts, spans, strict=True)]
            masks = [np.zeros(0, np.bool_), *(mask for _, mask in found)]
            return Encoded.of([ids for ids, _ in found]), np.concatenate(masks)
        encoded = self._engine.encode(texts)
        firsts = offsets_of(encoded.lengths)
        widths = self._widths[encoded.ids]
        if self._form == "prefixed":
            self._discount_prefixes(encoded, firsts, widths)
        edges = offsets_of(widths)
        bases = edges[firsts].tolist()
        bounds: list[int] = []
        mismatched = []
        for number, (text, own) in enumerate(zip(texts, spans, strict=True)):
            base = bases[number]
            *inner, size = self._byte_positions(text, [*chain.from_iterable(own), len(text)])
            if size == bases[number + 1] - base:
                bounds += [base + position for position in inner]
            else:  # a character was normalised or dropped, or a token swallowed some spaces
                mismatched.append(number)
        starts = edges[:-1]
        # A token that is only the added prefix belongs to the character after it.
        ends = np.maximum(edges[1:], starts + 1) if self._form == "prefixed" else edges[1:]
        mask = _overlapping(starts, ends, bounds)
        for number in mismatched:
            _, own_mask = self._with_offsets(texts[number], spans[number])
            mask[firsts[number] : firsts[number + 1]] = own_mask
        return encoded, mask

    def _byte_positions(self, text: str, positions: list[int]) -> list[int]:
        """`[-1]` if normalization changes the text, so that no size can match."""
        if text.isascii():
            return positions
        if self._form == "nfc" and not unicodedata.is_normalized("NFC", text):
            return [-1]
        size = 0
        return [size := size + len(text[a:b].encode()) for a, b in pairwise([0, *positions])]

    def _with_offsets(self, text: str, spans: CharSpans) -> tuple[list[int], Mask]:
        with failures_as(cannot_encode):
            encoding = self._model.huggingface.encode_batch([text], add_special_tokens=False)[0]
        offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64)
        return encoding.ids, _overlapping(offsets[::2], offsets[1::2], [*chain(*spans)])

    def _measure_tokens(self) -> None:
        tokenizer = self._model.huggingface
        vocab = tokenizer.get_vocab(with_added_tokens=False)
        width = _piece_width if self._form == "prefixed" else len
        self._widths[list(vocab.values())] = list(map(width, vocab))
        for token_id, token in tokenizer.get_added_tokens_decoder().items():
            self._widths[token_id] = len(token.content.encode())
            self._is_added[token_id] = True

    def _discount_prefixes(self, encoded: Encoded, firsts: Counts, widths: Counts) -> None:
        """Each run of text between added tokens starts with a space that the text does not have."""
        added = self._is_added[encoded.ids]
        opens = np.insert(added, 0, True)
        opens[firsts] = True
        widths[opens[:-1] & ~added] -= 1


def _piece_width(piece: str) -> int:
    is_byte = len(piece) == 6 and piece.startswith("<0x") and piece.endswith(">")
    return 1 if is_byte else len(piece.replace("▁", " ").encode())


def _overlapping(starts: Counts, ends: Counts, bounds: list[int]) -> Mask:
    """`bounds` holds each span's start and end in turn."""
    edges = np.array(bounds, np.int64)
    changes = np.zeros(len(starts) + 1, np.int8)
    firsts = np.searchsorted(ends, edges[::2], "right")
    np.add.at(changes, firsts, 1)
    np.add.at(changes, np.maximum(firsts, np.searchsorted(starts, edges[1::2])), -1)
    return np.cumsum(changes[:-1], dtype=np.int8).astype(np.bool_)
