"""The parts that `tokenize` and Megatron's `preprocess-data` build their jobs from."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from dprep.formats.corpus.records import ReadOptions
from dprep.formats.corpus.source import Piece, Source
from dprep.formats.manifest import Output, Recipe
from dprep.formats.units import MIB
from dprep.preprocess import rejects
from dprep.preprocess.runner.job import Stage
from dprep.preprocess.tokenizer.model import FILE_NAMES
from dprep.preprocess.tokenizing.encoder import EncodeOptions
from dprep.preprocess.tokenizing.plan import find_sources, plan_shards, refuse_unreadable
from dprep.preprocess.tokenizing.shard import ShardFiles, ShardResult, ShardTask, shard_name

ALGORITHM = 2
"""Raise it with any change that alters the bytes written for the same inputs and options."""

# Parsing holds Python's lock for a sixth of the time, so more threads would queue for it.
_THREADS_PER_TASK = 4
_MEMORY_PER_TASK = 600 * MIB
_MEMORY_PER_TOKEN = 1500  # XLM-R's 250,000 tokens bring a task to 940 MB


@dataclass(frozen=True)
class Tokenization:
    command: str
    sources: list[Source]
    shards: list[list[Piece]]
    reading: ReadOptions
    encoding: EncodeOptions
    policy: rejects.RejectPolicy
    warnings: list[str]

    @classmethod
    def plan(
        cls,
        command: str,
        inputs: Iterable[str | os.PathLike[str]],
        output: Output,
        reading: ReadOptions,
        encoding: EncodeOptions,
        policy: rejects.RejectPolicy,
        shard_size: int,
        limit: int | None = None,
    ) -> "Tokenization":
        sources, warnings = find_sources(inputs, reading, output, command)
        shards = plan_shards(sources, reading, shard_size, limit)
        sources = sources[: shards[-1][-1].input + 1]
        if policy.on_error == "fail":
            refuse_unreadable(sources)
        return cls(command, sources, shards, reading, encoding, policy, warnings)

    @property
    def pieces(self) -> list[Piece]:
        return [piece for shard in self.shards for piece in shard]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def recipe(self, **own_options: object) -> Recipe:
        """Options are named as their flags, which is how a refusal will name them."""
        options: dict[str, object] = {
            "tokenizer": self.encoding.tokenizer.checksum,
            "special_tokens": "parse" if self.encoding.parse_special else "text",
            "fast": self.encoding.fast,
            "dtype": self.encoding.dtype,
            "max_record_size": self.reading.max_record_size,
        }
        inputs = [source.file for source in self.sources]
        options |= own_options
        return Recipe(job=self.command, algorithm=ALGORITHM, options=options, inputs=inputs)

    def summary_fields(self, named: dict[str, ShardFiles], folder: str = "") -> dict[str, Any]:
        """The arguments of a `SummaryTask` that keeps its own files in `folder`."""
        copy = FILE_NAMES.get(self.encoding.tokenizer.kind)
        rejects_file, tokenizer_file = folder + rejects.FILE_NAME, copy and folder + copy
        return {
            "name": "summary",
            "outputs": tuple(filter(None, (rejects_file, tokenizer_file))),
            "shards": named,
            "input_paths": [source.file.path for source in self.sources],
            "encoding": self.encoding,
            "rejects_file": rejects_file,
            "tokenizer_file": tokenizer_file,
        }

    def name_shards(self, files_of: Callable[[str], ShardFiles]) -> dict[str, ShardFiles]:
        names = (shard_name(number, len(self.shards)) for number in range(len(self.shards)))
        return {name: files_of(name) for name in names}

    def stage(self, named: dict[str, ShardFiles]) -> Stage[ShardResult]:
        tasks = [
            ShardTask(
                name=name,
                outputs=(
                    *self.encoding.layout.files(files.prefix),
                    files.origins,
                    files.rejects,
                ),
                size=sum(piece.size for piece in pieces),
                number=number,
                total=len(self.shards),
                pieces=pieces,
                files=files,
                reading=self.reading,
                encoding=self.encoding,
                policy=self.policy,
            )
            for number, (pieces, (name, files)) in enumerate(
                zip(self.shards, named.items(), strict=True)
            )
        ]
        watch: Callable[[ShardResult], None] = self.policy.watch(lambda result: result.rejected)
        memory = _MEMORY_PER_TASK + _MEMORY_PER_TOKEN * self.encoding.tokenizer.vocab_size
        return Stage("tokenize", tasks, self._threads_per_task(), memory, watch)

    def _threads_per_task(self) -> int:
        """Where one thread does most of a task's work, only more tasks can use more cores."""
        if self.encoding.punkt or self.encoding.chat or self.encoding.tokenizer.kind == "numbers":
            return 1
        slow = sum(p.size for p in self.pieces if p.source.compression in ("bzip2", "xz"))
        return 1 if 2 * slow > self.size else _THREADS_PER_TASK
