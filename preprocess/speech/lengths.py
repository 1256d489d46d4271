"""How long NeMo takes each cut to be, and so its bucket and whether a filter drops it."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from dprep.formats.speech.catalog import SetSettings

Ints = npt.NDArray[np.int64]
Floats = npt.NDArray[np.float64]
Tokens = npt.NDArray[np.int32]
"""A row for each cut: a conversation's input and output, or 0 and a plain cut's tokens."""


def lengths_of(durations: Floats, tokens: Tokens | None, settings: SetSettings) -> Floats:
    """In seconds, or with `use_multimodal_sampling` in audio frames and tokens."""
    if tokens is None or not settings.use_multimodal_sampling:
        return durations
    inputs, outputs = tokens.T
    frames = np.ceil(durations / (settings.token_equivalent_duration or 1))
    if settings.token_bins or not settings.measure_total_length:
        outputs = 0
    elif settings.prompt_format and not settings.bucket_batch_size:
        outputs = np.where(inputs, outputs, 0)  # NeMo then overlooks a plain cut's prompt
    lengths: Floats = np.where(inputs, inputs, frames) + outputs
    return lengths


def costs(lengths: Floats, settings: SetSettings) -> Floats:
    """What each cut counts as against `batch_duration` or `batch_tokens`."""
    if (quadratic := settings.quadratic_duration or settings.quadratic_factor) is None:
        return lengths
    return lengths + lengths**2 / quadratic


def given_buckets(lengths: Floats, tokens: Tokens | None, settings: SetSettings) -> Ints:
    """The first of `bucket_duration_bins` that holds each cut, or else their count."""
    bins = settings.bucket_duration_bins or []
    if tokens is None or not settings.token_bins:
        return np.searchsorted(bins, lengths)
    buckets, nearest = np.full(len(lengths), len(bins)), np.searchsorted(bins, lengths)
    for bucket, most in reversed(list(enumerate(settings.token_bins))):
        first = np.searchsorted(bins, bins[bucket])
        fits = nearest == first if settings.bucketing_2d_strict_mode else nearest <= first
        buckets[fits & (tokens[:, 1] <= most)] = bucket
    return buckets


def filter_cuts(
    durations: Floats, settings: SetSettings, tokens: Tokens | None = None
) -> tuple[Ints, dict[str, int]]:
    """The places of the cuts that are kept, and how many each setting drops."""
    kept = np.ones(len(durations), np.bool_)
    dropped = {}
    for reason, passing in _filters(durations, tokens, settings):
        if count := int(np.count_nonzero(kept & ~passing)):
            dropped[reason] = count
            kept &= passing
    return np.flatnonzero(kept), dropped


def _filters(
    durations: Floats, tokens: Tokens | None, settings: SetSettings
) -> Iterator[tuple[str, npt.NDArray[np.bool_]]]:
    measures = {"duration": durations}
    if tokens is not None:  # NaN passes: each of these limits is for one kind of example
        inputs, outputs = tokens.T
        counted = inputs + outputs * settings.measure_total_length
        measures["tokens"] = np.where(inputs, counted, np.nan)
        measures["tps"] = np.where(inputs, np.nan, outputs / durations)
    for name, measure in measures.items():
        if (least := getattr(settings, f"min_{name}")) is not None:
            yield f"min_{name}", ~(measure < least)
        if isinstance(most := getattr(settings, f"max_{name}"), int | float):
            yield f"max_{name}", ~(measure > most)
    lengths = lengths_of(durations, tokens, settings)
    if settings.batch_length:
        reason = "batch_tokens" if settings.batch_tokens else "batch_duration"
        yield reason, costs(lengths, settings) <= settings.batch_length
    if settings.bucket_batch_size:
        buckets = given_buckets(lengths, tokens, settings)
        yield "bucket_duration_bins", buckets < len(settings.bucket_batch_size)
        if isinstance(settings.max_tps, list):
            yield "max_tps", ~(measures["tps"] > np.array([*settings.max_tps, np.inf])[buckets])
