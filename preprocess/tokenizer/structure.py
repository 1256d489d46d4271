"""The parts of a tokenizer.json, and which combinations of them fastokens may run.

A structure is admitted here, or in kernels/pipeline.py, only with a case in
tests/preprocess/tokenizer, which sweeps Unicode through its engine.
"""

from contextlib import suppress
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Raw, Struct

from dprep.formats.errors import TokenizerError

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"

SPLIT_PATTERNS = {
    "llama-3": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    "qwen-2": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    "o200k": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?"
        rf"|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
    ),
}

MISREAD = "'ſ"
"""Only `tokenizers` folds the long s into (?i:'s), so texts that hold this are left to it."""

SavedStep = dict[str, Any]
Model = TypeVar("Model")

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_DIGITS = {"type": "Digits", "individual_digits": True}
_PATTERN_SPLITS: list[list[SavedStep]] = [
    [
        {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False},
        _BYTE_LEVEL | {"use_regex": False},
    ]
    for regex in SPLIT_PATTERNS.values()
]
_FASTOKENS_SPLITS = [[_BYTE_LEVEL], [_BYTE_LEVEL | {"add_prefix_space": True}], *_PATTERN_SPLITS]
_NFC: list[SavedStep] = [{"type": "NFC"}]
_LLAMA_2_NORMALIZER: list[SavedStep] = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]


class NoFastEngine(TokenizerError):
    """What keeps a tokenizer from a fast engine."""


class SavedWordPiece(Struct):
    vocab: dict[str, int]
    unk_token: str
    continuing_subword_prefix: str
    max_input_chars_per_word: int


class SavedUnigram(Struct):
    vocab: list[tuple[str, float]]
    unk_id: int | None
    byte_fallback: bool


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


class _Kind(Struct):
    type: str


class _AddedToken(Struct):
    content: str
    single_word: bool
    normalized: bool


class Structure(Struct):
    """A tokenizer.json as `tokenizers` itself saves it, so that no field is missing."""

    saved_model: Raw = msgspec.field(name="model")
    normalizer: SavedStep | None
    pre_tokenizer: SavedStep | None
    added_tokens: list[_AddedToken]

    @classmethod
    def of(cls, content: bytes) -> "Structure":
        return msgspec.json.decode(content, type=cls)

    def model(self, kind: type[Model]) -> Model:
        return msgspec.json.decode(self.saved_model, type=kind)

    @property
    def kind(self) -> str:
        return self.model(_Kind).type

    @property
    def normalizers(self) -> list[SavedStep]:
        return _steps(self.normalizer, "normalizers")

    @property
    def pre_tokenizers(self) -> list[SavedStep]:
        return _steps(self.pre_tokenizer, "pretokenizers")


def require_plain_bpe(saved: _BpeSettings, *, byte_level: bool) -> None:
    if saved.continuing_subword_prefix or saved.end_of_word_suffix:
        raise NoFastEngine("it marks the parts of words")
    if byte_level and saved.byte_fallback:
        raise NoFastEngine("it mixes byte levels with byte fallback")


def suits_fastokens(structure: Structure) -> bool:
    """Byte-level BPE with a pattern that it has a scanner for. It is slow on the others."""
    added = structure.added_tokens
    raw, normalized = ([t.content for t in added if t.normalized is kind] for kind in (False, True))
    if structure.kind != "BPE" or structure.pre_tokenizers not in _FASTOKENS_SPLITS:
        return False
    require_plain_bpe(structure.model(_BpeSettings), byte_level=True)
    return (
        structure.normalizers in ([], _NFC)
        and not any(token.single_word for token in added)
        and not _overlap(raw, normalized)
    )


def fallback_ids(vocab: dict[str, int]) -> list[int]:
    try:
        return [vocab[f"<0x{byte:02X}>"] for byte in range(256)]
    except KeyError:
        raise NoFastEngine("its byte fallback lacks some bytes") from None


def token_text_form(content: bytes) -> Literal["bytes", "nfc", "prefixed"] | None:
    """What a text's tokens add up to: its bytes, its NFC form, or it after Llama 2's prefix."""
    structure = Structure.of(content)
    if structure.kind != "BPE":
        return None
    normalizers, splits = structure.normalizers, structure.pre_tokenizers
    with suppress(NoFastEngine):
        require_plain_bpe(structure.model(_BpeSettings), byte_level=bool(splits))
        if splits in ([_BYTE_LEVEL], [_DIGITS, _BYTE_LEVEL], *_PATTERN_SPLITS):
            return "nfc" if normalizers == _NFC else None if normalizers else "bytes"
        if normalizers == _LLAMA_2_NORMALIZER and not splits:
            saved = structure.model(SavedBpe)
            fallback_ids(saved.vocab)
            if saved.byte_fallback and not any(t.normalized for t in structure.added_tokens):
                return "prefixed"
    return None


def _steps(step: SavedStep | None, members: str) -> list[SavedStep]:
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [inner for member in step[members] for inner in _steps(member, members)]
    return [{key: value for key, value in step.items() if key != "trim_offsets"}]


def _overlap(some: list[str], others: list[str]) -> bool:
    """Whether a match of one kind could share a character with a match of the other."""

    def runs_into(lefts: list[str], rights: list[str]) -> bool:
        whole = set(rights)
        starts = {right[:end] for right in rights for end in range(1, len(right) + 1)}
        tails = {left[start:] for left in lefts for start in range(len(left))}
        return not tails.isdisjoint(starts) or any(
            tail[:end] in whole for tail in tails for end in range(1, len(tail))
        )

    return bool(some and others) and (runs_into(some, others) or runs_into(others, some))
