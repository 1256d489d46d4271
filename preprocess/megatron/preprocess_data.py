"""`dprep megatron preprocess-data`: Megatron's tools/preprocess_data.py on dprep's pipeline."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from msgspec import Struct, structs

from dprep.formats import storage
from dprep.formats.corpus.reader import PieceReader
from dprep.formats.corpus.records import Chunk, ReadOptions, Records
from dprep.formats.errors import TokenizerError, UsageError, respell, respelt
from dprep.formats.manifest import Output
from dprep.formats.tokens import megatron, origins
from dprep.formats.tokens.catalog import TokenCatalog
from dprep.formats.units import GIB, MIB, parse_size
from dprep.preprocess.choices import OnError, check_choices
from dprep.preprocess.megatron.flags import MegatronTokenizer
from dprep.preprocess.megatron.join import JoinedSummaryTask, JoinTask
from dprep.preprocess.megatron.tokenizer import resolve
from dprep.preprocess.megatron.versions import minor_version
from dprep.preprocess.progress import Progress
from dprep.preprocess.rejects import RejectPolicy
from dprep.preprocess.runner.context import TaskContext
from dprep.preprocess.runner.job import Job, RunOptions, Stage, Task
from dprep.preprocess.runner.run import preview_job
from dprep.preprocess.tokenizing.encoder import EncodeOptions, Framing, loading_encoder
from dprep.preprocess.tokenizing.job import Tokenization
from dprep.preprocess.tokenizing.report import TokenizeReport, carry_out
from dprep.preprocess.tokenizing.sentences import find_punkt
from dprep.preprocess.tokenizing.shard import ShardFiles, ShardTask

JOB = "megatron preprocess-data"
PART_SIZE = GIB
SENTENCE_PART_SIZE = 32 * MIB  # punkt is a hundred times slower, and runs on one core
_UINT16_BELOW = 65500
_OWN_FLAGS = {
    "--text-key": "--json-keys",
    "--input-format": None,
    "--tokenizer": "the tokenizer",
    "--special-tokens": "the reading of special tokens",
    "--dtype": "the dtype",
    "--fast": "the use of a fast engine",
}
_OWN_FRAMING = {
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
    encoding = EncodeOptions(
        model,
        Framing(model.added_before, model.added_after, end, keep_empty=True),
        "uint16" if model.vocab_size < _UINT16_BELOW else "int32",
        parse_special,
        fast,
        find_punkt(lang, keep_newlines=keep_newlines) if split_sentences else None,
    )
    level = "sentence" if split_sentences else "document"
    part_size = SENTENCE_PART_SIZE if split_sentences else PART_SIZE
    loading_encoder(encoding)  # while the input is looked over
    keys = list(dict.fromkeys(json_keys))
    jobs: dict[str, tuple[Tokenization, Job[TokenCatalog], str]] = {}
    # Leaving out a record for one key would misalign the others.
    flags = _OWN_FLAGS | ({"--on-error": None} if keys[1:] else {})
    with respelt(flags):
        for key in keys:
            prefix = storage.absolute(f"{os.fspath(output_prefix)}_{key}_{level}")
            reading = ReadOptions(key, max_record_size=record_bytes, lists=True)
            work = Tokenization.plan(
                JOB, [input], Output.at_prefix(prefix), reading, encoding, policy, part_size
            )
            work.warnings.extend(doubts)
            hands = 1 if keep_sequential_samples else partitions
            job = _job(work, prefix, hands, check_keys=keys if keys[1:] and not jobs else [])
            jobs[key] = work, job, prefix
        for key in keys[1:]:
            preview_job(jobs[key][1], run)  # what stops one key must stop the first too
        outputs = {}
        for key, (work, job, prefix) in jobs.items():
            report = carry_out(work, job, run, path=prefix, dry_run=dry_run)
            warnings = [respell(warning, _OWN_FRAMING) for warning in report.warnings]
            outputs[key] = structs.replace(report, warnings=warnings)
    return PreprocessDataReport(f"0.{version}", outputs)


class KeyCheckTask(Task[int], frozen=True):
    """Reads every key before the first is published, so that their files always line up."""

    shard: ShardTask
    keys: list[str]

    def run(self, context: TaskContext) -> int:
        for piece in self.shard.pieces:
            readings = (structs.replace(self.shard.reading, text_key=key) for key in self.keys)
            readers = [PieceReader(piece, reading) for reading in readings]
            lines, reported = [0] * len(readers), 0
            for chunks in zip_longest(*readers, fillvalue=Chunk.parsed(0, Records())):
                for number, records in enumerate(chunk.parse() for chunk in chunks):
                    for reject in records.rejects:
                        line = lines[number] + reject.line
                        place = partial(self.shard.place, piece, line, context)
                        self.shard.policy.admit(context, 1, place, reject)
                    lines[number] += records.span
                context.advance(readers[0].consumed - reported)
                reported = readers[0].consumed
        return 0


def _job(work: Tokenization, prefix: str, hands: int, check_keys: list[str]) -> Job[TokenCatalog]:
    output, name = Output.at_prefix(prefix), os.path.basename(prefix)
    lines = f"{output.state}/documents{origins.SUFFIX}"
    direct = len(work.shards) == 1 and hands == 1

    def files_of(part: str) -> ShardFiles:
        base = f"{output.scratch}/{part}"
        pair = (name, lines) if direct else (base, base + origins.SUFFIX)
        return ShardFiles(*pair, rejects=f"{base}.rejects")

    parts = work.name_shards(files_of)
    stages: list[Stage[Any]] = [work.stage(parts)]
    if check_keys:
        checks = [
            KeyCheckTask(name=f"check-{t.name}", outputs=(), size=t.size, shard=t, keys=check_keys)
            for t in stages[0].tasks
            if isinstance(t, ShardTask)
        ]
        stages.insert(0, Stage("check keys", checks))
    kept_lines = lines if hands == 1 else None
    if not direct:
        join = JoinTask(
            name="join",
            outputs=(*(name + suffix for suffix in megatron.SUFFIXES), lines),
            size=work.size,
            parts=parts,
            prefix=name,
            origins=kept_lines,
            dtype=work.encoding.dtype,
            hands=hands,
        )
        stages.append(Stage("join", [join]))
    summary = JoinedSummaryTask(
        **work.summary_fields(parts, folder=f"{output.state}/"), prefix=name, origins=kept_lines
    )
    framing, punkt = work.encoding.framing, work.encoding.punkt
    recipe = work.recipe(
        json_keys=work.reading.text_key,
        tokenizer_hf_include_special_tokens=(framing.before, framing.after),
        append_eod=framing.end,
        split_sentences=punkt and punkt.checksum,
        keep_newlines=punkt and punkt.keep_newlines,
        partitions=hands,
    )
    return Job(recipe, output, stages, summary, [work.encoding.tokenizer.name])
