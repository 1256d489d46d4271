"""What a pretrain_gpt.py command line says about data."""

import argparse
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from dprep.formats.blend.config import SPLITS
from dprep.formats.errors import UsageError, excerpt
from dprep.preprocess.megatron.data_lists import DataList, parse_list, read_list, read_split_lists
from dprep.preprocess.megatron.flags import FlagParser, MegatronTokenizer

Sizes = tuple[int, int | None, int]
"""The samples asked of train, valid and test. None asks for all there are."""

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
# Without one of these the run has another key, so no cure may be just to drop it.
_LET_MEGATRON = "Skip prepare-cache for this run: Megatron builds what it needs as it starts."
_REFUSED = {
    "--mock-data": ("Megatron then makes up its tokens, and reads no shards", _LET_MEGATRON),
    "--fim-data": ("dprep does not write the indices of a GPTFIMDataset", _LET_MEGATRON),
    **dict.fromkeys(
        ["--sft", "--use-varlen-dataset"],
        ("Megatron then reads whole records, and has no indices for them", _LET_MEGATRON),
    ),
    "--tokenizer-metadata": (
        "that file chooses the tokenizer's class, which is part of the cache key",
        _LET_MEGATRON,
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
# A flag that dprep does not know is taken to concern data if it sounds so, unless it is listed.
_SOUNDS_LIKE_DATA = re.compile(r"data(?!-parallel)|tokenizer|blend|^--split|^--train-(?!sync)")
_HARMLESS = re.compile(
    r".*(dataloader|metadata).*|--(no-|disable-)?(data-sharding|num-dataset-builder-threads"
    r"|per-dataset-sequences-path|data-per-class-fraction|save-tokenizer-assets"
    r"|sft-tokenizer-prompt-format|use-tokenizer-model-from-checkpoint-args"
    r"|(sft|varlen)-mock-dataset-config-json|(block|evidence|titles)-data-path)"
)
_MODEL_PARALLEL = "tensor-model", "pipeline-model", "context"
_SUFFIXES = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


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
        if _SOUNDS_LIKE_DATA.search(flag) and not _HARMLESS.fullmatch(flag):
            raise UsageError(
                f"{flag} seems to concern data, and dprep does not know it",
                "Check its spelling. If that is right, it may change the files that Megatron "
                f"looks for. {_LET_MEGATRON}",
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
    if version == 19 and flags.tensor_parallel_num_weight_shards:  # which only there cut the batch
        flags.tensor_model_parallel_size = flags.tensor_parallel_num_weight_shards
    sizes = _sizes(flags, version)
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
        [*parser.repeats(), *_schedule_warnings(flags, sizes[0][0])],
    )


def _names(words: Sequence[str]) -> list[str]:
    return [word.partition("=")[0] for word in words if word.startswith("--")]


def training_parser() -> FlagParser:
    parser = FlagParser(allow_abbrev=False, add_help=False)
    parser.add_tokenizer_flags(default_type="GPT2BPETokenizer")
    add = parser.add_argument
    add("--data-cache-path", required=True)
    add("--seq-length", "--encoder-seq-length", type=int, required=True)
    add("--tiktoken-special-tokens", nargs="+")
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
    for name in _MODEL_PARALLEL:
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


def _sizes(flags: argparse.Namespace, version: int) -> list[Sizes]:
    if bool(flags.train_iters) == bool(flags.train_samples):
        raise UsageError("expected exactly one of --train-iters and --train-samples")
    train = flags.train_samples or flags.train_iters * _batch(flags)
    per_evaluation = flags.eval_iters and flags.eval_iters * (
        flags.eval_global_batch_size or _batch(flags)
    )
    valid = None if flags.full_validation else per_evaluation * _evaluations(flags, version)
    phases = [0, *(step * _batch(flags) for step in flags.phase_transition_iterations or ()), train]
    if len(phases) > 2 and not (flags.train_samples and phases[-2] < train):
        raise UsageError("--phase-transition-iterations must lie within --train-samples")
    return [(end - start, valid, per_evaluation) for start, end in pairwise(phases) if end > start]


def _batch(flags: argparse.Namespace) -> int:
    """What Megatron sizes datasets by, even when a schedule sets the batch of each step."""
    if flags.global_batch_size:
        return int(flags.global_batch_size)
    if not (flags.micro_batch_size and (gpus := flags.prepare_cache_world_size)):
        raise UsageError(
            "without --global-batch-size, Megatron's sample counts depend on the number of GPUs",
            "Give that number as --prepare-cache-world-size, and the run's --micro-batch-size.",
        )
    per_model = math.prod(
        getattr(flags, f"{name.replace('-', '_')}_parallel_size") for name in _MODEL_PARALLEL
    )
    if not per_model or gpus % per_model:
        raise UsageError(
            f"--prepare-cache-world-size {gpus}: expected a multiple of {per_model}, "
            "the product of the tensor, pipeline and context parallel sizes"
        )
    return int(flags.micro_batch_size * gpus // per_model)


def _evaluations(flags: argparse.Namespace, version: int) -> int:
    if (flags.skip_train and version >= 16) or not flags.eval_iters:
        return 1
    if not (interval := flags.eval_interval) and version >= 21:
        return 1
    if not (interval := 1000 if interval is None and version < 16 else interval):
        raise UsageError(f"Megatron 0.{version} needs an --eval-interval above 0")
    skipped = (flags.start_eval_at_iter or 0) // interval
    return int(max(0, _iterations(flags, version) // interval + 1 - skipped))


def _iterations(flags: argparse.Namespace, version: int) -> int:
    if flags.train_iters:
        return int(flags.train_iters)
    if flags.step_batch_size_schedule is not None:
        return _scheduled_iterations(flags, flags.train_samples)
    batch, iterations, consumed = _batch(flags), 0, 0
    if flags.rampup_batch_size and version < 18:  # later releases accept it, and ignore it
        start, increment, ramp = flags.rampup_batch_size
        if not (0 < start < batch and increment and ramp) or (batch - start) % increment:
            raise UsageError("--rampup-batch-size must reach --global-batch-size in whole steps")
        per_increment = ramp / ((batch - start) // increment)
        while consumed <= min(ramp, flags.train_samples):
            consumed += start + int(consumed / per_increment) * increment
            iterations += 1
    return int(iterations + max(0, flags.train_samples - consumed) // batch)


def _schedule(flags: argparse.Namespace) -> list[tuple[int, int]]:
    """The samples consumed before each batch size starts, and that size."""
    text = flags.step_batch_size_schedule
    try:
        pairs = (map(_scaled, entry.split(":")) for entry in text.replace(",", " ").split())
        steps = sorted((tokens // flags.seq_length, batch) for tokens, batch in pairs)
    except (ValueError, OverflowError):
        steps = []
    starts = dict(steps)
    if not steps or steps[0][0] or len(starts) < len(steps) or min(starts.values()) < 1:
        raise UsageError(
            f"--step-batch-size-schedule {excerpt(text)}: expected TOKENS:BATCH pairs that start "
            "at 0 and lie at least a sample apart, such as '0:16 2.4B:320'"
        )
    return steps


def _scaled(text: str) -> int:
    scale = _SUFFIXES.get(text[-1:].upper())
    return int(float(text[:-1]) * scale if scale else float(text))


def _scheduled_iterations(flags: argparse.Namespace, samples: int) -> int:
    """How many it takes to consume `samples`. A batch that crosses a threshold is not cut."""
    iterations = consumed = 0
    for (_, batch), (end, _) in pairwise([*_schedule(flags), (samples, 0)]):
        count = max(0, -(-(min(end, samples) - consumed) // batch))
        iterations, consumed = iterations + count, consumed + count * batch
    return iterations


def _schedule_warnings(flags: argparse.Namespace, asked: int) -> Iterator[str]:
    if flags.step_batch_size_schedule is None:
        return
    if flags.global_batch_size:
        yield (
            "Megatron refuses --global-batch-size beside --step-batch-size-schedule, as in its own "
            "gpt3 example, and without it may look for other files. Remove it both here and in "
            "training, and give the number of GPUs here as --prepare-cache-world-size"
        )
    if (covered := _scheduled_iterations(flags, asked + 1) - 1) < (flags.train_iters or 0):
        yield (
            f"Megatron asks for {asked:,} training samples, which under the schedule last for "
            f"{covered:,} of {flags.train_iters:,} iterations. Give --train-samples in place of "
            "--train-iters, both here and in training"
        )
