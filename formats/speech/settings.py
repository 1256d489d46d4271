"""The keys of a section that decide its batches."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from dprep.formats.speech.catalog import SetSettings, SpeechSource
from dprep.formats.speech.problems import Problems
from dprep.formats.speech.values import Setting

MAX_BUCKETS = 10_000
TOKEN_KEYS = "use_multimodal_sampling", "max_tokens", "min_tokens", "max_tps", "min_tps"
SETTING_KEYS = (
    *(key for key in SetSettings.__struct_fields__ if key not in ("draws_seed", "token_bins")),
    "use_bucketing",
)


def read_settings(
    place: Setting, entries: Mapping[str, Setting], problems: Problems, *, training: bool
) -> SetSettings:
    """Whatever has no effect is given one value, so that it cannot change the key."""
    get: Any = partial(problems.get, entries)
    before = problems.count
    bins, token_bins = get("bucket_duration_bins", _bins) or (None, None)
    sizes = get("bucket_batch_size", lambda node: [item.count() for item in node.items()])
    if (sizes or token_bins) and len(sizes or ()) != len(bins or ()) and problems.count == before:
        problem = f"expected one size for each of the {len(bins or ())} bucket_duration_bins"
        wrong = entries["bucket_batch_size"] if sizes else place
        problems.add(wrong.error(problem, "List them under bucket_batch_size."))
    by_tokens = bool(get("use_multimodal_sampling", Setting.switch))
    size = None if sizes else get("batch_size", Setting.count)
    seconds = None if sizes or by_tokens else get("batch_duration", Setting.positive)
    tokens = None if sizes else get("batch_tokens", Setting.count)
    if tokens and not by_tokens:
        problems.warn(entries["batch_tokens"], "it has no effect without use_multimodal_sampling")
        tokens = None
    if not (size or seconds or tokens or sizes) and problems.count == before:
        limit = "batch_tokens" if by_tokens else "batch_duration"
        problems.add(place.error("no batch is limited", f"Set batch_size, {limit} or both."))
    buckets = len(bins) + 1 if bins else 1
    if not bins and get("use_bucketing", Setting.switch):
        buckets = get("num_buckets", lambda node: node.count(1, MAX_BUCKETS)) or 30
    shuffle = bool(get("shuffle", Setting.switch))
    seed = get("seed", _seed) if shuffle else 0
    return SetSettings(
        batch_size=size,
        batch_duration=seconds,
        quadratic_duration=seconds and get("quadratic_duration", Setting.positive),
        num_buckets=buckets,
        bucket_duration_bins=bins,
        bucket_batch_size=sizes,
        min_duration=get("min_duration", _least),
        max_duration=get("max_duration", _most),
        shuffle=shuffle,
        seed=max(0, seed or 0),
        force_finite=not training or bool(get("force_finite", Setting.switch)),
        sample_rate=get("sample_rate", Setting.count) or 16000,
        channel_selector=get("channel_selector", _channel),
        draws_seed=seed == -1,
        drop_last=bool(get("drop_last", Setting.switch)),
        prompt_format=get("prompt_format", Setting.text),
        use_multimodal_sampling=by_tokens,
        token_equivalent_duration=(
            get("token_equivalent_duration", Setting.positive) if by_tokens else None
        ),
        measure_total_length=get("measure_total_length", Setting.switch) is not False,
        batch_tokens=tokens,
        quadratic_factor=tokens and get("quadratic_factor", Setting.positive),
        token_bins=token_bins,
        bucketing_2d_strict_mode=(
            not token_bins or get("bucketing_2d_strict_mode", Setting.switch) is not False
        ),
        min_tokens=get("min_tokens", _least),
        max_tokens=get("max_tokens", _most),
        min_tps=get("min_tps", _least),
        max_tps=get("max_tps", _max_tps),
    )


def fit_to_sources(
    settings: SetSettings,
    sources: list[SpeechSource],
    entries: Mapping[str, Setting],
    problems: Problems,
) -> SetSettings:
    """Without the limits that NeMo would not apply to these sources."""
    has_cuts = not all(source.conversation for source in sources)
    has_conversations = any(source.conversation for source in sources)
    idle: dict[str, str] = {}
    if not has_conversations:
        idle |= dict.fromkeys(("min_tokens", "max_tokens"), "it limits only conversations")
    if not has_cuts:
        idle |= dict.fromkeys(("min_tps", "max_tps"), "it does not limit conversations")
    elif isinstance(ratios := settings.max_tps, list):
        strict = settings.token_bins and settings.bucketing_2d_strict_mode
        if not strict or settings.use_multimodal_sampling:
            idle["max_tps"] = "a list limits only strict buckets of seconds and tokens"
        elif len(ratios) != (buckets := len(settings.token_bins or ())):
            raise entries["max_tps"].error(f"expected one for each of the {buckets} buckets")
    for key, reason in idle.items():
        if getattr(settings, key) is not None:
            problems.warn(entries[key], f"it has no effect here, as in NeMo: {reason}")
    settings = replace(settings, **dict.fromkeys(idle))
    if settings.use_multimodal_sampling and has_cuts and not settings.token_equivalent_duration:
        raise entries["use_multimodal_sampling"].error(
            "it needs token_equivalent_duration", "Set that to the seconds in one audio frame."
        )
    if has_conversations and settings.channel_selector is not None:
        raise entries["channel_selector"].error(
            "NeMo selects no channel in a conversation", "Remove it."
        )
    if has_conversations and settings.token_bins and not settings.use_multimodal_sampling:
        raise entries["bucket_duration_bins"].error(
            "a conversation is measured only in tokens", "Set use_multimodal_sampling: true."
        )
    return settings if settings.counts_tokens else replace(settings, measure_total_length=True)


def _bins(node: Setting) -> tuple[list[float], list[float] | None]:
    """The first and the second dimension."""
    rows = [item.items() if item.is_list else [item] for item in node.items()]
    if {len(row) for row in rows} not in ({1}, {2}):
        raise node.error("expected only durations, or only pairs of a duration and tokens")
    bins = [[item.positive() for item in row] for row in rows]
    paired = len(bins[0]) == 2
    # NeMo's estimate of pairs may give one twice.
    if len(bins) > MAX_BUCKETS or any(a > b or (a == b and not paired) for a, b in pairwise(bins)):
        raise node.error(f"expected up to {MAX_BUCKETS:,} durations in rising order")
    return [row[0] for row in bins], [row[1] for row in bins] if paired else None


def _seed(node: Setting) -> int:
    """-1 if it is to be drawn."""
    return -1 if node.value in ("trng", "randomized") else node.count(0, 2**32 - 1)


def _least(node: Setting) -> float | None:
    return number if (number := node.real()) > 0 else None


def _most(node: Setting) -> float | None:
    return number if (number := node.real()) < math.inf else None


def _max_tps(node: Setting) -> float | list[float] | None:
    if not node.is_list:
        return _most(node)
    # JSON has no infinity.
    return [min(item.real(), 1e18) for item in node.items()] if node.value else None


def _channel(node: Setting) -> int | str:
    return node.value if isinstance(node.value, str) else node.count(0)
