"""How many samples Megatron asks of each split, given its flags for batches and iterations."""

import argparse
import math
from collections.abc import Iterator
from itertools import pairwise

from dprep.formats.errors import UsageError, excerpt

Sizes = tuple[int, int | None, int]
"""The samples asked of train, valid and test. None asks for all there are."""

MODEL_PARALLEL = "tensor-model", "pipeline-model", "context"
_SUFFIXES = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def sample_counts(flags: argparse.Namespace, version: int) -> list[Sizes]:
    """One for each phase."""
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
        getattr(flags, f"{name.replace('-', '_')}_parallel_size") for name in MODEL_PARALLEL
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


def schedule_warnings(flags: argparse.Namespace, asked: int) -> Iterator[str]:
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
