"""The structure of a SentencePiece model, from its protobuf."""

import struct
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

from dprep.preprocess.tokenizer.model import TokenizerModel
from dprep.preprocess.tokenizer.structure import (
    AddedToken,
    NoFastEngine,
    SavedBpe,
    SavedStep,
    SavedUnigram,
    Structure,
)

# The numbers of fields and of kinds in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_NAME, _RULES, _ADDS_PREFIX, _SQUEEZES_SPACES, _ESCAPES_SPACES = 1, 2, 3, 4, 5
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
# The wire type of each field that is read. sentencepiece passes over a field that has another.
_MODEL_WIRES = dict.fromkeys([_PIECES, _TRAINER, _NORMALIZER], 2)
_PIECE_WIRES = {_TEXT: 2, _SCORE: 5, _TYPE: 0}
_TRAINER_WIRES = dict.fromkeys([_MODEL_TYPE, _SPACE_AS_SUFFIX, _BYTE_FALLBACK], 0)
_NORMALIZER_WIRES = {_NAME: 2, _RULES: 2, _ADDS_PREFIX: 0, _SQUEEZES_SPACES: 0, _ESCAPES_SPACES: 0}
_KINDS = {1: "Unigram", 2: "BPE"}
_STANDARD_RULES = b"nmt_nfkc", b"nmt_nfkc_cf", b"nfkc", b"nfkc_cf"
_LEAVES_SPACES = bytes(
    [
        _NORMALIZER << 3 | 2,
        6,
        _ADDS_PREFIX << 3,
        0,
        _SQUEEZES_SPACES << 3,
        0,
        _ESCAPES_SPACES << 3,
        0,
    ]
)
"""After a model, these fields override its own."""


class _Piece(NamedTuple):
    text: str
    score: float
    kind: int


def structure_of(model: TokenizerModel, parse_special: bool) -> Structure:
    fields = list(_fields(model.content, _MODEL_WIRES))
    trainer, settings = (
        dict(_fields(b"".join(v for n, v in fields if n == wanted), wires))
        for wanted, wires in ((_TRAINER, _TRAINER_WIRES), (_NORMALIZER, _NORMALIZER_WIRES))
    )
    messages = [value for number, value in fields if number == _PIECES]
    kind = _KINDS.get(trainer.get(_MODEL_TYPE, 1), "word or character")
    if trainer.get(_SPACE_AS_SUFFIX):
        raise NoFastEngine("it puts spaces after words")
    if kind == "Unigram" and version("sentencepiece") in ("0.2.0", "0.2.1", "0.2.2"):
        raise NoFastEngine("sentencepiece rounds its scores otherwise before release 0.2.3")
    own = {  # a message without that byte cannot be of that kind, and is not parsed
        piece.text: AddedToken(id_, piece.text, normalized=True)
        for id_, message in enumerate(messages)
        if _USER_DEFINED in message and (piece := _piece(message)).kind == _USER_DEFINED
    }
    if any(" " in text for text in own):
        raise NoFastEngine("one of its user-defined symbols holds a space")
    added = [AddedToken(id_, text) for text, id_ in model.special_tokens if parse_special]
    added += own.values() if kind == "BPE" else []
    make, fallback = _bpe if kind == "BPE" else _unigram, bool(trainer.get(_BYTE_FALLBACK))
    normalizers = list(_normalizers(model, settings, own))
    # Parsing every piece is slow, and is needed only until the tables are saved.
    return Structure(
        kind, normalizers, [], added, lambda _: make(list(map(_piece, messages)), fallback)
    )


def _normalizers(
    model: TokenizerModel, settings: dict[int, Any], own: dict[str, AddedToken]
) -> Iterator[SavedStep]:
    def replace(pattern: str, new: str, kind: str = "Regex") -> SavedStep:
        return {"type": "Replace", "pattern": {kind: pattern}, "content": new}

    space = "▁" if settings.get(_ESCAPES_SPACES, True) else " "
    if prefixed := settings.get(_ADDS_PREFIX, True):
        yield {"type": "Prepend", "prepend": " "}
    if settings.get(_RULES):
        normalize = type(model.sentencepiece)(model_proto=model.content + _LEAVES_SPACES).normalize
        spared = {text: token for text, token in own.items() if text[1:]}
        if settings.get(_NAME) not in _STANDARD_RULES:
            raise NoFastEngine("it has normalization rules of its own")
        if any("".join(map(normalize, text)) != text for text in spared):
            raise NoFastEngine("its normalizer would change one of its user-defined symbols")
        yield {
            "type": "SentencePiece",
            "normalize": normalize,
            "key": model.checksum,
            "spared": spared,
        }
    if settings.get(_SQUEEZES_SPACES, True):
        yield replace(rf"[ {space}]+\z|(?<= ) +" + r"|\A +" * (not prefixed), "")
    yield replace(" ", space, "String")


def _bpe(pieces: list[_Piece], fallback: bool) -> SavedBpe:
    """Any two symbols merge that spell a piece, and the piece with the highest score is first."""
    vocab = {piece.text: id_ for id_, piece in enumerate(pieces)}
    normal = {piece.text: piece.score for piece in pieces if piece.kind == _NORMAL}
    own = {piece.text for piece in pieces if piece.kind == _USER_DEFINED}
    if any(
        p.kind == _UNUSED or (len(p.text) == 1 and p.kind in (_CONTROL, _UNKNOWN)) for p in pieces
    ):
        raise NoFastEngine("it has unused pieces, or a control symbol of one character")
    if not set("".join(normal)) <= normal.keys() | own:
        raise NoFastEngine("some of its pieces hold characters that are unknown to it")
    cuts = ((text[:at], text[at:]) for text in normal for at in range(1, len(text)))
    merges = [(left, right) for left, right in cuts if left in normal and right in normal]
    rank_of = {score: rank for rank, score in enumerate(sorted({*normal.values()}, reverse=True))}
    ranks = [rank_of[normal[left + right]] for left, right in merges]
    unknown = next(piece.text for piece in pieces if piece.kind == _UNKNOWN)
    return SavedBpe(unknown, None, None, True, fallback, False, vocab, merges, ranks)


def _unigram(pieces: list[_Piece], fallback: bool) -> SavedUnigram:
    def score(piece: _Piece) -> float:
        bonus = 0.1 * (len(piece.text.encode()) - 1)
        return piece.score if piece.kind == _NORMAL else bonus

    kinds = [piece.kind for piece in pieces]
    reserved = frozenset(n for n, kind in enumerate(kinds) if kind not in (_NORMAL, _USER_DEFINED))
    vocab = [(piece.text, score(piece)) for piece in pieces]
    return SavedUnigram(vocab, kinds.index(_UNKNOWN), fallback, reserved, single_precision=True)


def _piece(message: bytes) -> _Piece:
    fields = dict(_fields(message, _PIECE_WIRES))
    [score] = struct.unpack("<f", fields.get(_SCORE, bytes(4)))
    return _Piece(fields[_TEXT].decode(), score, fields.get(_TYPE, _NORMAL))


def _fields(message: bytes, wires: dict[int, int]) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its integer or its bytes. sentencepiece has accepted the message."""
    at = 0

    def integer() -> int:
        nonlocal at
        value = shift = 0
        while message[at] >= 0x80:
            value, shift, at = value | (message[at] & 0x7F) << shift, shift + 7, at + 1
        at += 1
        return value | message[at - 1] << shift

    while at < len(message):
        number, wire_type = divmod(integer(), 8)
        if wire_type in (3, 4) or wire_type != wires.get(number, wire_type):
            raise NoFastEngine("its model has fields of an unknown form")
        if wire_type == 0:
            yield number, integer()
        else:
            size = {1: 8, 5: 4}.get(wire_type) or integer()
            yield number, message[at : (at := at + size)]
