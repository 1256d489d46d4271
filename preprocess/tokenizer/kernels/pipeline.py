"""From a saved tokenizer to the kernels that do its steps. What is not named here is refused."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from tokenizers import AddedToken

from dprep.preprocess.tokenizer.kernels import edits
from dprep.preprocess.tokenizer.kernels.added import AddedTokens, Encode
from dprep.preprocess.tokenizer.kernels.bpe import Bpe, mergeable_pairs
from dprep.preprocess.tokenizer.kernels.clusters import ClusterNormalizer
from dprep.preprocess.tokenizer.kernels.spans import Ids, Ints, Spans, Step
from dprep.preprocess.tokenizer.kernels.splits import (
    Gpt2Splitter,
    RunSplitter,
    UnmergeableSplitter,
    cut_before,
)
from dprep.preprocess.tokenizer.kernels.tables import ID_BITS
from dprep.preprocess.tokenizer.kernels.unigram import Unigram
from dprep.preprocess.tokenizer.kernels.word_cache import WordCache, WordEncoder
from dprep.preprocess.tokenizer.kernels.wordpiece import WordPiece
from dprep.preprocess.tokenizer.model import TokenizerModel
from dprep.preprocess.tokenizer.structure import (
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
RUN_SPLITTERS = "BertPreTokenizer", "Digits", "Whitespace", "WhitespaceSplit"


class Pipeline:
    def __init__(self, model: TokenizerModel, structure: Structure, parse_special: bool) -> None:
        """Raises `NoFastEngine` if a step has no kernel."""
        if model.vocab_size >> ID_BITS:
            raise NoFastEngine("it has over a million tokens")
        raw, normalized = _added_tokens(model)
        normalizers = [_normalizer(step) for step in structure.normalizers]
        splitters = list(_pre_tokenizers(structure))
        encoder, further_cuts = _word_encoder(model, structure)
        self._cache = WordCache(encoder)
        encode = _chained([*splitters, *further_cuts], self._encode_words)
        encode = AddedTokens(normalized, parse_special, encode) if normalized else encode
        encode = _chained(normalizers, encode)
        self._encode = AddedTokens(raw, parse_special, encode) if raw else encode

    def encode(self, texts: list[str]) -> tuple[Ids, Ints]:
        """The ids, and how many each text has."""
        ids, edges = self._encode(Spans.of([text.encode() for text in texts]))
        return ids, np.diff(edges)

    def _encode_words(self, words: Spans) -> tuple[Ids, Ints]:
        ids, offsets = self._cache.look_up(words)
        return ids, offsets[words.edges]


def _chained(steps: list[Step], encode: Encode) -> Encode:
    def run(spans: Spans) -> tuple[Ids, Ints]:
        for step in steps:
            spans = step(spans)
        return encode(spans)

    return run


def _added_tokens(model: TokenizerModel) -> list[dict[str, tuple[int, AddedToken]]]:
    """Those found in the raw text and those found in the normalized, by their text there."""
    added = model.huggingface.get_added_tokens_decoder()
    normalizer = model.huggingface.normalizer
    normalize: Callable[[str], str] = normalizer.normalize_str if normalizer else str
    raw = {t.content: (id_, t) for id_, t in added.items() if not t.normalized}
    normalized = {normalize(t.content): (id_, t) for id_, t in added.items() if t.normalized}
    if len(raw) + len(normalized) < len(added) or "" in raw or "" in normalized:
        raise NoFastEngine("its added tokens are not distinct once normalized")
    if any(token.single_word for token in added.values()):
        raise NoFastEngine("it has single-word added tokens")
    for kind in raw, normalized:
        if any(t.rstrip for _, t in kind.values()) and any(text[0].isspace() for text in kind):
            raise NoFastEngine("one added token may strip the spaces that another starts with")
    return [raw, normalized]


def _normalizer(step: SavedStep) -> Step:
    match step:
        case {"type": kind} if kind in CLUSTER_NORMALIZERS:
            return ClusterNormalizer(step)
        case {"type": "Prepend", "prepend": prefix} if prefix:
            return partial(edits.prepend, prefix=prefix, repeat=True)
        case {"type": "Replace", "pattern": {"String": old}, "content": new} if old:
            return partial(edits.replace, old=old, new=new)
        case {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": new}:
            return partial(edits.replace, old="  ", new=new, swallow_spaces=True)
        case {"type": "Strip", "strip_left": left, "strip_right": right}:
            return partial(edits.strip, left=left, right=right)
    raise NoFastEngine(f"its {step['type']} normalizer is not among those proven exact")


def _pre_tokenizers(structure: Structure) -> Iterator[Step]:
    steps = structure.pre_tokenizers
    for number, step in enumerate(steps):
        match step:
            case {"type": kind} if kind in RUN_SPLITTERS:
                yield RunSplitter(step)
            case {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme}:
                if scheme == "first" and (number or structure.normalizers):
                    raise NoFastEngine(
                        "its Metaspace needs to know offsets from before other steps"
                    )
                yield partial(_metaspace, mark=mark, scheme=scheme)
                if step["split"]:
                    yield partial(cut_before, mark=mark)
            # Its bytes stay bytes here, which only BPE's kernel knows to expect.
            case {"type": "ByteLevel"} if number == len(steps) - 1 and structure.kind == "BPE":
                if step["add_prefix_space"]:
                    yield partial(edits.prepend, prefix=" ", repeat=False)
                if step["use_regex"]:
                    yield Gpt2Splitter()
            case _:
                raise NoFastEngine(
                    f"its {step['type']} pre-tokenizer is not among those proven exact"
                )


def _metaspace(spans: Spans, mark: str, scheme: str) -> Spans:
    only = spans.at_document_start() if scheme == "first" else None
    spans = edits.replace(spans, " ", mark)
    return spans if scheme == "never" else edits.prepend(spans, mark, repeat=False, only=only)


def _word_encoder(model: TokenizerModel, structure: Structure) -> tuple[WordEncoder, list[Step]]:
    """The model, and any cuts that change no id but make words short enough to cache."""
    match structure.kind:
        case "WordPiece":
            pieces = structure.model(SavedWordPiece)
            _require_distinct_ids(model, pieces.vocab)
            return WordPiece(pieces), []
        case "Unigram":
            return Unigram(structure.model(SavedUnigram)), []
        case "BPE":
            saved, steps = structure.model(SavedBpe), structure.pre_tokenizers
            _require_distinct_ids(model, saved.vocab)
            bpe = Bpe(saved, byte_level=bool(steps) and steps[-1]["type"] == "ByteLevel")
            pairs = mergeable_pairs(saved)
            return bpe, [] if pairs is None else [UnmergeableSplitter(pairs)]
    raise NoFastEngine(f"it is a {structure.kind} model")


def _require_distinct_ids(model: TokenizerModel, saved: dict[str, int]) -> None:
    """Saving keeps one token for each id, so the kernels would never see the others."""
    loaded = model.huggingface
    added = {token.content for token in loaded.get_added_tokens_decoder().values()}
    if len(saved) + len(added.difference(saved)) != loaded.get_vocab_size():
        raise NoFastEngine("some of its tokens share an id")
