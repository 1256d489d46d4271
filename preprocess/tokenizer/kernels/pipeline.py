"""From a tokenizer's structure to the steps that run it. What is not named here is refused.

The cache of words comes as early as it can. The steps after it see only words that are new.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from dprep.formats.corpus.packed import PackedTexts
from dprep.preprocess.tokenizer.kernels.added import AddedTokens
from dprep.preprocess.tokenizer.kernels.bpe import Bpe
from dprep.preprocess.tokenizer.kernels.classes import DIGIT, PUNCTUATION, WORD, tokenizer_with
from dprep.preprocess.tokenizer.kernels.clusters import ClusterNormalizer
from dprep.preprocess.tokenizer.kernels.common_splits import DIGITS_IN_A_WORD, CommonSplitter
from dprep.preprocess.tokenizer.kernels.edits import Prepend, Replace, to_byte_alphabet
from dprep.preprocess.tokenizer.kernels.merging import ABSORBED
from dprep.preprocess.tokenizer.kernels.regex import ANY, literal
from dprep.preprocess.tokenizer.kernels.splits import PairSplitter, RegexSplitter, Splitter
from dprep.preprocess.tokenizer.kernels.tables import Arrays, saved_arrays
from dprep.preprocess.tokenizer.kernels.text import FIRST_MARKER, Flags, Ids, Ints, Step
from dprep.preprocess.tokenizer.kernels.unigram import Unigram
from dprep.preprocess.tokenizer.kernels.word_cache import Encode, WordCache
from dprep.preprocess.tokenizer.kernels.wordpiece import WordPiece
from dprep.preprocess.tokenizer.model import TokenizerModel
from dprep.preprocess.tokenizer.structure import (
    GPT2_PATTERN,
    AddedToken,
    NoFastEngine,
    SavedBpe,
    SavedStep,
    SavedUnigram,
    SavedWordPiece,
    Structure,
)

CLUSTER_NORMALIZERS = (
    *("BertNormalizer", "Precompiled", "Lowercase", "StripAccents"),
    *("NFC", "NFD", "NFKC", "NFKD"),
)
WORD_PATTERNS = {
    "BertPreTokenizer": rf"{PUNCTUATION}|(?:(?!{PUNCTUATION})\S)+",
    "Whitespace": rf"{WORD}+|(?:(?!{WORD})\S)+",
    "WhitespaceSplit": r"\S+",
}
_LEAST_SAVED = 5000
"""A smaller vocabulary's tables are made in no time."""
_LATER_WORDS = 1 << 16


def build(model: TokenizerModel, structure: Structure, parse_special: bool) -> Encode:
    """Raises `NoFastEngine` if a step has no kernel."""
    if model.vocab_size > ABSORBED:
        raise NoFastEngine("it has over a million tokens")
    splits = structure.pre_tokenizers
    byte_level = structure.kind == "BPE" and bool(splits) and splits[-1]["type"] == "ByteLevel"
    raw, normalized = (
        [AddedTokens(t, parse_special)] if t else [] for t in _added(model, structure)
    )
    steps: list[Step] = [*raw]
    for step in structure.normalizers:
        steps += normalizer(step)
    steps += normalized
    for number, step in enumerate(splits):
        steps += pre_tokenizer(step, steps, is_first=not (number or structure.normalizers))
    steps = steps[:-1] if byte_level else steps  # BPE's kernel takes the bytes as they are
    encode = _word_encoder(model, structure, byte_level)
    if isinstance(encode, Bpe) and not any(isinstance(step, Splitter) for step in steps):
        steps = _with_cuts(steps, encode.cuts)
    return _chain(steps, encode)


def _chain(steps: list[Step], encode: Encode, **room: int) -> Encode:
    """Steps, a splitter, and a cache in front of all the rest."""
    splitters = [step for step in steps if isinstance(step, Splitter)] or [RegexSplitter(f"{ANY}+")]
    sample = PackedTexts.of(["one two"]).text
    chosen = next((s for s in splitters if len(s.words(sample).starts) > 2), splitters[-1])
    place = steps.index(chosen) if chosen in steps else len(steps)
    if later := steps[place + 1 :]:
        encode = _chain(later, encode, max_words=_LATER_WORDS)
    cache = WordCache(encode, **room)

    def run(texts: PackedTexts) -> tuple[Ids, Ints]:
        text = texts.text
        for step in steps[:place]:
            text = step(text)
        return cache.look_up(text, chosen.words(text))

    return run


def _with_cuts(steps: list[Step], cuts: Flags) -> list[Step]:
    """Without a pre-tokenizer, cuts that change no id make words that are short enough to cache.

    They are made before the last steps if those allow it, since that is less work.
    """
    cuts, place = cuts.copy(), len(steps)
    while place:
        match steps[place - 1]:
            case AddedTokens(tokens=tokens) if place > 1 and not any(
                token.lstrip or token.rstrip or token.single_word for token in tokens.values()
            ):
                for text in (np.frombuffer(token.encode(), np.uint8) for token in tokens):
                    cuts[text[1:], text[:-1]] = False
            case Replace(old=str(old), new=new) if len(old.encode()) == 1 and new:
                cuts[ord(old)] = cuts[new.encode()[0]]
                cuts[:, ord(old)] = cuts[:, new.encode()[-1]]
            case _:
                break
        place -= 1
    return (
        [*steps[:place], PairSplitter(cuts), *steps[place:]] if cuts[:FIRST_MARKER].any() else steps
    )


def _added(model: TokenizerModel, structure: Structure) -> list[dict[str, AddedToken]]:
    """Those found in the raw text and those found in the normalized, by their text there."""
    added = structure.added_tokens
    normalize: Callable[[str], str] = str
    if model.kind == "huggingface" and structure.normalizers:
        normalize = model.huggingface.normalizer.normalize_str
    raw = {token.content: token for token in added if not token.normalized}
    normalized = {normalize(token.content): token for token in added if token.normalized}
    if len(raw) + len(normalized) < len(added) or "" in raw or "" in normalized:
        raise NoFastEngine("its added tokens are not distinct once normalized")
    for kind in raw, normalized:
        if any(token.rstrip for token in kind.values()) and any(text[0].isspace() for text in kind):
            raise NoFastEngine("one added token may strip the spaces that another starts with")
    return [raw, normalized]


def normalizer(step: SavedStep) -> Iterator[Step]:
    match step:
        case {"type": kind} if kind in CLUSTER_NORMALIZERS:
            normalize = tokenizer_with(normalizer=step).normalizer.normalize_str
            yield ClusterNormalizer(normalize, repr(step))
        case {"type": "SentencePiece", "normalize": normalize, "key": key, "spared": spared}:
            yield ClusterNormalizer(normalize, key, AddedTokens(spared) if spared else None)
        case {"type": "Prepend", "prepend": prefix}:
            yield Prepend(prefix)
        case {"type": "Replace", "pattern": pattern, "content": new}:
            yield Replace(_regex(pattern), new, pattern.get("String"))
        case {"type": "Strip", "strip_left": left, "strip_right": right}:
            if sides := [r"\A\s+"] * left + [r"\s+\z"] * right:
                yield Replace("|".join(sides), "")
        case _:
            raise NoFastEngine(f"its {step['type']} normalizer is not among those proven exact")


def pre_tokenizer(
    step: SavedStep, earlier: Sequence[Step] = (), is_first: bool = True
) -> Iterator[Step]:
    match step:
        case {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}:
            if invert or not _is_gone(pattern.get("String"), earlier):
                yield splitter(_regex(pattern), behavior, invert)
        case {"type": kind} if kind in WORD_PATTERNS:
            yield RegexSplitter(WORD_PATTERNS[kind], "Removed", invert=True)
        case {"type": "Digits", "individual_digits": alone}:
            yield RegexSplitter(DIGIT, "Isolated" if alone else "Contiguous")
        case {"type": "Punctuation", "behavior": behavior}:
            yield RegexSplitter(PUNCTUATION, behavior)
        case {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme}:
            if scheme == "first" and not is_first:
                raise NoFastEngine("its Metaspace needs to know offsets from before other steps")
            if scheme != "never":
                yield Prepend(mark, unless=(" ", mark), first_only=scheme == "first")
            yield Replace(literal(" "), mark, " ")
            if step["split"]:
                yield RegexSplitter(literal(mark), "MergedWithNext")
        case {"type": "ByteLevel"}:
            if step["add_prefix_space"]:
                yield Prepend(" ", unless=" ")
            if step["use_regex"]:
                yield splitter(GPT2_PATTERN)
            yield to_byte_alphabet
        case _:
            raise NoFastEngine(f"its {step['type']} pre-tokenizer is not among those proven exact")


def splitter(pattern: str, behavior: str = "Isolated", invert: bool = False) -> Splitter:
    keeps_matches = behavior == "Isolated" or (behavior == "Removed" and invert)
    if keeps_matches and pattern in DIGITS_IN_A_WORD:
        return CommonSplitter(pattern)
    return RegexSplitter(pattern, behavior, invert)


def _regex(pattern: dict[str, str]) -> str:
    return literal(pattern["String"]) if "String" in pattern else pattern["Regex"]


def _is_gone(char: str | None, steps: Sequence[Step]) -> bool:
    """Gemma 3 splits at the spaces that it has just replaced."""
    match [step for step in steps if not isinstance(step, AddedTokens)][-1:]:
        case [Replace(old=str(old), new=new)]:
            return old == char and len(old) == 1 and old not in new
    return False


def _word_encoder(model: TokenizerModel, structure: Structure, byte_level: bool) -> Encode:
    kinds: dict[str, tuple[Any, Any, Callable[[Any], Arrays]]] = {
        "BPE": (Bpe, SavedBpe, partial(Bpe.of, byte_level=byte_level)),
        "Unigram": (Unigram, SavedUnigram, Unigram.of),
        "WordPiece": (WordPiece, SavedWordPiece, WordPiece.of),
    }
    if structure.kind not in kinds:
        raise NoFastEngine(f"it is a {structure.kind} model")
    encoder, saved_kind, make = kinds[structure.kind]

    def tables() -> Arrays:
        saved = structure.model(saved_kind)
        if model.kind == "huggingface" and isinstance(saved.vocab, dict):
            # Saving keeps one token for each id, so the kernels would never see the others.
            added = {token.content for token in structure.added_tokens}.difference(saved.vocab)
            if len(saved.vocab) + len(added) != model.huggingface.get_vocab_size():
                raise NoFastEngine("some of its tokens share an id")
        return make(saved)

    arrays = tables() if model.vocab_size < _LEAST_SAVED else saved_arrays(tables, model.checksum)
    encode: Encode = encoder(*arrays)
    return encode
