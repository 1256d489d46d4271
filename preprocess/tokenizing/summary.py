"""The last step of a tokenizing job: total the shards' receipts into the manifest's catalog."""

from collections import Counter
from collections.abc import Iterator

from dprep.formats.tokens.catalog import ChatInfo, Shard, Stretch, TokenCatalog
from dprep.preprocess import rejects
from dprep.preprocess.runner.context import TaskContext
from dprep.preprocess.runner.job import Task
from dprep.preprocess.tokenizing.encoder import EncodeOptions
from dprep.preprocess.tokenizing.shard import ShardFiles, ShardResult


class SummaryTask(Task[TokenCatalog], frozen=True):
    shards: dict[str, ShardFiles]
    """By the name of the task that wrote them."""
    input_paths: list[str]
    encoding: EncodeOptions
    rejects_file: str
    tokenizer_file: str | None

    def run(self, context: TaskContext) -> TokenCatalog:
        results = [context.result(name, ShardResult) for name in self.shards]
        stretches = list(_stretches(results))
        read, rejected = sum(r.read for r in results), sum(r.rejected for r in results)
        if rejected:
            self._save_rejects(context, results, stretches, nothing_else=rejected == read)
        if self.tokenizer_file:
            context.create(self.tokenizer_file).write(self.encoding.tokenizer.content)
        framing = self.encoding.framing
        special_tokens = sum((Counter(r.special_tokens) for r in results), Counter[str]())
        return TokenCatalog(
            format=self.encoding.format,
            masked=self.encoding.masked,
            chat=_chat_info(results) if self.encoding.chat else None,
            dtype=self.encoding.dtype,
            read=read,
            documents=sum(result.documents for result in results),
            empty=sum(result.empty for result in results),
            rejected=rejected,
            tokens=sum(result.tokens for result in results),
            engine="+".join(sorted({result.engine for result in results})),
            engine_note=max(result.engine_note for result in results),
            special_tokens=dict(special_tokens.most_common()),
            doubled=dict(sum((Counter(r.doubled) for r in results), Counter[str]())),
            special_tokens_parsed=self.encoding.parse_special,
            cut_short=[self.input_paths[n] for result in results for n in result.cut_short],
            rejects_file=self.rejects_file if rejected else None,
            tokenizer=self.encoding.tokenizer.info(
                framing.bos_id, framing.eos_id, self.tokenizer_file
            ),
            shards=self.published(
                [
                    Shard(files.prefix, r.documents, r.sequences, r.tokens, files.origins, own)
                    for files, r, own in zip(self.shards.values(), results, stretches, strict=True)
                    if r.written
                ]
            ),
        )

    def published(self, shards: list[Shard]) -> list[Shard]:
        """The shards as they lie in the output, for jobs that rework them in a later stage."""
        return shards

    def _save_rejects(
        self,
        context: TaskContext,
        results: list[ShardResult],
        stretches: list[list[Stretch]],
        *,
        nothing_else: bool,
    ) -> None:
        for files, result, own in zip(self.shards.values(), results, stretches, strict=True):
            if not result.rejected:
                continue
            path, before = (
                context.output.path(files.rejects),
                {s.input: s.lines_before for s in own},
            )
            for number, reject in rejects.read_pending(path, self.input_paths, before):
                if nothing_else:
                    numbering = next(s.numbering for s in own if s.input == number)
                    cure = "" if self.encoding.chat else "Check --text-key. Or pass --input-format."
                    raise reject.nothing_left("record", numbering, cure)
                rejects.save(context, self.rejects_file, reject)


def _chat_info(results: list[ShardResult]) -> ChatInfo:
    left_out = sum((Counter(result.left_out) for result in results), Counter[str]())
    return ChatInfo(sum(result.trained_tokens for result in results), dict(left_out))


def _stretches(results: list[ShardResult]) -> Iterator[list[Stretch]]:
    lines_read: Counter[int] = Counter()
    for result in results:
        own = []
        for piece in result.pieces:
            before = lines_read[piece.input] if piece.rows_before is None else piece.rows_before
            own.append(Stretch(piece.input, piece.documents, before, piece.numbering))
            lines_read[piece.input] += piece.lines
        yield own
