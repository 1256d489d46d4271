"""Text to ids. Every engine encodes on its caller's thread, and adds no BOS or EOS."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from dprep.formats.errors import InputError, TokenizerError, excerpt
from dprep.formats.tokens.store import Counts, Tokens, offsets_of
from dprep.preprocess.tokenizer.fast_loading import disable_thread_pools, load_fastokens
from dprep.preprocess.tokenizer.model import TokenizerModel, failures_as
from dprep.preprocess.tokenizer.structure import MISREAD, NoFastEngine, Structure, suits_fastokens

# `tokenizers` is so slow that checking one character for every 1,600 tokens costs about 3%.
_TOKENS_PER_CHECKED_CHAR = 1600
_MIN_CHECKED, _MAX_CHECKED = 64, 1 << 20
_MAX_ADDED_TOKENS = 64

AWKWARD = (
    "Hello, world! It's 2024; they'll've DON'T 'S\t's",
    " leading,  doubled   and trailing spaces  ",
    " ",
    "\n\n5\r\n\r\n\t.o\n\n\x0b \n x\u00a0\u2003y\u3000\u2028\x85",
    "".join(f".{chr(code)}" for code in range(0x100)),
    "1234567890123 3.14 ٣٤٥ ²½ Ⅷ 21",
    "cafe\u0301 café a\u07fd\u0301 \u200d\u0323 \u1100\u1161\u11a8 \u212b ﬁ İſ",
    "\u088f's \U000323b0's \u0378 a\u061d \ufeff\ufffd\ue000\U0010ffff",
    "日本語のテキスト、中文。한국어 Привет мир नमस्ते ภาษาไทย مرحبا",
    "👩‍👩‍👧‍👦 🏳️‍🌈 🇫🇷 ▁ Ġ <0x41>",
    "def f(x):\n    return {'a': x//2}  # CamelCaseHTTPServer\n",
    "a" * 300 + " " * 300 + "=" * 300 + "\n" * 70,
)


class Encoded(NamedTuple):
    ids: Tokens
    lengths: Counts

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Encoded":
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(np.fromiter(chain.from_iterable(rows), np.uint32, lengths.sum()), lengths)


class Engine:
    name: str
    note = ""
    """Why a faster engine was passed over."""

    def encode(self, texts: list[str]) -> Encoded:
        """Raises `InputError` if one of the texts cannot be encoded."""
        raise NotImplementedError


def choose_engine(model: TokenizerModel, *, parse_special: bool, fast: bool) -> Engine:
    match model.kind:
        case "bytes":
            return _Bytes()
        case "numbers":
            return _Numbers(model.vocab_size)
        case "sentencepiece":
            return _SentencePiece(model, parse_special)
    disable_thread_pools()
    reference = _Tokenizers(model, parse_special)
    try:
        if not fast:
            raise NoFastEngine("--no-fast was given")
        structure = Structure.of(model.content)
        if suits_fastokens(structure):
            engine: _FastEngine = _Fastokens(model, reference)
        else:
            engine = _Kernels(model, structure, reference)
        engine.probe(model)
    except NoFastEngine as reason:
        reference.note = reason.message
        return reference
    return engine


class _Bytes(Engine):
    name = "bytes"

    def encode(self, texts: list[str]) -> Encoded:
        rows = [text.encode() for text in texts]
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return Encoded(np.frombuffer(b"".join(rows), np.uint8), lengths)


class _Numbers(Engine):
    """Megatron's NullTokenizer: the text is the ids, with one space between them."""

    name = "numbers"

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def encode(self, texts: list[str]) -> Encoded:
        with suppress(ValueError, OverflowError):
            encoded = Encoded.of([[int(word) for word in text.split(" ")] for text in texts])
            if encoded.ids.max(initial=0) < self._vocab_size:
                return encoded
        raise InputError(f"expected ids from 0 to {self._vocab_size - 1}, one space apart")


class _SentencePiece(Engine):
    name = "sentencepiece"

    def __init__(self, model: TokenizerModel, parse_special: bool) -> None:
        self._pieces = model.sentencepiece
        self._special = dict(model.special_tokens) if parse_special else {}
        self._pattern = model.special_pattern

    def encode(self, texts: list[str]) -> Encoded:
        rows = self._pieces.encode(texts, num_threads=1) if texts else []
        if self._special:
            for number, text in enumerate(texts):
                if len(parts := self._pattern.split(text)) > 1:
                    rows[number] = list(chain.from_iterable(map(self._encode_part, parts)))
        return Encoded.of(rows)

    def _encode_part(self, part: str) -> list[int]:
        return [self._special[part]] if part in self._special else list(self._pieces.encode(part))


class _Tokenizers(Engine):
    name = "tokenizers"

    def __init__(self, model: TokenizerModel, parse_special: bool) -> None:
        self.parse_special = parse_special
        self._tokenizer = model.huggingface
        if not parse_special:
            self._tokenizer = type(self._tokenizer).from_buffer(model.content)
            self._tokenizer.encode_special_tokens = True

    def rows(self, texts: list[str]) -> list[list[int]]:
        with failures_as(cannot_encode):
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode(self, texts: list[str]) -> Encoded:
        return Encoded.of(self.rows(texts))


class _FastEngine(Engine):
    """Never trusted alone: probed when loaded, and sampled against `tokenizers` in every batch."""

    _reference: _Tokenizers

    def _encode(self, texts: list[str]) -> Encoded:
        raise NotImplementedError

    def probe(self, model: TokenizerModel) -> None:
        added = model.huggingface.get_added_tokens_decoder()
        texts = probes([added[token_id].content for token_id in sorted(added)])
        with failures_as(self._cannot_run):
            found, expected = self._encode(texts), self._reference.encode(texts)
        if not all(map(np.array_equal, found, expected)):
            raise NoFastEngine(f"{self.name} gives other ids on a probe string")

    def encode(self, texts: list[str]) -> Encoded:
        if not texts:
            return Encoded.of([])
        try:
            with failures_as(self._cannot_run):
                encoded = self._encode(texts)
        except NoFastEngine:
            return self._reference.encode(texts)
        self._check_sample(texts, encoded)
        return encoded

    def _cannot_run(self, error: BaseException) -> NoFastEngine:
        return NoFastEngine(f"{self.name} cannot run it ({error})")

    def _check_sample(self, texts: list[str], encoded: Encoded) -> None:
        # The token count is as good as a random number, and the same on every run.
        seed = len(encoded.ids)
        chosen, budget = seed % len(texts), max(_MIN_CHECKED, seed // _TOKENS_PER_CHECKED_CHAR)
        text = texts[chosen]
        budget = min(budget, _MAX_CHECKED)
        # The longer a document, the less often it is checked whole.
        if len(text) <= _MAX_CHECKED and seed % max(1, len(text)) < budget:
            start, end = offsets_of(encoded.lengths)[chosen : chosen + 2]
            found = encoded.ids[start:end]
        else:
            start = seed % (len(text) - budget + 1)
            text = text[start : start + budget]
            found = self._encode([text]).ids
        if found.tolist() != self._reference.rows([text])[0]:
            raise TokenizerError(
                f"{self.name} and tokenizers give different ids for {excerpt(text)}",
                "No shard of this job can be trusted. Run it again with --no-fast --overwrite.",
            )


class _Kernels(_FastEngine):
    name = "numba"

    def __init__(self, model: TokenizerModel, structure: Structure, reference: _Tokenizers) -> None:
        from dprep.preprocess.tokenizer.kernels import pipeline

        self._reference = reference
        self._pipeline = pipeline.Pipeline(model, structure, reference.parse_special)

    def _encode(self, texts: list[str]) -> Encoded:
        return Encoded(*self._pipeline.encode(texts))


class _Fastokens(_FastEngine):
    name = "fastokens"

    def __init__(self, model: TokenizerModel, reference: _Tokenizers) -> None:
        self._reference = reference
        with failures_as(self._cannot_run):
            self._tokenizer, has_dummy_ids = load_fastokens(model)
        self._first_dummy_id = model.vocab_size if has_dummy_ids else None

    def encode(self, texts: list[str]) -> Encoded:
        checked = super().encode
        runs = [
            (self._reference.encode if misread else checked)(list(run))
            for misread, run in groupby(texts, _is_misread)
        ] or [Encoded.of([])]
        return runs[0] if len(runs) == 1 else Encoded(*map(np.concatenate, zip(*runs, strict=True)))

    def _encode(self, texts: list[str]) -> Encoded:
        ids, offsets = self._tokenizer.encode_batch_flat(
            texts, split_special_tokens=not self._reference.parse_special
        )
        flat, edges = np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")
        if self._first_dummy_id is None or flat.max(initial=0) < self._first_dummy_id:
            return Encoded(flat, np.diff(edges))
        rows = np.split(flat, edges[1:-1])
        places = np.flatnonzero(flat >= self._first_dummy_id)
        for number in np.unique(np.searchsorted(edges, places, "right") - 1):
            rows[number] = self._reference.encode([texts[number]]).ids
        return Encoded(np.concatenate(rows), np.fromiter(map(len, rows), np.int64))


def _is_misread(text: str) -> bool:
    return MISREAD[-1] in text and MISREAD in text  # one character is much faster to find


def cannot_encode(error: BaseException) -> InputError:
    return InputError(f"the tokenizer cannot encode this text: {error}")


def probes(added_tokens: Sequence[str]) -> list[str]:
    """The awkward strings, and a sample of the added tokens in awkward contexts."""
    step = len(added_tokens) // _MAX_ADDED_TOKENS + 1
    in_context = [f"{t}a{t}b {t} c  {t}  \n{t}{t}\u0301{t[:-1]}" for t in added_tokens[::step]]
    return [*AWKWARD, *in_context]
