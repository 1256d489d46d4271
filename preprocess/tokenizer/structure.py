"""The parts of a tokenizer, in the terms of a tokenizer.json.

kernels/pipeline.py admits a step only with a case in tests/preprocess/tokenizer, which sweeps
Unicode through it.
"""

from contextlib import suppress
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Raw, Struct

from dprep.formats.errors import TokenizerError

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
_SPARE = iter(range(0x100, 0x200))
BYTE_ALPHABET = "".join(chr(byte if byte in _PRINTABLE else next(_SPARE)) for byte in range(256))
"""Byte-level tokens write the unprintable bytes as the characters from U+0100 on."""

SavedStep = dict[str, Any]
Model = TypeVar("Model")

_NFC: list[SavedStep] = [{"type": "NFC"}]
_LLAMA_2_NORMALIZER: list[SavedStep] = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]


class NoFastEngine(TokenizerError):
    """What keeps a tokenizer from the fast engine."""


class SavedWordPiece(Struct):
    vocab: dict[str, int]
    unk_token: str
    continuing_subword_prefix: str
    max_input_chars_per_word: int


class SavedUnigram(Struct):
    vocab: list[tuple[str, float]]
    unk_id: int | None
    byte_fallback: bool
    # Only a SentencePiece model has these.
    reserved: frozenset[int] = frozenset()
    """The pieces that no text matches."""
    single_precision: bool = False


class _BpeSettings(Struct):
    unk_token: str | None
    continuing_subword_prefix: str | None
    end_of_word_suffix: str | None
    fuse_unk: bool
    byte_fallback: bool
    ignore_merges: bool


class SavedBpe(_BpeSettings):
    vocab: dict[str, int]
    merges: list[tuple[str, str]]
    ranks: list[int] | None = None
    """Of each merge, in a SentencePiece model, where several may share one."""


class AddedToken(Struct):
    id: int
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class _Kind(Struct):
    type: str


class _Saved(Struct):
    model: Raw
    normalizer: SavedStep | None
    pre_tokenizer: SavedStep | None
    added_tokens: list[AddedToken]


class Structure(Struct):
    kind: str
    normalizers: list[SavedStep]
    pre_tokenizers: list[SavedStep]
    added_tokens: list[AddedToken]
    model: Any
    """From one of the classes above to the model in that form. It is slow."""

    @classmethod
    def of(cls, content: bytes) -> "Structure":
        """A tokenizer.json as `tokenizers` itself saves it, so that no field is missing."""
        saved = msgspec.json.decode(content, type=_Saved)

        def model(kind: type[Model]) -> Model:
            return msgspec.json.decode(saved.model, type=kind)

        steps = (
            _steps(saved.normalizer, "normalizers"),
            _steps(saved.pre_tokenizer, "pretokenizers"),
        )
        return cls(model(_Kind).type, *steps, saved.added_tokens, model)


def require_plain_bpe(saved: _BpeSettings, *, byte_level: bool) -> None:
    if saved.continuing_subword_prefix or saved.end_of_word_suffix:
        raise NoFastEngine("it marks the parts of words")
    if byte_level and saved.byte_fallback:
        raise NoFastEngine("it mixes byte levels with byte fallback")


def fallback_ids(vocab: dict[str, int]) -> list[int]:
    try:
        return [vocab[f"<0x{byte:02X}>"] for byte in range(256)]
    except KeyError:
        raise NoFastEngine("its byte fallback lacks some bytes") from None


def token_text_form(content: bytes) -> Literal["bytes", "nfc", "prefixed", "pieces"] | None:
    """What a text's tokens add up to: its bytes, its NFC form, it after Llama 2's prefix, or it.

    Where a split drops some of a text, they add up to less. Pieces add up to more where Metaspace
    puts a space first.
    """
    structure = Structure.of(content)
    if structure.kind != "BPE":
        return None
    normalizers, splits = structure.normalizers, structure.pre_tokenizers
    with suppress(NoFastEngine):
        require_plain_bpe(
            structure.model(_BpeSettings), byte_level=any(s["type"] == "ByteLevel" for s in splits)
        )
        others = [step for step in splits if step["type"] not in ("Split", "Digits", "Punctuation")]
        if [(step["type"], step.get("add_prefix_space")) for step in others] == [
            ("ByteLevel", False)
        ]:
            return "nfc" if normalizers == _NFC else None if normalizers else "bytes"
        added = structure.added_tokens
        if normalizers == _LLAMA_2_NORMALIZER and not splits:
            form: Literal["prefixed", "pieces"] = "prefixed"
        elif normalizers in ([], _LLAMA_2_NORMALIZER[1:]) and all(map(_keeps_text, splits)):
            form = "pieces"
        else:
            return None
        saved = structure.model(SavedBpe)
        fallback_ids(saved.vocab)
        # Spaces that a token swallows could make up for one that is added.
        swallows = form == "pieces" and any(token.lstrip or token.rstrip for token in added)
        if saved.byte_fallback and not (swallows or any(token.normalized for token in added)):
            return form
    return None


def _keeps_text(step: SavedStep) -> bool:
    if step["type"] == "Metaspace":
        return bool(step["prepend_scheme"] != "always")
    return bool(step["type"] == "Split" and step["behavior"] != "Removed")


def _steps(step: SavedStep | None, members: str) -> list[SavedStep]:
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [inner for member in step[members] for inner in _steps(member, members)]
    return [{key: value for key, value in step.items() if key != "trim_offsets"}]
