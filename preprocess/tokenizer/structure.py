"""The tokenizer structures on which fastokens has been shown to give `tokenizers`' ids.

A structure is admitted here only with a case in tests/preprocess/tokenizer/test_engines.py,
which sweeps Unicode through both engines.
"""

from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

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

Step = dict[str, Any]

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_BYTE_LEVEL_SPLITS: list[list[Step]] = [
    [_BYTE_LEVEL],
    [_BYTE_LEVEL | {"add_prefix_space": True}],
    [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL],
    *(
        [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False},
            _BYTE_LEVEL | {"use_regex": False},
        ]
        for regex in SPLIT_PATTERNS.values()
    ),
]
_LLAMA_2_NORMALIZER: list[Step] = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]


class _AddedToken(Struct):
    content: str
    single_word: bool
    normalized: bool


class _Model(Struct):
    type: str
    vocab: Raw
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    byte_fallback: bool = False


class _Structure(Struct):
    model: _Model
    normalizer: Step | None
    pre_tokenizer: Step | None
    added_tokens: list[_AddedToken]


def why_not_fast(content: bytes) -> str | None:
    """What keeps a saved tokenizer from the fast engine, or None if nothing does."""
    saved = msgspec.json.decode(content, type=_Structure)
    model, added = saved.model, saved.added_tokens
    if model.type != "BPE":
        return f"it is a {model.type} model"
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        return "it marks the parts of words"
    if any(token.single_word for token in added):
        return "it has single-word added tokens"
    if _overlap(*([t.content for t in added if t.normalized is kind] for kind in (True, False))):
        return "its normalized and raw added tokens overlap"
    normalizer = _steps(saved.normalizer, "normalizers")
    splits = _steps(saved.pre_tokenizer, "pretokenizers")
    if normalizer in ([], [{"type": "NFC"}]) and splits in _BYTE_LEVEL_SPLITS:
        return "it mixes byte levels with byte fallback" if model.byte_fallback else None
    if normalizer == _LLAMA_2_NORMALIZER and not splits and not any(t.normalized for t in added):
        vocab = msgspec.json.decode(model.vocab, type=dict[str, int])
        if model.byte_fallback and all(f"<0x{byte:02X}>" in vocab for byte in range(256)):
            return None
    return "its normalizer and pre-tokenizer are not among those proven exact"


def spelling_of(content: bytes) -> Literal["bytes", "nfc", "prefixed"] | None:
    """How tokens spell their text, if they add nothing to it but Llama 2's spaces."""
    if why_not_fast(content):
        return None
    saved = msgspec.json.decode(content, type=_Structure)
    normalizer = _steps(saved.normalizer, "normalizers")
    if normalizer == _LLAMA_2_NORMALIZER:
        return "prefixed"
    if any(step.get("add_prefix_space") for step in _steps(saved.pre_tokenizer, "pretokenizers")):
        return None
    return "nfc" if normalizer else "bytes"


def _steps(step: Step | None, members: str) -> list[Step]:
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
