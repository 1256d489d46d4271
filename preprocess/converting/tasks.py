"""The task that writes one shard, and the one that totals them all."""

import msgspec
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.errors import InputError
from dprep.formats.tokens.catalog import OriginFile, Shard, TextCatalog, TokenCatalog
from dprep.formats.units import MIB
from dprep.preprocess import rejects
from dprep.preprocess.converting.identity import Identity
from dprep.preprocess.converting.records import RecordFeed
from dprep.preprocess.converting.rows import Tally
from dprep.preprocess.converting.shards import ShardFeed
from dprep.preprocess.converting.shuffle import Runs, ShuffledFeed
from dprep.preprocess.converting.target import ShardTarget, TextTarget
from dprep.preprocess.runner.context import TaskContext
from dprep.preprocess.runner.job import Task


class Written(Struct):
    tally: Tally
    shard: Shard | None


class WriteTask(Task[Written], frozen=True):
    stem: str
    feed: ShardFeed | RecordFeed | ShuffledFeed
    target: ShardTarget | TextTarget

    def run(self, context: TaskContext) -> Written:
        batches = self.feed.rows(context, tally := Tally())
        return Written(tally, self.target.write(self.stem, batches, context))


class TextSummaryTask(Task[TextCatalog], frozen=True):
    writers: list[str]

    def run(self, context: TaskContext) -> TextCatalog:
        shards = [s for name in self.writers if (s := context.result(name, Written).shard)]
        documents, tokens = sum(s.documents for s in shards), sum(s.tokens for s in shards)
        return TextCatalog(documents, tokens, [shard.prefix for shard in shards])


class SummaryTask(Task[TokenCatalog], frozen=True):
    writers: list[str]
    target: ShardTarget
    identity: Identity
    origin_files: list[OriginFile]
    sorters: tuple[str, ...] = ()
    rejects_files: tuple[str, ...] = ()

    def run(self, context: TaskContext) -> TokenCatalog:
        written = [context.result(name, Written) for name in self.writers]
        tallies = [context.result(name, Runs).tally for name in self.sorters]
        tallies = tallies or [result.tally for result in written]
        shards = [result.shard for result in written if result.shard]
        documents, rejected = sum(s.documents for s in shards), sum(t.rejected for t in tallies)
        if rejected and not documents:
            raise self._nothing_left(context, tallies)
        for name, tally in zip(self.rejects_files, tallies, strict=False):
            if tally.rejected:
                saved = context.files.get(rejects.FILE_NAME) or context.create(rejects.FILE_NAME)
                for block in storage.read_blocks(context.output.path(name), MIB):
                    saved.write(block)
        info, layout = self.identity.info, self.target.layout
        if info and info.file:
            context.create(info.file).write(self.identity.content)
        return TokenCatalog(
            format=layout.format,
            dtype=layout.dtype,
            read=documents + rejected,
            documents=documents,
            rejected=rejected,
            tokens=sum(shard.tokens for shard in shards),
            cut_short=[path for tally in tallies for path in tally.cut_short],
            keys_left_out=sorted({key for tally in tallies for key in tally.keys_left_out}),
            rejects_file=rejects.FILE_NAME if rejected else None,
            tokenizer=info,
            tokenizer_name=self.identity.name,
            shards=shards,
            masked=layout.masked,
            tensors=self.target.tensors,
            origin_files=self.origin_files,
        )

    def _nothing_left(self, context: TaskContext, tallies: list[Tally]) -> InputError:
        name = next(
            n for n, tally in zip(self.rejects_files, tallies, strict=True) if tally.rejected
        )
        with storage.open_read(context.output.path(name)) as file:
            first = msgspec.json.decode(file.readline(), type=rejects.SavedReject)
        numbering = next(each.numbering for each in self.origin_files if each.path == first.file)
        return first.nothing_left("record", numbering, "Check --tensor and --tokenizer.")
