"""`dprep megatron preprocess-data`: Megatron's tools/preprocess_data.py on dprep's pipeline."""

import os
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from dprep.formats import storage
from dprep.formats.corpus.records import ReadOptions
from dprep.formats.errors import TokenizerError, UsageError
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
from dprep.preprocess.runner.job import Job, RunOptions, Stage
from dprep.preprocess.tokenizing.encoder import EncodeOptions, Framing, loading_encoder
from dprep.preprocess.tokenizing.job import Tokenization
from dprep.preprocess.tokenizing.report import TokenizeReport, carry_out
from dprep.preprocess.tokenizing.sentences import find_punkt
from dprep.preprocess.tokenizing.shard import ShardFiles

PART_SIZE = GIB
SENTENCE_PART_SIZE = 32 * MIB  # punkt is a hundred times slower, and runs on one core
_UINT16_BELOW = 65500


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
    outputs = {}
    loading_encoder(encoding)  # while the input is looked over
    for key in dict.fromkeys(json_keys):
        prefix = storage.absolute(f"{os.fspath(output_prefix)}_{key}_{level}")
        reading = ReadOptions(key, max_record_size=record_bytes, lists=True)
        work = Tokenization.plan(
            [input], Output.at_prefix(prefix), reading, encoding, policy, part_size
        )
        work.warnings.extend(doubts)
        job = _job(work, prefix, hands=1 if keep_sequential_samples else partitions)
        outputs[key] = carry_out(work, job, run, path=prefix, dry_run=dry_run)
    return PreprocessDataReport(f"0.{version}", outputs)


def _job(work: Tokenization, prefix: str, hands: int) -> Job[TokenCatalog]:
    output, name = Output.at_prefix(prefix), os.path.basename(prefix)
    lines = f"{output.state}/documents{origins.SUFFIX}"
    direct = len(work.shards) == 1 and hands == 1

    def files_of(part: str) -> ShardFiles:
        base = f"{output.scratch}/{part}"
        pair = (name, lines) if direct else (base, base + origins.SUFFIX)
        return ShardFiles(*pair, rejects=f"{base}.rejects")

    parts = work.name_shards(files_of)
    stages: list[Stage[Any]] = [work.stage(parts)]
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
        "megatron preprocess-data",
        json_keys=work.reading.text_key,
        tokenizer_hf_include_special_tokens=(framing.before, framing.after),
        append_eod=framing.end,
        split_sentences=punkt and punkt.checksum,
        keep_newlines=punkt and punkt.keep_newlines,
        partitions=hands,
    )
    return Job(recipe, output, stages, summary, may_replace_foreign=True)
