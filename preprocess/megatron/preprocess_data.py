"""`dprep megatron preprocess-data`: Megatron's tools/preprocess_data.py on dprep's pipeline."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from msgspec import Struct, structs

from dprep.formats import storage
from dprep.formats.base.units import GIB, MIB, parse_size
from dprep.formats.corpus.reader import PieceReader
from dprep.formats.corpus.records import Chunk, InputFormat, ReadOptions, Records
from dprep.formats.errors import TokenizerError, UsageError, reword, rewording
from dprep.formats.manifest import Output
from dprep.formats.tokens import megatron, origins
from dprep.formats.tokens.catalog import TokenCatalog
from dprep.formats.tokens.format import ShardLayout
from dprep.preprocess.megatron.flags import MegatronTokenizer
from dprep.preprocess.megatron.tokenizer import resolve
from dprep.preprocess.megatron.versions import minor_version
from dprep.preprocess.runner.choices import OnError, check_choices
from dprep.preprocess.runner.job import RunOptions, Stage
from dprep.preprocess.runner.progress import Progress
from dprep.preprocess.runner.rejects import RejectPolicy
from dprep.preprocess.runner.report import JobPlan, run_plan
from dprep.preprocess.runner.run import preview_job
from dprep.preprocess.runner.task import Task, TaskContext
from dprep.preprocess.runner.trial import try_first_records
from dprep.preprocess.shards.record_feed import RecordFeed, loading_encoder
from dprep.preprocess.shards.report import TokenizeReport
from dprep.preprocess.shards.sentences import find_punkt
from dprep.preprocess.shards.shard_feed import JoinFeed
from dprep.preprocess.shards.targets import ShardTarget
from dprep.preprocess.shards.tasks import ShardTask
from dprep.preprocess.shards.text_encoder import EncodeOptions, Framing
from dprep.preprocess.shards.tokenize_plan import Tokenization

JOB = "megatron preprocess-data"
PART_SIZE = GIB
SENTENCE_PART_SIZE = 32 * MIB  # punkt is a hundred times slower, and runs on one core
_UINT16_BELOW = 65500
_OWN_FLAGS = {
    "--text-key": "--json-keys",
    "--input-format": "--read-as",
    "--tokenizer": "the tokenizer",
    "--special-tokens": "the reading of special tokens",
    "--dtype": "the dtype",
    "--fast": "the use of a fast engine",
}
_OWN_ADVICE = {
    "--input-format": "--read-as",
    "pass --no-bos": "pass --tokenizer-hf-no-include-special-tokens",
    "pass --no-eos": "leave out --append-eod",
}


class PreprocessDataReport(Struct, frozen=True):
    megatron_version: str
    outputs: dict[str, TokenizeReport]
    """By JSON key."""


def preprocess_data(
    input: str | os.PathLike[str],
    output_prefix: str | os.PathLike[str],
    *,
    tokenizer: MegatronTokenizer,
    megatron_version: str | None = None,
    json_keys: Sequence[str] = ("text",),
    append_eod: bool = False,
    split_sentences: bool = False,
    keep_newlines: bool = False,
    lang: str = "english",
    partitions: int = 1,
    keep_sequential_samples: bool = False,
    read_as: InputFormat | None = None,
    max_record_size: int | str = "128MiB",
    fast: bool = True,
    on_error: OnError = "fail",
    max_errors: int | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    ignore_mtime: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> PreprocessDataReport:
    """Write `{output_prefix}_{key}_document.bin` and `.idx` for each key, as Megatron would."""
    check_choices(preprocess_data, locals())
    if partitions < 1:
        raise UsageError(f"--partitions {partitions}: expected 1 or more")
    if on_error == "skip" and len(set(json_keys)) > 1:
        raise UsageError(
            "--on-error skip could drop a record for one of --json-keys and keep it for another",
            "Mend the input, or run one key at a time if their documents need not line up.",
        )
    run = RunOptions(workers, None, overwrite, ignore_mtime, progress or Progress())
    policy = RejectPolicy(on_error, max_errors)
    record_bytes = parse_size(max_record_size, "--max-record-size")
    version = minor_version(megatron_version)

    model, parse_special, doubts = resolve(tokenizer, version)
    if append_eod and model.eos_id is None:
        raise TokenizerError(f"the tokenizer {model.name} has no EOD", "Leave out --append-eod.")
    end = (model.eos_id,) if append_eod and model.eos_id is not None else ()
    framing = Framing(model.added_before, model.added_after, end, keep_empty=True)
    dtype = "uint16" if model.vocab_size < _UINT16_BELOW else "int32"
    encoding = EncodeOptions(model, framing, dtype, parse_special, fast)
    target = ShardTarget(ShardLayout(megatron.FORMAT.name, dtype))
    steps = (find_punkt(lang, keep_newlines=keep_newlines),) if split_sentences else ()
    level, size = ("sentence", SENTENCE_PART_SIZE) if split_sentences else ("document", PART_SIZE)
    loading_encoder(encoding)  # while the input is looked over

    keys, partitions = list(dict.fromkeys(json_keys)), 1 if keep_sequential_samples else partitions
    works, plans, outputs = {}, dict[str, JobPlan[TokenCatalog]](), {}
    # Leaving out a record for one key would misalign the others.
    with rewording(_OWN_FLAGS | ({"--on-error": None} if keys[1:] else {})):
        for key in keys:
            prefix = storage.absolute(f"{os.fspath(output_prefix)}_{key}_{level}")
            reading = ReadOptions(key, read_as, max_record_size=record_bytes, lists=True)
            feed, output = RecordFeed(reading, steps, encoding, policy), Output.at_prefix(prefix)
            work = works[key] = Tokenization(JOB, [input], output, feed, target, size)
            work.warnings = [reword(warning, _OWN_ADVICE) for warning in work.warnings]
            work.warnings += doubts
            plans[key] = _plan(work, prefix, partitions, keys if keys[1:] and not plans else [])
        for key in keys[1:]:
            preview_job(plans[key].job, run)  # what stops one key must stop the first too
            try_first_records(plans[key].job)
        for key in keys:
            outputs[key] = report = works[key].report(run_plan(plans[key], run, dry_run=dry_run))
            report.warnings[:] = [reword(warning, _OWN_ADVICE) for warning in report.warnings]
    return PreprocessDataReport(f"0.{version}", outputs)


class KeyCheckTask(Task[int], frozen=True):
    """Reads every key before the first is published, so that their files always line up."""

    feed: RecordFeed
    keys: list[str]

    def run(self, context: TaskContext) -> int:
        for piece in self.feed.pieces:
            readings = (structs.replace(self.feed.reading, text_key=key) for key in self.keys)
            readers = [PieceReader(piece, reading) for reading in readings]
            lines, reported = [0] * len(readers), 0
            for chunks in zip_longest(*readers, fillvalue=Chunk.parsed(0, Records())):
                for number, records in enumerate(chunk.parse() for chunk in chunks):
                    for reject in records.rejects:
                        line = lines[number] + reject.line
                        place = partial(self.feed.place, piece, line, context)
                        self.feed.policy.admit(context, 1, place, reject)
                    lines[number] += records.span
                context.advance(readers[0].consumed - reported)
                reported = readers[0].consumed
        return 0


def _plan(
    work: Tokenization, prefix: str, partitions: int, check_keys: list[str]
) -> JobPlan[TokenCatalog]:
    """Megatron writes one pair of files, so parts that were tokenized side by side are joined."""
    stem, lines = os.path.basename(prefix), f"{work.output.state}/documents{origins.SUFFIX}"
    stages: list[Stage[Any]] = []
    if check_keys:
        checks = [
            KeyCheckTask(feed, check_keys, name=f"check-{name}", outputs=(), size=feed.size)
            for name, feed in work.feeds.items()
        ]
        stages.append(Stage("check keys", checks, only_checks=True))
    if len(work.feeds) == 1 and partitions == 1:
        [(name, feed)] = work.feeds.items()
        stages.append(work.stage([ShardTask.of(name, feed, work.target, stem, lines)]))
    else:
        parts = work.tasks(f"{work.output.scratch}/")
        joined = JoinFeed({task.name: task.stem for task in parts}, partitions, work.size)
        join = ShardTask.of("join", joined, work.target, stem, lines if partitions == 1 else None)
        stages += [work.stage(parts), Stage("join", [join])]
    framing = work.encoding.framing
    options = {
        "json_keys": work.feed.reading.text_key,
        "tokenizer_hf_include_special_tokens": (framing.before, framing.after),
        "append_eod": framing.end,
        "split_sentences": None,
        "keep_newlines": None,
        "partitions": partitions,
    }
    return work.plan(prefix, stages, options, hidden=True)
