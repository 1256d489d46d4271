"""A config's `megatron:` section, turned into the very flags that the cache is then built from."""

import math
import os
import re
import shlex
from fractions import Fraction

from dprep.formats.blend.catalog import SplitIndex, Stream
from dprep.formats.blend.config import whole_shares
from dprep.formats.blend.megatron_section import MEGATRON_LISTS, MEGATRON_PATHS, MEGATRON_SWITCHES
from dprep.formats.errors import ConfigError, UsageError
from dprep.preprocess.blending.megatron_steering import (
    ShardWeights,
    add_steered_training,
    steering_flags,
    with_earlier_shards,
)
from dprep.preprocess.blending.opened_sources import OpenedSources
from dprep.preprocess.blending.plan import BlendPlan
from dprep.preprocess.indexing.interleave import apportion
from dprep.preprocess.indexing.tasks import TextTask
from dprep.preprocess.megatron.cache_plan import CachePlanner, PlannedSplit
from dprep.preprocess.megatron.training_flags import parse_training_flags
from dprep.preprocess.megatron.versions import minor_version

FOLDER = "megatron"
_LIST_FILE = f"{FOLDER}/data-args.txt"
_SHARDS_ON_A_COMMAND_LINE = 32


def plan_megatron_order(opened: OpenedSources) -> BlendPlan:
    request = opened.request
    steered = bool(request.config.steering)
    shards = _shard_weights(opened)
    shards = with_earlier_shards(opened, shards) if steered else shards
    pairs = [(repr(float(w)), opened.sources[s].shards[n].prefix) for (s, n), w in shards.items()]
    data_flags = ["--data-path", *(word for pair in pairs for word in pair)]
    flags = _training_flags(opened)
    try:
        version = minor_version((request.config.megatron or {})["version"])
        flags += steering_flags(version) if steered else []
        data = parse_training_flags([*data_flags, *flags], version)
        planned = CachePlanner(data, f"{FOLDER}/").splits()
        if version >= 13 and (surplus := _surplus_needed(planned)):
            flags += ["--mid-level-dataset-surplus", surplus]
            data = parse_training_flags([*data_flags, *flags], version)
            planned = CachePlanner(data, f"{FOLDER}/").splits()
    except UsageError as error:
        raise ConfigError(
            f"{request.config.path}: megatron: {_as_keys(error.message)}", _as_keys(error.cure)
        ) from error

    plan = BlendPlan()
    if data.tokenizer.tokenizer_type == "NullTokenizer":
        plan.eod_id = data.tokenizer.null_vocabulary(version)[1]
    if len(pairs) > _SHARDS_ON_A_COMMAND_LINE and all(len(p.split()) == 1 for _, p in pairs):
        plan.tasks.append(TextTask.of(_LIST_FILE, "".join(f"{w} {p}\n" for w, p in pairs)))
        data_flags = ["--data-args-path", os.path.join(request.folder, _LIST_FILE)]
    plan.megatron_flags = [*data_flags, *flags]
    for split in planned:
        if steered and split.split == "train":
            add_steered_training(plan, opened, shards, split, version)
        else:
            _add_stock_split(plan, shards, split)
    return plan


def _as_keys(text: str) -> str:
    """A message about Megatron's flags, for someone who wrote them as the config's keys."""
    text = text.replace("--megatron-", "--").replace("--seq-length", "--sequence-length")
    return re.sub(r"--([a-z-]+)", lambda flag: f"`{flag[1].replace('-', '_')}`", text)


def _shard_weights(opened: OpenedSources) -> ShardWeights:
    shards = {}
    for number, stores in enumerate(opened.stores):
        weight = opened.weights[number]
        if weight and any(store.has_mask for store in stores):
            raise ConfigError(
                f"source {opened.sources[number].name} has a loss mask, which Megatron's "
                "arrays cannot express: Megatron would train on every token",
                "Remove the `megatron` section, and load the blend with BlendDataset.",
            )
        total = opened.tokens(number)
        for shard, store in enumerate(stores):
            if weight and store.tokens:
                shards[number, shard] = weight * Fraction(store.tokens, total)
    return shards


def _add_stock_split(plan: BlendPlan, shards: ShardWeights, split: PlannedSplit) -> None:
    # The build replaces this estimate with Megatron's own rounding.
    drawn = apportion(split.samples, list(shards.values()))
    streams = [
        Stream(
            files=task.files,
            source=source,
            shard=shard,
            tokens=task.tokens,
            samples_per_epoch=task.samples_in(1),
            drawn=count,
        )
        for (source, shard), task, count in zip(shards, split.datasets, drawn, strict=True)
    ]
    plan.splits[split.split] = SplitIndex(samples=split.samples, files=split.files, streams=streams)
    plan.order_tasks[split.split] = split.blend_with_tallies()
    plan.tasks += [*split.datasets, plan.order_tasks[split.split]]


def _surplus_needed(planned: list[PlannedSplit]) -> str | None:
    """Megatron rounds every shard's share up, so many small shards make it overdraw large ones."""
    overdrawn = any(
        task.samples < math.ceil(weight * split.samples)
        for split in planned
        if split.blend
        for task, weight in zip(split.datasets, split.blend.weights, strict=True)
    )
    worst = max((split.samples / split.asked - 1 for split in planned if split.asked), default=0)
    return f"{worst + 0.006:.3f}" if overdrawn else None


def _training_flags(opened: OpenedSources) -> list[str]:
    config = opened.config
    settings, batch = dict(config.megatron or {}), config.steps.size_of(1)
    del settings["version"]
    steps, rest = divmod(config.samples, batch)
    values = {
        "data_cache_path": os.path.join(opened.request.folder, FOLDER),
        "split": ",".join(map(str, whole_shares(config.split))),
        "seq_length": config.sequence_length,
        "seed": config.seed,
        "global_batch_size": batch,
        **({"train_samples": config.samples} if rest else {"train_iters": steps}),
        "eval_iters": _eval_iters(opened, batch),
        "eval_interval": max(1, steps),
    } | {k: config.locate(v) if k in MEGATRON_PATHS else v for k, v in settings.items()}
    words = []
    for key, value in values.items():
        flag = f"--{key.replace('_', '-')}"
        given = shlex.split(str(value)) if key in MEGATRON_LISTS else [str(value)]
        words += [flag] if key in MEGATRON_SWITCHES else [flag, *given]
    return words


def _eval_iters(opened: OpenedSources, batch: int) -> int:
    config = opened.config
    if config.eval_samples:
        return -(-config.eval_samples // batch)
    if not (share := config.split[1] or config.split[2]):
        return 0
    tokens = share * sum(opened.tokens(n) for n, weight in enumerate(opened.weights) if weight)
    return max(1, int(tokens / config.sequence_length / batch))
