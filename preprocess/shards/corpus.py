"""Which files are read, and which part of which goes to which shard."""

import os
from collections.abc import Iterable

from msgspec.structs import replace

from dprep.formats.base.units import name_files
from dprep.formats.corpus.reader import PieceReader, cut
from dprep.formats.corpus.records import ReadOptions
from dprep.formats.corpus.sniff import doubts, sniff
from dprep.formats.corpus.source import CorpusFile, Piece
from dprep.formats.errors import InputError
from dprep.formats.manifest import Output
from dprep.formats.storage.inputs import examine
from dprep.preprocess.runner.inputs import find_inputs, input_warnings


def find_sources(
    inputs: Iterable[str | os.PathLike[str]], options: ReadOptions, output: Output, command: str
) -> tuple[list[CorpusFile], list[str]]:
    """The files to read, and a warning for anything about them that may surprise."""
    found, warnings = find_inputs(inputs, output, command)
    sources = examine(found, lambda file: sniff(file, options))
    documentation = {file.path for file in found if file.is_documentation}
    if not any(s.format != "text" and s.file.path not in documentation for s in sources):
        documentation.clear()  # among plain texts, they may be meant
    sources = [source for source in sources if source.file.path not in documentation]
    warnings += input_warnings(
        [f for f in found if f.path not in documentation], sorted(documentation)
    )
    cure = "" if command == "convert" else " (--input-format decides)"
    for doubt, paths in doubts(sources, options, cure).items():
        warnings.append(f"{doubt}: {name_files(paths)}")
    if titled := [source.file.path for source in sources if source.dialect.title_lines]:
        warnings.append(f"lines above the header were passed over in {name_files(titled)}")
    return sources, warnings


def plan_shards(
    sources: list[CorpusFile], options: ReadOptions, shard_size: int, limit: int | None = None
) -> list[list[Piece]]:
    """Fill each shard with about `shard_size` bytes of input, in order."""
    shards: list[list[Piece]] = []
    room = 0
    for number, source in enumerate(sources):
        whole = Piece(source, number, 0, source.file.size)
        pieces = cut(whole, options, room if room > 0 else shard_size, shard_size)
        for piece in pieces:
            # A piece that was cut to fit may run over by a line or a row group.
            fits = piece.size <= room or (room > 0 and len(pieces) > 1 and piece is pieces[0])
            if not shards or (piece.size and not fits):
                shards.append([])
                room = shard_size
            room -= piece.size
            if limit is not None:
                last = replace(piece, max_records=limit)
                limit -= sum(len(chunk.parse()) for chunk in PieceReader(last, options))
                if not limit:
                    shards[-1].append(last)
                    return shards
            shards[-1].append(piece)
    return shards


def refuse_unreadable(sources: Iterable[CorpusFile]) -> None:
    for source in sources:
        if source.problem:
            reason, cure = source.problem
            raise InputError(f"{source.file.path}: {reason}", cure)
