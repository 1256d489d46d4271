"""Text to ids. Every engine encodes on its caller's thread, and adds no BOS or EOS."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dprep.formats.corpus.packed import PackedTexts
from dprep.formats.errors import InputError, TokenizerError, excerpt
from dprep.formats.tokens.store import Counts, Tokens, offsets_of
from dprep.preprocess.tokenizer.model import TokenizerModel, failures_as
from dprep.preprocess.tokenizer.structure import AddedToken, NoFastEngine, Structure

# `tokenizers` is so slow that checking one character for every 6,000 tokens costs about 3%.
_TOKENS_PER_CHECKED_CHAR = 6000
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

    def encode(self, texts: Sequence[str]) -> Encoded:
        """Raises `InputError` if one of the texts cannot be encoded."""
        raise NotImplementedError

    def count_special(self, model: TokenizerModel, texts: Sequence[str]) -> Counter[str]:
        """How often the text of each special token occurs."""
        searched = texts if model.special_tokens else []
        return Counter(chain.from_iterable(map(model.special_pattern.findall, searched)))


def choose_engine(model: TokenizerModel, *, parse_special: bool, fast: bool) -> Engine:
    match model.kind:
        case "bytes":
            return _Bytes()
        case "numbers":
            return _Numbers(model.vocab_size)
    reference = (_SentencePiece if model.kind == "sentencepiece" else _Tokenizers)(
        model, parse_special
    )
    try:
        if not fast:
            raise NoFastEngine("--no-fast was given")
        return _Kernels(model, parse_special, reference)
    except NoFastEngine as reason:
        reference.note = reason.message
        return reference


class _Bytes(Engine):
    name = "bytes"

    def encode(self, texts: Sequence[str]) -> Encoded:
        rows = [text.encode() for text in texts]
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return Encoded(np.frombuffer(b"".join(rows), np.uint8), lengths)


class _Numbers(Engine):
    """Megatron's NullTokenizer: the text is the ids, with one space between them."""

    name = "numbers"

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def encode(self, texts: Sequence[str]) -> Encoded:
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

    def encode(self, texts: Sequence[str]) -> Encoded:
        rows = self._pieces.encode(list(texts), num_threads=1) if texts else []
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
        # Our threads each take a block. Its own pool would only fight them for cores.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self._tokenizer = model.huggingface if parse_special else replace(model).huggingface
        self._tokenizer.encode_special_tokens = not parse_special

    def encode(self, texts: Sequence[str]) -> Encoded:
        with failures_as(cannot_encode):
            encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return Encoded.of([encoding.ids for encoding in encodings])


class _Kernels(Engine):
    """Never trusted alone: probed when loaded, and sampled against the reference in every batch."""

    name = "numba"

    def __init__(self, model: TokenizerModel, parse_special: bool, reference: Engine) -> None:
        from dprep.preprocess.tokenizer import pieces
        from dprep.preprocess.tokenizer.kernels import added, pipeline

        if model.kind == "sentencepiece":
            structure = pieces.structure_of(model, parse_special)
        else:
            structure = Structure.of(model.content)
        self._reference, self._run = reference, pipeline.build(model, structure, parse_special)
        special = {text: AddedToken(id_, text) for text, id_ in model.special_tokens}
        self._special = added.AddedTokens(special) if special else None
        probed = probes([token.content for token in structure.added_tokens])
        for texts in probed[: len(AWKWARD)], probed[len(AWKWARD) :]:
            try:
                found = self._encode(texts)
            except NoFastEngine:  # the reference would take such a block
                continue
            with failures_as(lambda error: NoFastEngine(str(error))):
                if not all(map(np.array_equal, found, reference.encode(texts))):
                    raise NoFastEngine(f"{self.name} gives other ids on a probe string")

    def encode(self, texts: Sequence[str]) -> Encoded:
        if not texts:
            return Encoded.of([])
        try:
            self._check_sample(texts, encoded := self._encode(texts))
        except NoFastEngine:
            return self._reference.encode(texts)
        return encoded

    def count_special(self, model: TokenizerModel, texts: Sequence[str]) -> Counter[str]:
        found = self._special.find(PackedTexts.of(texts).text)[1].tolist() if self._special else []
        return Counter(model.special_tokens[number][0] for number in found)

    def _encode(self, texts: Sequence[str]) -> Encoded:
        ids, offsets = self._run(PackedTexts.of(texts))
        return Encoded(ids, np.diff(offsets))

    def _check_sample(self, texts: Sequence[str], encoded: Encoded) -> None:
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
        if not np.array_equal(found, self._reference.encode([text]).ids):
            raise TokenizerError(
                f"{self.name} and {self._reference.name} give different ids for {excerpt(text)}",
                "No shard of this job can be trusted. Run it again with --no-fast --overwrite.",
            )


def cannot_encode(error: BaseException) -> InputError:
    return InputError(f"the tokenizer cannot encode this text: {error}")


def probes(added_tokens: Sequence[str]) -> list[str]:
    """The awkward strings, and a sample of the added tokens in awkward contexts."""
    step = len(added_tokens) // _MAX_ADDED_TOKENS + 1
    in_context = [f"{t}a{t}b {t} c  {t}  \n{t}{t}\u0301{t[:-1]}" for t in added_tokens[::step]]
    return [*AWKWARD, *in_context]
