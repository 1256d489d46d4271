"""Which tokens overlap given spans of a text.

Only `tokenizers` reports offsets, and it is slow. Where a text is exactly its tokens, one
after another, their widths tell the same.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import numpy.typing as npt

from dprep.formats.tokens.store import Counts, Tokens, offsets_of
from dprep.preprocess.tokenizer.chat.records import size_of
from dprep.preprocess.tokenizer.engines import Encoded, Engine, cannot_encode
from dprep.preprocess.tokenizer.kernels.tables import Arrays, saved_arrays
from dprep.preprocess.tokenizer.model import TokenizerModel, failures_as
from dprep.preprocess.tokenizer.structure import BYTE_ALPHABET, fallback_ids, token_text_form

CharSpans = Sequence[tuple[int, int]]
Mask = npt.NDArray[np.bool_]


class SpanEncoder:
    def __init__(self, model: TokenizerModel, engine: Engine) -> None:
        self._model, self._engine = model, engine
        self._form = "bytes" if model.kind == "bytes" else token_text_form(model.content)
        self.normalises = self._form == "nfc"
        if model.kind == "bytes":
            self._continues = np.isin(np.arange(model.vocab_size), range(0x80, 0xC0))
            self._widths = (~self._continues).astype(np.int32)
        elif self._form:
            tables = saved_arrays(self._measure_tokens, "widths", model.checksum)
            self._widths, self._continues, self._is_added = tables

    def encode(
        self, texts: Sequence[str], spans: Sequence[CharSpans], sizes: list[int] | None = None
    ) -> tuple[Encoded, Mask]:
        """The ids, and which of them overlap a span. Spans are of characters, and in order.

        `sizes` are those of `size_of`, if they are known.
        """
        if not any(spans):
            encoded = self._engine.encode(texts)
            return encoded, np.zeros(len(encoded.ids), np.bool_)
        if not self._form:
            found = [self._with_offsets(*each) for each in zip(texts, spans, strict=True)]
            return Encoded.of([ids for ids, _ in found]), np.concatenate([m for _, m in found])
        encoded = self._engine.encode(texts)
        firsts, ids = offsets_of(encoded.lengths), encoded.ids
        sizes = sizes or [size_of(text, self.normalises) for text in texts]
        widths = self._widths.take(ids)
        if self._form == "prefixed":
            self._discount_prefixes(encoded, firsts, widths)
        edges = offsets_of(widths)
        # A character may have been normalised or dropped, or a token may have swallowed spaces.
        adds_up = np.diff(edges[firsts]) == sizes
        counts = np.fromiter(map(len, spans), np.int64, len(spans))
        bounds = _as_array(chain.from_iterable(spans)) + edges[firsts[:-1]].repeat(counts)[:, None]
        begins, ends = bounds[adds_up.repeat(counts)].T
        starts = np.searchsorted(edges[1:], begins, "right")
        stops = np.searchsorted(edges[:-1], ends)
        while (inside := (stops < len(ids)) & self._begin_inside(ids, edges, stops, ends)).any():
            stops += inside
        if self._form == "prefixed":  # a token that is only the prefix belongs to what follows
            starts -= (
                (starts > 0) & (edges[starts - 1] == begins) & ~self._continues[ids[starts - 1]]
            )
        mask = _covered(starts, stops, len(ids))
        for number in np.flatnonzero(~adds_up).tolist():
            _, own_mask = self._with_offsets(texts[number], spans[number])
            mask[firsts[number] : firsts[number + 1]] = own_mask
        return encoded, mask

    def _begin_inside(self, ids: Tokens, edges: Counts, tokens: Counts, ends: Counts) -> Mask:
        """Whether each of the tokens holds some of the character before its end."""
        inside: Mask = self._continues[ids.take(tokens, mode="clip")] & (edges[tokens] == ends)
        return inside

    def _with_offsets(self, text: str, spans: CharSpans) -> tuple[list[int], Mask]:
        with failures_as(cannot_encode):
            encoding = self._model.huggingface.encode_batch([text], add_special_tokens=False)[0]
        offsets, bounds = _as_array(encoding.offsets), _as_array(spans)
        starts = np.searchsorted(offsets[:, 1], bounds[:, 0], "right")
        stops = np.searchsorted(offsets[:, 0], bounds[:, 1])
        return encoding.ids, _covered(starts, stops, len(offsets))

    def _measure_tokens(self) -> Arrays:
        """By id: how many characters begin in it, whether it begins inside one, and whether it is
        an added token."""
        tokenizer, size = self._model.huggingface, self._model.vocab_size
        widths, continues, is_added = np.ones(size, np.int32), *np.zeros((2, size), np.bool_)
        vocab = tokenizer.get_vocab(with_added_tokens=False)
        ids, lengths = np.array([*vocab.values()]), np.array([*map(len, vocab)])
        if self._form in ("prefixed", "pieces"):
            widths[ids] = lengths
            continuing = (bytes_ := fallback_ids(vocab))[0x80:0xC0]
            widths[bytes_], widths[continuing], continues[continuing] = 1, 0, True
        else:
            letters = np.frombuffer(f"{''.join(vocab)} ".encode("utf-32-le"), "<u4")
            inner = np.isin(letters, [*map(ord, BYTE_ALPHABET[0x80:0xC0])])
            edges = offsets_of(lengths)
            widths[ids], continues[ids] = np.diff(offsets_of(~inner)[edges]), inner[edges[:-1]]
        for id_, token in tokenizer.get_added_tokens_decoder().items():
            widths[id_], continues[id_], is_added[id_] = len(token.content), False, True
        return widths, continues, is_added

    def _discount_prefixes(self, encoded: Encoded, firsts: Counts, widths: Tokens) -> None:
        """Each run of text between added tokens starts with a space that the text does not have."""
        added = self._is_added[encoded.ids]
        opens = np.insert(added, 0, True)
        opens[firsts] = True
        widths[opens[:-1] & ~added] -= 1


def _as_array(spans: Iterable[tuple[int, int]]) -> Counts:
    return np.fromiter(chain.from_iterable(spans), np.int64).reshape(-1, 2)


def _covered(starts: Counts, stops: Counts, size: int) -> Mask:
    """Two ranges in a row may share a token."""
    edges = np.maximum.accumulate(np.column_stack([starts, stops]).ravel())
    return np.resize([False, True], len(edges) + 1).repeat(np.diff(edges, prepend=0, append=size))
