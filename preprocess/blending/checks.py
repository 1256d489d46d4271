"""Errors and warnings about a blend whose sources are each valid by themselves."""

import math
import os
from collections.abc import Iterator
from decimal import ROUND_DOWN, Context
from fractions import Fraction

from dprep.formats.base.units import count_of, name_files
from dprep.formats.blend.built import BlendRequest
from dprep.formats.blend.catalog import BlendCatalog
from dprep.formats.blend.ranges import format_ranges
from dprep.formats.blend.source_config import SourceConfig
from dprep.formats.errors import ConfigError
from dprep.formats.storage.inputs import repeated
from dprep.formats.tokens.catalog import TokenizerInfo
from dprep.preprocess.blending.leaks import leak_warnings, name_warnings
from dprep.preprocess.blending.opened_sources import OpenedSources
from dprep.preprocess.blending.report import SourceUse, usage
from dprep.preprocess.tokenizer.load import load_tokenizer
from dprep.preprocess.tokenizer.model import TokenizerModel
from dprep.preprocess.tokenizer.uses import TokenizerUses


def check_tokenizers(opened: OpenedSources) -> dict[str, int | None]:
    """Refuse different vocabularies, and return each source's EOD where it is known."""
    config, uses, eod_ids = opened.config, TokenizerUses(), {}
    configs = {source.name: source for source in config.sources}
    for source, *stores in zip(opened.sources, opened.stores, opened.valid_stores, strict=True):
        stated, user = configs.get(source.name), f"source {source.name}"
        known: list[TokenizerInfo | TokenizerModel]
        known = [shard.tokenizer for shard in source.all_shards if shard.tokenizer]
        if stated and stated.tokenizer:
            known.append(load_tokenizer(config.locate(stated.tokenizer)))
        for shard, store in zip(source.all_shards, stores[0] + stores[1], strict=True):
            if stated and not shard.tokenizer:
                name = None if stated.tokenizer else shard.tokenizer_name
                uses.add_unknown(user, store.dtype, name)
        for tokenizer in known:
            uses.add(user, tokenizer)
        own = {tokenizer.eos_id for tokenizer in known}
        eod_id = stated.eod_id if stated else None
        eod_ids[source.name] = own.pop() if eod_id is None and len(own) == 1 else eod_id
    uses.require_one(ConfigError, "state it as each source's `tokenizer`")
    return eod_ids


def check_overlap(request: BlendRequest) -> None:
    """A shard met twice could put one document in both training and validation."""
    owners: dict[str, tuple[SourceConfig, str]] = {}
    for stated, source in zip(request.config.sources, request.sources, strict=True):
        own: set[str] = set()
        for shard in source.shards:
            first, fingerprint = owners.setdefault(shard.fingerprint, (stated, source.fingerprint))
            # The very same source under two names is split alike.
            same_rule = (first.split, first.hashed) == (stated.split, stated.hashed)
            alike = same_rule and fingerprint == source.fingerprint
            if min(first.split[0], stated.split[0]) < 1 and (shard.fingerprint in own or not alike):
                raise ConfigError(
                    f"the data of {shard.prefix} is in source {first.name} and again in source "
                    f"{source.name}, so its validation documents could reach training",
                    "List each shard once.",
                )
            own.add(shard.fingerprint)
    for source in request.sources:
        for shard in source.valid.shards if source.valid else ():
            if shard.fingerprint in owners:
                raise ConfigError(
                    f"the data of {shard.prefix} is the `valid` of source {source.name}, and "
                    f"source {owners[shard.fingerprint][0].name} trains on it",
                    "List each shard once.",
                )


def check_new_sources(opened: OpenedSources) -> None:
    """Data that a continued run meets under a new name would start again from its beginning."""
    owners: dict[str, str] = {}
    earlier = opened.earlier_entries
    for entry, source in zip(earlier, opened.sources, strict=False):
        had = (shard.fingerprint for shard in source.shards[: len(entry.shard_documents)])
        owners |= dict.fromkeys(filter(None, [entry.fingerprint, *had]), entry.name)
    for number, source in enumerate(opened.sources):
        old_shards = len(earlier[number].shard_documents) if number < len(earlier) else 0
        added = source.shards[old_shards:]
        for fingerprint in (source.fingerprint, *(s.fingerprint for s in added)) if added else ():
            if fingerprint in owners:
                raise ConfigError(
                    f"source {source.name} holds data that the continued blend has as "
                    f"{owners[fingerprint]}, so its samples would repeat",
                    f"Keep {owners[fingerprint]} as it was, and add only new data.",
                )


def check_epochs(opened: OpenedSources, catalog: BlendCatalog) -> None:
    for stated, use in zip(opened.stated, usage(catalog, "train"), strict=True):
        if stated and stated.max_epochs is not None and use.epochs > float(stated.max_epochs):
            raise ConfigError(
                f"source {stated.name} would be seen for {use.epochs:,.2f} epochs, "
                f"more than its max_epochs of {float(stated.max_epochs):g}",
                f"{_what_fits(opened, stated, use)}, shorten the run, or raise max_epochs.",
            )


def _what_fits(opened: OpenedSources, stated: SourceConfig, use: SourceUse) -> str:
    excess = (use.epochs - float(stated.max_epochs or 0)) * use.samples_per_epoch
    config = opened.config
    future = config.samples - opened.past
    fits = use.samples - math.ceil(round(excess, 6))
    if stated.budget:
        return f"Lower its budget to `tokens: {fits * config.sequence_length}`"
    fits -= opened.continued.drawn_by_source()[stated.name] if opened.continued else 0
    if (share := Fraction(fits, future)) <= 0 or use.weight == 1:
        return "Add other data"
    if (typed := stated.typed_weight) and not any(p.weights for p in config.steering.phases):
        # What the budgets leave is shared out by weight.
        assert stated.weight
        share *= stated.weight / Fraction(use.weight).limit_denominator(10**15)
        if weight := typed * (1 / stated.weight - 1) * share / (1 - share):
            percent = "%" * ("%" in stated.section["weight"].text())
            return f"Lower its weight to {_rounded_down(weight * 100 ** len(percent))}{percent}"
    most = _rounded_down(100 * Fraction(fits, future))
    return f"Give it a weight that comes to at most {most}% of the samples"


def _rounded_down(number: Fraction) -> str:
    return f"{Context(3, ROUND_DOWN).divide(number.numerator, number.denominator):f}"


def blend_warnings(opened: OpenedSources, catalog: BlendCatalog) -> Iterator[str]:
    request = opened.request
    yield from leak_warnings(opened)
    yield from name_warnings(opened)
    for use, stores in zip(usage(catalog, "train"), opened.stores, strict=True):
        if use.packing and use.packing.split_documents and any(s.has_mask for s in stores):
            yield (
                f"source {use.name} has loss masks, and {use.packing.split_documents:,} of its "
                "documents are split: an answer may lose its prompt, and a sample may have no "
                "loss at all. Raise sequence_length, or set `long_documents: drop` or `truncate`"
            )
        if (packing := use.packing) and packing.lost_trained_tokens:
            yield (
                f"truncating source {use.name} loses {packing.lost_trained_tokens:,} trained "
                f"tokens an epoch: {count_of(packing.truncated_documents, 'document')} cut, and "
                f"{packing.dropped_documents:,} dropped for having nothing left to train on"
            )
        if stores and not use.samples and (use.weight or not request.config.steering.origin):
            yield f"the weight of source {use.name} is too small to draw a sample"
    for source in request.sources:
        if repeats := repeated(shard.prefix for shard in source.shards):
            yield f"source {source.name} repeats within each epoch: {name_files(repeats)}"
    earlier = {steps for old in catalog.lineage[1:2] for steps in old.skip_steps}
    if again := sorted(earlier.intersection(request.config.steering.skip_steps)):
        yield (
            f"the continued blend already skipped steps {format_ranges(again)}, so this skips the "
            "samples that moved up into them too. To skip them once, leave them out of "
            "skip_steps here"
        )
    if catalog.dtype is None and not all(s.tokenizer for o in request.sources for s in o.shards):
        yield "the shards differ in dtype, so they may come from different tokenizers"
    settings = request.config.megatron or {}
    used = {t.name for source in request.sources for s in source.shards if (t := s.tokenizer)}
    model = settings.get("tokenizer_model")
    if model and used and os.path.basename(model) not in map(os.path.basename, used):
        yield f"Megatron will load {model}, and the data was tokenized with {min(used)}"
