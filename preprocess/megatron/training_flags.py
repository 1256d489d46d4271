"""What a pretrain_gpt.py command line says about data."""

import argparse
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from dprep.formats.blend.config import SPLITS
from dprep.formats.errors import UsageError
from dprep.preprocess.megatron.data_lists import DataList, parse_list, read_list, read_split_lists
from dprep.preprocess.megatron.flags import FlagParser, MegatronTokenizer
from dprep.preprocess.megatron.sample_counts import (
    MODEL_PARALLEL,
    Sizes,
    sample_counts,
    schedule_warnings,
)

_FIRST_RELEASE = {
    "mid_level_dataset_surplus": 13,
    "full_validation": 14,
    "multiple_validation_sets": 14,
    "legacy_tokenizer": 15,
    "trust_remote_code": 15,
    "tokenizer_special_tokens": 16,
    "tokenizer_sentencepiece_legacy": 16,
    "phase_transition_iterations": 16,
    "eval_global_batch_size": 18,
    "start_eval_at_iter": 18,
    "step_batch_size_schedule": 18,
    "use_gigatoken": 19,
}
_TIKTOKEN_FALLBACK = 16, 17  # where --tiktoken-special-tokens stands in for any tokenizer's
# Dropping one of these changes the run's cache key, so no cure may advise just that.
_SKIP_CURE = "Skip prepare-cache for this run: Megatron builds what it needs as it starts."
_REFUSED = {
    "--mock-data": ("Megatron then makes up its tokens, and reads no shards", _SKIP_CURE),
    "--fim-data": ("dprep does not write the indices of a GPTFIMDataset", _SKIP_CURE),
    **dict.fromkeys(
        ["--sft", "--use-varlen-dataset"],
        ("Megatron then reads whole records, and has no indices for them", _SKIP_CURE),
    ),
    "--tokenizer-metadata": (
        "that file chooses the tokenizer's class, which is part of the cache key",
        _SKIP_CURE,
    ),
    "--train-full-dataset": (
        "Megatron then measures the run by an external data loader, not by indices",
        "To train on shards, give --train-samples in its place, both here and in training.",
    ),
    "--use-checkpoint-args": (
        "the checkpoint's tokenizer is then part of the cache key, and dprep reads no checkpoints",
        "Here, replace it with the --tokenizer-type and --tokenizer-model that the checkpoint "
        "was trained with, spelt as they were then.",
    ),
    "--yaml-cfg": (
        "Megatron then takes its settings from that file, which dprep does not read",
        "Here, replace it with the flags for the file's data, sizes, seed and tokenizer.",
    ),
}
# An unknown flag is refused if its name suggests data, unless it is known to be harmless.
_DATA_FLAG = re.compile(r"data(?!-parallel)|tokenizer|blend|^--split|^--train-(?!sync)")
_NOT_DATA_FLAG = re.compile(
    r".*(dataloader|metadata).*|--(no-|disable-)?(data-sharding|num-dataset-builder-threads"
    r"|per-dataset-sequences-path|data-per-class-fraction|save-tokenizer-assets"
    r"|sft-tokenizer-prompt-format|use-tokenizer-model-from-checkpoint-args"
    r"|(sft|varlen)-mock-dataset-config-json|(block|evidence|titles)-data-path)"
)


@dataclass(frozen=True)
class TrainingData:
    version: int
    seed: int
    sequence_length: int
    tokenizer: MegatronTokenizer
    cache: str
    split: str | None
    lists: list[DataList | None]
    """One for each split. With `split`, they are all the same."""
    sizes: list[Sizes]
    """One for each phase."""
    surplus: float
    separate_validation: bool
    list_copy: str | None
    """The text of a --data-args-path file, if Megatron could not read the one given."""
    warnings: list[str]


def parse_training_flags(arguments: Sequence[str], version: int) -> TrainingData:
    for flag in _names(arguments):
        if flag in _REFUSED:
            reason, cure = _REFUSED[flag]
            raise UsageError(f"dprep cannot honour {flag}: {reason}", cure)
    parser = training_parser()
    flags, others = parser.parse_known_args(arguments)
    for flag in _names(others):
        if _DATA_FLAG.search(flag) and not _NOT_DATA_FLAG.fullmatch(flag):
            raise UsageError(
                f"{flag} seems to concern data, and dprep does not know it",
                "Check its spelling. If that is right, it may change the files that Megatron "
                f"looks for. {_SKIP_CURE}",
            )
    for name, first in _FIRST_RELEASE.items():
        if version < first and getattr(flags, name) not in (None, False, ()):
            raise UsageError(
                f"Megatron 0.{version} has no --{name.replace('_', '-')}",
                "Pass the --megatron-version that you train with.",
            )
    if not 0 <= flags.seed < 2**32 or not 2 <= flags.seq_length < 2**31 - 1:
        raise UsageError("expected --seed from 0 to 2^32 - 1, and --seq-length from 2 to 2^31 - 2")
    split, lists, copy = _lists(flags)
    if not 0 <= (surplus := flags.mid_level_dataset_surplus or 0) < math.inf:
        raise UsageError(f"--mid-level-dataset-surplus {surplus}: expected a share from 0 up")
    if version in _TIKTOKEN_FALLBACK and flags.tiktoken_special_tokens:
        flags.tokenizer_special_tokens = (
            flags.tokenizer_special_tokens or flags.tiktoken_special_tokens
        )
    if version == 19 and flags.tensor_parallel_num_weight_shards:  # only 0.19 divides by it
        flags.tensor_model_parallel_size = flags.tensor_parallel_num_weight_shards
    sizes = sample_counts(flags, version)
    return TrainingData(
        version,
        flags.seed,
        flags.seq_length,
        MegatronTokenizer.taken_from(dict(vars(flags))),
        flags.data_cache_path,
        split,
        lists,
        sizes,
        0.005 if flags.mid_level_dataset_surplus is None else surplus,
        bool(flags.multiple_validation_sets),
        copy,
        [*parser.repeats(), *schedule_warnings(flags, sizes[0][0])],
    )


def _names(words: Sequence[str]) -> list[str]:
    return [word.partition("=")[0] for word in words if word.startswith("--")]


def training_parser() -> FlagParser:
    parser = FlagParser(allow_abbrev=False, add_help=False)
    parser.add_tokenizer_flags(default_type="GPT2BPETokenizer")
    add = parser.add_argument
    add("--data-cache-path", required=True)
    add("--seq-length", "--encoder-seq-length", type=int, required=True)
    add("--seed", type=int, default=1234)
    for name in ("data", *(f"{split}-data" for split in SPLITS)):
        add(f"--{name}-path", nargs="*")
    for name in ("split", "data-args-path", "per-split-data-args-path", "step-batch-size-schedule"):
        add(f"--{name}")
    for name in ("train-iters", "train-samples", "eval-interval", "start-eval-at-iter"):
        add(f"--{name}", type=_count)
    for name in ("global-batch-size", "eval-global-batch-size", "micro-batch-size"):
        add(f"--{name}", type=_count)
    add("--prepare-cache-world-size", type=_count)  # as in Megatron's tools/prepare_cache.py
    add("--tensor-parallel-num-weight-shards", type=_count)
    for name in MODEL_PARALLEL:
        add(f"--{name}-parallel-size", type=_count, default=1)
    add("--eval-iters", type=_count, default=100)
    add("--rampup-batch-size", type=_count, nargs=3)
    add("--phase-transition-iterations", type=lambda text: sorted(map(_count, text.split(","))))
    add("--mid-level-dataset-surplus", type=float)
    for name in ("skip-train", "full-validation", "multiple-validation-sets"):
        add(f"--{name}", action="store_true", default=None)
    return parser


def _count(text: str) -> int:
    if not text.strip().replace("_", "").isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, found {text!r}")
    return int(text)


def _lists(flags: argparse.Namespace) -> tuple[str | None, list[DataList | None], str | None]:
    per_split = {f"--{split}-data-path": getattr(flags, f"{split}_data_path") for split in SPLITS}
    has_per_split = any(words is not None for words in per_split.values())
    ways = flags.data_path, flags.data_args_path, flags.per_split_data_args_path, has_per_split
    if sum(map(bool, ways)) != 1:
        raise UsageError(
            "expected exactly one of --data-path, --data-args-path, --per-split-data-args-path, "
            "and --train-data-path with its companions"
        )
    if flags.data_path:
        split = "969, 30, 1" if flags.split is None else flags.split
        return split, [parse_list(flags.data_path, "--data-path")] * len(SPLITS), None
    if bool(flags.data_args_path) != (flags.split is not None):
        raise UsageError(
            "Megatron needs --split with --data-args-path, and none with per-split data"
        )
    if flags.data_args_path:
        found, copy = read_list(flags.data_args_path)
        return flags.split, [found] * len(SPLITS), copy
    if flags.per_split_data_args_path:
        return None, read_split_lists(flags.per_split_data_args_path), None
    return None, [None if w is None else parse_list(w, flag) for flag, w in per_split.items()], None
