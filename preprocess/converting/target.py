"""Writing rows as one shard, or as one file of text."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import msgspec
from msgspec import Struct

from dprep.formats.tokens import origins
from dprep.formats.tokens.catalog import Shard
from dprep.formats.tokens.fengshen import MASK
from dprep.formats.tokens.registry import Layout
from dprep.formats.tokens.store import TokenWriter
from dprep.preprocess.converting.rows import Rows
from dprep.preprocess.runner.context import TaskContext
from dprep.preprocess.tokenizer.model import TokenizerModel


class ShardTarget(Struct, frozen=True, tag=True):
    layout: Layout
    tensors: tuple[str, ...]
    origins_in: str | None
    """What comes before a shard's name in that of its origins file, if it has one."""

    @property
    def names(self) -> list[str]:
        return [*self.tensors, *[MASK] * self.layout.masked]

    def prefixes(self, name: str) -> list[str]:
        return [self.layout.prefix(name, tensor) for tensor in self.tensors]

    def files(self, name: str) -> list[str]:
        files = [file for layout, prefix in self._parts(name) for file in layout.files(prefix)]
        return [*files, *filter(None, [self._origins_file(name)])]

    def write(self, name: str, batches: Iterable[Rows], context: TaskContext) -> Shard | None:
        """Writes nothing for no documents, since trainers cannot open an empty shard."""
        writers: list[TokenWriter] = []
        places, places_file = None, self._origins_file(name)
        filled: Iterator[Rows] = filter(len, batches)
        for rows in context.threads.ahead(filled) if context.threads.count > 1 else filled:
            if not writers:
                writers = [layout.writer(context, prefix) for layout, prefix in self._parts(name)]
                places = origins.OriginsWriter(context.create(places_file)) if places_file else None
            for writer, tensor in zip(writers, rows.tensors, strict=True):
                writer.append(tensor)
            if places:
                places.append(rows.places)
        if not writers:
            return None
        for writer in writers:
            writer.finish()
        if places:
            places.finish()
        main, prefix = writers[0], self.prefixes(name)[0]
        return Shard(prefix, main.documents, main.sequences, main.tokens, places_file, [])

    def _origins_file(self, name: str) -> str | None:
        return None if self.origins_in is None else self.origins_in + name + origins.SUFFIX

    def _parts(self, name: str) -> list[tuple[Layout, str]]:
        beside = Layout(self.layout.format, self.layout.dtype)
        return [(beside if n else self.layout, p) for n, p in enumerate(self.prefixes(name))]


class TextTarget(Struct, frozen=True, tag=True):
    tokenizer: TokenizerModel
    bos_ids: tuple[int, ...]
    eos_ids: tuple[int, ...]
    """These are left off a document's ends, so that tokenizing the text gives the same ids."""

    def files(self, name: str) -> list[str]:
        return [f"{name}.jsonl"]

    def write(self, name: str, batches: Iterable[Rows], context: TaskContext) -> Shard | None:
        [path], file = self.files(name), None
        documents = tokens = 0
        for rows, lines in context.threads.map(
            lambda rows: (rows, self._lines(rows)), filter(len, batches), lambda rows: rows.size
        ):
            (file := file or context.create(path)).write(lines)
            documents, tokens = documents + len(rows), tokens + len(rows.tensors[0].tokens)
        return Shard(path, documents, documents, tokens, None, []) if file else None

    def _lines(self, rows: Rows) -> bytes:
        batch, lines = rows.tensors[0], []
        for start, end in pairwise(batch.offsets().tolist()):
            end -= start < end and int(batch.tokens[end - 1]) in self.eos_ids
            start += start < end and int(batch.tokens[start]) in self.bos_ids
            text = self.tokenizer.decode(batch.tokens[start:end].tolist())
            lines.append(msgspec.json.encode({"text": text}) + b"\n")
        return b"".join(lines)
