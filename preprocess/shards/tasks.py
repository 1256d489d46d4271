"""The one task that writes a shard from a feed's rows, and the one that totals all shards."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Self

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.units import MIB
from dprep.formats.tokens.catalog import ChatInfo, ShardEntry, Stretch, TextCatalog, TokenCatalog
from dprep.preprocess.runner import rejects
from dprep.preprocess.runner.job import Stage
from dprep.preprocess.runner.task import Task, TaskContext
from dprep.preprocess.runner.trial import spread
from dprep.preprocess.shards.id_encoder import KEYS_NOTED
from dprep.preprocess.shards.record_feed import RecordFeed
from dprep.preprocess.shards.rows import ShardResult, total
from dprep.preprocess.shards.sentences import SplitSentences
from dprep.preprocess.shards.shard_feed import JoinFeed, ShardFeed
from dprep.preprocess.shards.shuffle import ShuffledFeed, SortedFeed
from dprep.preprocess.shards.targets import ShardTarget, TextTarget
from dprep.preprocess.shards.text_encoder import EncodeOptions

Feed = RecordFeed | ShardFeed | SortedFeed | ShuffledFeed | JoinFeed
Target = ShardTarget | TextTarget


def records_of(feed: Feed) -> RecordFeed | None:
    inner = feed.feed if isinstance(feed, SortedFeed) else feed
    return inner if isinstance(inner, RecordFeed) else None


class ShardTask(Task[ShardResult], frozen=True):
    feed: Feed
    target: Target
    stem: str
    """What the names of its files start with."""
    origins: str | None

    @classmethod
    def of(cls, name: str, feed: Feed, target: Target, stem: str, origins: str | None) -> Self:
        rejects = records.rejects_file if (records := records_of(feed)) else None
        outputs = tuple(filter(None, (*target.files(stem), origins, rejects)))
        return cls(feed, target, stem, origins, name=name, outputs=outputs, size=feed.size)

    def heads(self) -> Self | None:
        if not (feed := records_of(self.feed)):
            return None
        starts = spread([piece for piece in feed.pieces if not piece.start])
        pieces = [replace(piece, max_records=1) for piece in starts]
        return replace(self, feed=replace(feed, pieces=pieces))

    def run(self, context: TaskContext) -> ShardResult:
        rows = self.feed.rows(context, result := ShardResult(pieces=[]))
        if context.threads.count > 1 and not (self.feed.uses_threads or self.target.uses_threads):
            rows = context.threads.ahead(rows)
        self.target.write(self.stem, self.origins, filter(len, rows), context, result)
        if records := records_of(self.feed):
            result.versions = _versions_used(records)
        return result


class ShardSummary(Task[TokenCatalog], frozen=True):
    readers: Sequence[ShardTask]
    """The tasks that read the inputs. They are also the writers, unless it shuffles or joins."""
    writers: Sequence[ShardTask]
    planned: TokenCatalog
    """What is known before any work is done."""
    tokenizer_content: bytes
    rejects_file: str
    earlier_rejects: str | None = None
    """Those of the output that is appended to, with which any new ones are kept."""

    @classmethod
    def of(
        cls, stages: Sequence[Stage[Any]], planned: TokenCatalog, content: bytes, folder: str = ""
    ) -> "ShardSummary":
        """It keeps the rejects and the tokenizer's `content` in `folder`."""
        tasks = [[task for task in s.tasks if isinstance(task, ShardTask)] for s in stages]
        readers, saved, outputs = next(filter(None, tasks), []), folder + rejects.FILE_NAME, []
        if any(records_of(task.feed) for task in readers):
            outputs.append(saved)
        if (info := planned.tokenizer) and info.file:
            outputs.append(folder + info.file)
            planned = replace(planned, tokenizer=replace(info, file=outputs[-1]))
        own = readers, tasks[-1], planned, content, saved
        return cls(*own, name="summary", outputs=tuple(outputs))

    def run(self, context: TaskContext) -> TokenCatalog:
        read = [context.result(task.name, ShardResult) for task in self.readers]
        names = "read", "empty", "rejected", "filtered"
        counts = {name: sum(getattr(result, name) for result in read) for name in names}
        stretches = list(_stretches(read))
        feeds = [feed for task in self.readers if (feed := records_of(task.feed))]
        paths = {piece.input: piece.source.file.path for feed in feeds for piece in feed.pieces}
        if self.earlier_rejects and counts["rejected"]:
            saved = context.create(self.rejects_file)
            for block in storage.read_blocks(context.output.path(self.earlier_rejects), MIB):
                saved.write(block)
        for feed, result, own in zip(feeds, read, stretches, strict=False):
            if result.rejected:
                self._save_rejects(context, feed, own, paths, counts["rejected"] == counts["read"])
        if (info := self.planned.tokenizer) and info.file:
            context.create(info.file).write(self.tokenizer_content)

        if self.planned.origin_files is not None:
            stretches = [[] for _ in self.writers]
        elif self.writers is not self.readers:  # they were joined
            stretches = [
                [s for r, own in zip(read, stretches, strict=True) if r.written for s in own]
            ]
        shards = list(self._shards(context, stretches))
        left_out, is_chat = total(result.left_out for result in read), self.planned.chat is not None
        return replace(
            self.planned,
            **counts,
            documents=sum(shard.documents for shard in shards),
            tokens=sum(shard.tokens for shard in shards),
            shards=shards,
            engine="+".join(sorted({result.engine for result in read})),
            engine_note=max((result.engine_note for result in read), default=""),
            versions=join_versions([result.versions for result in read]),
            special_tokens=dict(Counter(total(r.special_tokens for r in read)).most_common()),
            doubled=total(result.doubled for result in read),
            chat=ChatInfo(sum(r.trained_tokens for r in read), left_out) if is_chat else None,
            keys_left_out=[] if is_chat else list(left_out)[:KEYS_NOTED],
            cut_short=[paths[number] for result in read for number in result.cut_short],
            rejects_file=self.rejects_file if counts["rejected"] else None,
        )

    def _shards(self, context: TaskContext, stretches: list[list[Stretch]]) -> Iterator[ShardEntry]:
        for task, own in zip(self.writers, stretches, strict=True):
            if (made := context.result(task.name, ShardResult)).written:
                counts = made.documents, made.sequences, made.tokens
                yield ShardEntry(task.target.prefix(task.stem), *counts, task.origins, own)

    def _save_rejects(
        self,
        context: TaskContext,
        feed: RecordFeed,
        stretches: list[Stretch],
        paths: dict[int, str],
        nothing_else: bool,
    ) -> None:
        pending, own = context.output.path(feed.rejects_file), {s.input: s for s in stretches}
        before = {number: stretch.lines_before for number, stretch in own.items()}
        for number, reject in rejects.read_pending(pending, paths, before):
            if nothing_else:
                raise reject.nothing_left("record", own[number].numbering, feed.encoding.cure)
            rejects.save(context, self.rejects_file, reject)


class TextSummary(Task[TextCatalog], frozen=True):
    writers: Sequence[ShardTask]

    def run(self, context: TaskContext) -> TextCatalog:
        made = {t.target.prefix(t.stem): context.result(t.name, ShardResult) for t in self.writers}
        documents = sum(result.documents for result in made.values())
        tokens = sum(result.tokens for result in made.values())
        return TextCatalog(documents, tokens, [name for name in made if made[name].written])


def _stretches(results: list[ShardResult]) -> Iterator[list[Stretch]]:
    lines_read: Counter[int] = Counter()
    for result in results:
        own = []
        for piece in result.pieces:
            before = lines_read[piece.input] if piece.rows_before is None else piece.rows_before
            own.append(Stretch(piece.input, piece.documents, before, piece.numbering))
            lines_read[piece.input] += piece.lines
        yield own


def _versions_used(feed: RecordFeed) -> dict[str, str]:
    """The releases that decided the ids. They are recorded, and no part of the fingerprint."""
    from importlib.metadata import version

    if not isinstance(encoding := feed.encoding, EncodeOptions):
        return {}
    used = {
        "dprep": True,
        "jinja2": encoding.chat is not None,
        "nltk": any(isinstance(step, SplitSentences) for step in feed.steps),
        "sentencepiece": encoding.tokenizer.kind == "sentencepiece",
        "tokenizers": encoding.tokenizer.kind == "huggingface",
    }
    return {name: version(name) for name in used if used[name]}


def join_versions(parts: list[dict[str, str]]) -> dict[str, str]:
    """An output's parts may be made on different machines, or before and after an upgrade."""
    used = {(name, one) for part in parts for name in part for one in part[name].split(" and ")}
    by_name = groupby(sorted(used), key=lambda pair: pair[0])
    return {name: " and ".join(one for _, one in pairs) for name, pairs in by_name}
