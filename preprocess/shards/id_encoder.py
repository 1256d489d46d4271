"""The encoder for records that are already tokenized."""

from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, ClassVar

import numpy as np
from msgspec import Struct

from dprep.formats.corpus.json_records import decode_object
from dprep.formats.corpus.keys import kind_of
from dprep.formats.corpus.reader import PieceReader
from dprep.formats.corpus.records import ReadOptions, Records
from dprep.formats.corpus.source import Piece
from dprep.formats.errors import InputError, excerpt, list_choices
from dprep.formats.tokens.store import MASK, TOKENS, Documents
from dprep.preprocess.shards.rows import EncodedBlock, EncodedChunk, IdRange

KEYS_NOTED = 30


class IdEncoder(Struct, frozen=True, tag=True):
    names: tuple[str, ...]
    """The tensors, and then any mask."""
    ids: IdRange
    dtype: str
    masked: bool
    chosen: bool
    """Whether the user named the tensors, so that others may be passed over."""
    cure: ClassVar = "Check --tensor and --tokenizer."

    def encode(self, chunks: list[Records]) -> EncodedBlock:
        kept, encoded, left_out = [], [], Counter[str]()
        for records in chunks:
            lines = []
            for line, text in zip(records.lines, records.texts, strict=True):
                try:
                    kept.append(self._tensors(decode_object(text), left_out))
                    lines.append(line)
                except InputError as error:
                    records.reject(line, error, text)
            encoded.append(EncodedChunk(lines, records.span, sorted(records.rejects)))
        tensors = [
            Documents.whole(
                np.frombuffer(b"".join(row[number] for row in kept), np.int64),
                np.array([len(row[number]) for row in kept], np.int64),
            )
            for number in range(len(self.names))
        ]
        main, mask = tensors[0], tensors.pop().tokens != 0 if self.masked else None
        tensors[0] = Documents.whole(main.tokens.astype(self.dtype), main.sequence_lengths, mask)
        return EncodedBlock(tensors, encoded, left_out=dict(sorted(left_out.items())[:KEYS_NOTED]))

    def _tensors(self, record: dict[str, Any], left_out: Counter[str]) -> list["array[int]"]:
        names = self.names
        tensors = [_tensor(record, name) for name in names]
        if (at := self.ids.first_outside(np.frombuffer(tensors[0], np.int64))) is not None:
            raise InputError(self.ids.problem(tensors[0][at]), self.ids.cure)
        if self.masked and (len(tensors[-1]) != len(tensors[0]) or {*tensors[-1]} - {0, 1}):
            raise InputError(f"expected a 0 or a 1 in {MASK!r} for each of {names[0]!r}")
        if not self.chosen and len(record) > len(names):
            for key in record.keys() - names:
                if _integers(record[key]):
                    raise InputError(
                        f"it has a list of integers at {excerpt(key)}, unlike the first record",
                        "Name the tensors to keep with --tensor.",
                    )
                left_out[key] += 1
        return tensors


def find_tensors(pieces: Sequence[Piece], reading: ReadOptions) -> list[str]:
    """The first record's keys that hold lists of integers, with `input_ids` first."""
    for piece in pieces:
        if piece.source.format not in ("jsonl", "json", "text"):
            raise InputError(
                f"{piece.source.file.path} is a table", "Name its columns of ids with --tensor."
            )
    place, records = _first_records(pieces, reading)
    # One odd value in the first record must not make its key pass for a note.
    names = [
        key
        for key in records[0]
        if key == TOKENS or any(_integers(record.get(key)) for record in records)
    ]
    if not names:
        raise InputError(
            f"{place} holds neither shards nor records with lists of integers",
            "To tokenize text, run `dprep tokenize`.",
        )
    return sorted(names, key=lambda name: name != TOKENS)


def _first_records(
    pieces: Sequence[Piece], reading: ReadOptions
) -> tuple[str, list[dict[str, Any]]]:
    for piece in pieces:
        with closing(iter(PieceReader(piece, reading))) as chunks:
            for chunk in chunks:
                found = []
                for text in (texts := chunk.parse().texts):
                    with suppress(InputError):  # the task will name its line
                        found.append(decode_object(text))
                if texts:
                    return piece.source.file.path, found or [{}]
    return pieces[0].source.file.path, [{}]


def _tensor(record: dict[str, Any], name: str) -> "array[int]":
    if name not in record:
        raise InputError(f"it has no key {name!r}, only {list_choices(name, record)}")
    if (values := _integers(value := record[name])) is None:
        odd = next(v for v in value if _integers([v]) is None) if isinstance(value, list) else value
        inside = " inside it" if isinstance(value, list) else ""
        raise InputError(
            f"expected a list of 64-bit integers at {name!r}, found {kind_of(odd)}{inside}"
        )
    return values


def _integers(value: object) -> "array[int] | None":
    if not isinstance(value, list):
        return None
    with suppress(TypeError, OverflowError):
        return array("q", value)
    with suppress(TypeError, OverflowError):
        return array("q", [int(v) if _is_whole(v) else v for v in value])
    return None


def _is_whole(value: object) -> bool:
    """pandas writes 5 as 5.0."""
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53
