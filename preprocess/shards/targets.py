"""Writing rows as one shard, or as one file of text. No rows give no files."""

from collections.abc import Iterable
from itertools import pairwise
from typing import ClassVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dprep.formats.manifest import Output
from dprep.formats.tokens.format import ShardLayout, TokenFormat
from dprep.formats.tokens.origins import OriginsWriter
from dprep.formats.tokens.registry import FORMATS
from dprep.formats.tokens.store import MASK, TOKENS, TokenWriter
from dprep.preprocess.runner.claim import written_in
from dprep.preprocess.runner.task import TaskContext
from dprep.preprocess.shards.rows import Rows, ShardResult
from dprep.preprocess.tokenizer.model import TokenizerModel

INDEX_BYTES = 20
"""About what a sequence takes in an index."""


class ShardTarget(Struct, frozen=True, tag=True):
    layout: ShardLayout
    tensors: tuple[str, ...] = (TOKENS,)
    uses_threads: ClassVar = False

    @property
    def format(self) -> TokenFormat:
        return FORMATS[self.layout.format]

    @property
    def names(self) -> list[str]:
        return [*self.tensors, *[MASK] * self.layout.masked]

    def prefix(self, stem: str) -> str:
        return self.format.prefix(stem, self.tensors[0])

    def prefixes(self, stem: str) -> dict[str, ShardLayout]:
        """Of each tensor. Only the first has the mask."""
        beside = replace(self.layout, masked=False)
        named = (self.format.prefix(stem, tensor) for tensor in self.tensors)
        return {prefix: beside if number else self.layout for number, prefix in enumerate(named)}

    def files(self, stem: str) -> list[str]:
        tensors = self.prefixes(stem).items()
        return [
            f for prefix, own in tensors for f in self.format.outputs(prefix, masked=own.masked)
        ]

    def write(
        self,
        stem: str,
        origins: str | None,
        batches: Iterable[Rows],
        context: TaskContext,
        result: ShardResult,
    ) -> None:
        writers: list[TokenWriter] = []
        places = None
        for rows in batches:
            if not writers:
                writers = [self.format.writer(context, *one) for one in self.prefixes(stem).items()]
                places = OriginsWriter(context.create(origins)) if origins else None
            for writer, tensor in zip(writers, rows.tensors, strict=True):
                writer.append(tensor)
            if places:
                places.append(rows.places)
        for each in filter(None, (*writers, places)):
            each.finish()
        for tokens in writers[:1]:
            result.written, result.documents = True, tokens.documents
            result.sequences, result.tokens = tokens.sequences, tokens.tokens


def check_output(output: Output, target: ShardTarget) -> Iterable[str]:
    return target.format.check_output(
        output.folder, target.layout.tokenizer, lambda: written_in(output)
    )


class TextTarget(Struct, frozen=True, tag=True):
    tokenizer: TokenizerModel
    bos_ids: tuple[int, ...]
    eos_ids: tuple[int, ...]
    """These are left off a document's ends, so that tokenizing the text gives the same ids."""
    uses_threads: ClassVar = True

    def prefix(self, stem: str) -> str:
        return f"{stem}.jsonl"

    def files(self, stem: str) -> list[str]:
        return [self.prefix(stem)]

    def write(
        self,
        stem: str,
        origins: str | None,
        batches: Iterable[Rows],
        context: TaskContext,
        result: ShardResult,
    ) -> None:
        file = None
        decoded = context.threads.map(lambda r: (r, self._lines(r)), batches, lambda r: r.size)
        for rows, lines in decoded:
            (file := file or context.create(self.prefix(stem))).write(lines)
            result.written = True
            result.documents += len(rows)
            result.tokens += len(rows.tensors[0].tokens)

    def _lines(self, rows: Rows) -> bytes:
        batch, lines = rows.tensors[0], []
        for start, end in pairwise(batch.offsets().tolist()):
            end -= start < end and int(batch.tokens[end - 1]) in self.eos_ids
            start += start < end and int(batch.tokens[start]) in self.bos_ids
            text = self.tokenizer.decode(batch.tokens[start:end].tolist())
            lines.append(msgspec.json.encode({"text": text}) + b"\n")
        return b"".join(lines)
