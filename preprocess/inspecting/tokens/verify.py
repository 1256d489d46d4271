"""Verify token shards: read every byte, and report each rule that they break."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.units import MIB
from dprep.formats.errors import InputError
from dprep.formats.findings import Finding, Rule, Violations
from dprep.formats.manifest import OutputFile
from dprep.formats.tokens.collection import ShardCollection, ShardFinder
from dprep.formats.tokens.store import NO_LOSS, TOKENS, Tokens
from dprep.preprocess.inspecting.checksums import check_files, file_findings
from dprep.preprocess.inspecting.inspection import InspectedShard, Inspection
from dprep.preprocess.inspecting.tokens.repeats import SHORTEST_RUN, RunCheck
from dprep.preprocess.inspecting.tokens.separators import (
    SeparatorCheck,
    Separators,
    infer_separators,
)

SHARD_CHECKS = "structure", "sizes", "separators", "repeated runs"
SCAN_BYTES = 2 * MIB
"""How much of a shard is checked at a time."""


def verify_shards(
    collection: ShardCollection, inspection: Inspection
) -> tuple[list[Finding], list[InspectedShard]]:
    """Return the findings, and the shards whose index is sound."""
    found: list[Finding] = []
    opened: list[tuple[InspectedShard, bool]] = []
    finder = ShardFinder()
    for shard in InspectedShard.all_in(collection):
        with inspection.collect_errors(found, shard.prefix):
            found += (broken := list(shard.store.index_findings()))
            opened.append((shard, not broken))
            found += _check_other_tensors(shard, finder)
    sound = [shard for shard, is_sound in opened if is_sound]
    unknown = [shard.store for shard in sound if not _recorded_separators(shard)]
    inferred = infer_separators(unknown, inspection.tokenizer)
    found += _separator_warnings(sound, inferred, inspection)

    files = collection.recorded_files()
    unread = [(s, is_sound) for s, is_sound in opened if s.prefix not in inspection.scanned]
    size = sum(shard.store.tokens * shard.store.dtype.itemsize for shard, _ in unread)
    with inspection.stage("verify", size):
        for shard, is_sound in unread:
            separators = (_recorded_separators(shard) or inferred) if is_sound else None
            own = inspection.scanned.setdefault(shard.prefix, [])
            with inspection.collect_errors(own, path := shard.store.data_path):
                own += _scan(shard, separators, files.get(path), inspection)
    for shard, _ in opened:
        found += inspection.scanned[shard.prefix]
        files.pop(shard.store.data_path, None)
    return [*found, *check_files(files, inspection)], sound


def separators_of(shards: list[InspectedShard], inspection: Inspection) -> tuple[Separators, bool]:
    """The separators that the shards share, and whether they had to be inferred."""
    recorded = {_recorded_separators(shard) for shard in shards}
    if None in recorded:
        return infer_separators([shard.store for shard in shards], inspection.tokenizer), True
    return (recorded.pop() if len(recorded) == 1 else None) or Separators(), False


def _recorded_separators(shard: InspectedShard) -> Separators | None:
    """None for converted shards too, whose manifest says only what the tokenizer usually adds."""
    catalog = shard.provenance and shard.provenance.catalog
    if not (catalog and catalog.tokenizer and catalog.origin_files is None):
        return None
    info = catalog.tokenizer
    return Separators() if catalog.chat else Separators(info.bos_id, info.eos_id)


def _separator_warnings(
    shards: list[InspectedShard], inferred: Separators, inspection: Inspection
) -> Iterator[Finding]:
    """Conversations, sentences and tensors that hold no ids need no separator."""
    needed = inspection.tokenizer.added_before if inspection.tokenizer else ()
    for shard in shards:
        store, recorded = shard.store, _recorded_separators(shard)
        if store.has_mask or store.has_modes or store.sequences > store.documents:
            continue
        if store.documents < 2 or not store.tokens or not _holds_ids(shard):
            continue
        separators, doubts = recorded or inferred, {}
        if separators.eos_id is None:
            doubts["missing-eos"] = "no EOS ends its documents, so training runs them together"
        elif separators.doubt:
            doubts["doubtful-eos"] = separators.doubt
        if needed and not recorded and separators.bos_id is None:
            doubts["missing-bos"] = f"its documents are missing the tokenizer's BOS, {needed[0]}"
        for rule, problem in doubts.items():
            yield Finding.of(rule, store.data_path, problem, severity="warning")


def _holds_ids(shard: InspectedShard) -> bool:
    """Floats are no ids, and a shard's other tensors may hold anything."""
    if shard.format.has_tensors and not shard.provenance:
        return shard.prefix.endswith(shard.format.prefix("", TOKENS))
    return shard.store.dtype.kind != "f"


def _check_other_tensors(shard: InspectedShard, finder: ShardFinder) -> Iterator[Finding]:
    if shard.format.has_tensors:
        with suppress(InputError):  # the shard is itself another tensor than the tokens
            for prefix in list(finder.tensors(shard.prefix).values())[1:]:
                other = shard.format.open(prefix)
                shard.store.require_as_long(other)
                yield from other.index_findings()


def _scan(
    shard: InspectedShard,
    separators: Separators | None,
    recorded: OutputFile | None,
    inspection: Inspection,
) -> Iterator[Finding]:
    """One pass over the data. `separators` is None if the index is damaged."""
    store, checksum = shard.store, storage.Checksum()
    values = _ValueCheck(shard, inspection)
    checks: list[SeparatorCheck | RunCheck] = []
    if separators and _holds_ids(shard):
        checks = [SeparatorCheck(store, separators), RunCheck(store)]
    end = 0
    for block, window in store.token_windows(SCAN_BYTES, SHORTEST_RUN):
        if recorded:
            checksum.update(block)
        values.add(block, end)
        end += len(block)
        for check in checks:
            check.add(window, end - len(window))
        inspection.progress.advance(block.nbytes)
    yield from values.breaches
    if recorded:
        yield from file_findings(store.data_path, recorded, str(checksum))
    yield from store.mask_findings()
    for finding in (finding for check in checks for finding in check):
        first = f"document {finding.position}"
        source = shard.origin_note(finding.position or 0)
        problem = finding.message.removeprefix(finding.file).replace(first, first + source, 1)
        yield replace(finding, message=finding.file + problem)


class _ValueCheck:
    def __init__(self, shard: InspectedShard, inspection: Inspection) -> None:
        known = inspection.tokenizer or shard.tokenizer
        self._limit = inspection.vocab_size or (known.vocab_size if known else None)
        self._may_be_labels = not _holds_ids(shard)
        valid = f"0 to {self._limit - 1:,}" if self._limit else "0 and up"
        name, what = "id-range", f"ids outside the vocabulary's range of {valid}"
        if shard.store.dtype.kind == "f":
            name, what = "not-finite", "values that are not finite"
        wording = f"{what}: {{count:,}}. The first is {{found}}, at token {{position:,}}"
        self.breaches = Violations(Rule(name, "token", wording), shard.store.data_path)

    def add(self, block: Tokens, start: int) -> None:
        limit, kind = self._limit, block.dtype.kind
        if kind == "f":
            self.breaches.check(~np.isfinite(block), start, block)
        elif (kind == "i" and block.min() < 0) or (limit and int(block.max()) >= limit):
            wrong = (block < 0) | (block >= (limit or np.inf))
            if self._may_be_labels:
                wrong &= block != NO_LOSS
            self.breaches.check(wrong, start, block)
