"""Reading every byte of some shards, to name each rule that they break."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.units import MIB
from dprep.formats.errors import InputError
from dprep.formats.findings import Breaches, Finding, Rule
from dprep.formats.manifest import OutputFile
from dprep.formats.tokens import fairseq, registry
from dprep.formats.tokens.collection import ShardCollection, ShardFinder
from dprep.formats.tokens.store import TOKENS, Tokens
from dprep.preprocess.inspecting.framing import SeparatorCheck, Separators, infer_framing
from dprep.preprocess.inspecting.inspection import Inspection, Shard
from dprep.preprocess.inspecting.runs import SHORTEST_RUN, RunCheck

SHARD_CHECKS = "structure", "sizes", "separators", "repeated runs"

_BLOCK_BYTES = 2 * MIB
_IGNORED_LABEL = -100


def open_shard(collection: ShardCollection, prefix: str) -> Shard:
    job = collection.shards[prefix]
    return Shard(prefix, (not job and fairseq.open_index(prefix)) or collection.open(prefix), job)


def verify_shards(
    collection: ShardCollection, inspection: Inspection
) -> tuple[list[Finding], list[Shard]]:
    """The findings, and the shards whose index is sound."""
    found: list[Finding] = []
    opened: list[tuple[Shard, bool]] = []
    finder = ShardFinder()
    for prefix in collection.shards:
        with inspection.noting(found, prefix):
            shard = open_shard(collection, prefix)
            found += (broken := list(shard.store.index_findings()))
            opened.append((shard, not broken))
            found += _check_other_tensors(shard, finder)
    sound = [shard for shard, is_sound in opened if is_sound]
    inferred = infer_framing([s.store for s in sound if not _recorded(s)], inspection.tokenizer)
    found += _doubt_framing(sound, inferred, inspection)

    files = collection.recorded_files()
    unread = [(s, is_sound) for s, is_sound in opened if s.prefix not in inspection.scanned]
    size = sum(shard.store.tokens * shard.store.dtype.itemsize for shard, _ in unread)
    with inspection.stage("verify", size):
        for shard, is_sound in unread:
            framing = (_recorded(shard) or inferred) if is_sound else None
            own = inspection.scanned.setdefault(shard.prefix, [])
            with inspection.noting(own, path := shard.store.data_path):
                own += _scan(shard, framing, files.get(path), inspection)
    for shard, _ in opened:
        found += inspection.scanned[shard.prefix]
        files.pop(shard.store.data_path, None)
    return [*found, *check_files(files, inspection)], sound


def framing_of(shards: list[Shard], inspection: Inspection) -> tuple[Separators, bool]:
    """What they agree on, and whether it had to be inferred."""
    recorded = {_recorded(shard) for shard in shards}
    if None in recorded:
        return infer_framing([shard.store for shard in shards], inspection.tokenizer), True
    return (recorded.pop() if len(recorded) == 1 else None) or Separators(), False


def check_files(files: Mapping[str, OutputFile], inspection: Inspection) -> list[Finding]:
    found: list[Finding] = []
    with inspection.stage("checksums", sum(file.size for file in files.values())):
        for path, file in files.items():
            with inspection.noting(found, path):
                found += file_findings(path, file)
            inspection.progress.advance(file.size)
    return found


def file_findings(
    path: str, recorded: OutputFile, checksum: str | None = None
) -> Iterator[Finding]:
    """Hold a file to its entry in a manifest."""
    if (size := storage.file_size(path)) is None:
        yield Finding.of("missing", path, "the manifest lists it, but it is missing")
    elif size != recorded.size:
        yield Finding.of_size(path, size, recorded.size, f"the manifest gives {recorded.size:,}")
    elif (checksum := checksum or storage.checksum_file(path)) != recorded.xxh3_128:
        problem = f"its checksum is {checksum}, but the manifest gives {recorded.xxh3_128}"
        yield Finding.of("checksum", path, problem, found=checksum, expected=recorded.xxh3_128)


def _recorded(shard: Shard) -> Separators | None:
    """A conversion's manifest only knows what its tokenizer usually adds."""
    catalog = shard.job and shard.job.catalog
    if not (catalog and catalog.tokenizer and catalog.origin_files is None):
        return None
    return (
        Separators()
        if catalog.chat
        else Separators(catalog.tokenizer.bos_id, catalog.tokenizer.eos_id)
    )


def _doubt_framing(
    shards: list[Shard], inferred: Separators, inspection: Inspection
) -> Iterator[Finding]:
    """Conversations, sentences and other tensors than ids need no separator."""
    needed = inspection.tokenizer.added_before if inspection.tokenizer else ()
    for shard in shards:
        store, recorded = shard.store, _recorded(shard)
        if store.has_mask or store.has_modes or store.sequences > store.documents:
            continue
        if store.documents < 2 or not store.tokens or not _holds_ids(shard):
            continue
        framing, doubts = recorded or inferred, {}
        if framing.eos_id is None:
            doubts["missing-eos"] = "no EOS ends its documents, so training runs them together"
        elif framing.doubt:
            doubts["doubtful-eos"] = framing.doubt
        if needed and not recorded and framing.bos_id is None:
            doubts["missing-bos"] = f"its documents are missing the tokenizer's BOS, {needed[0]}"
        for rule, problem in doubts.items():
            yield Finding.of(rule, store.data_path, problem, severity="warning")


def _holds_ids(shard: Shard) -> bool:
    """Of Fengshen's other tensors, nothing is known."""
    if registry.format_of(shard.prefix).has_tensors:
        return bool(shard.job) or shard.prefix.endswith(f"_{TOKENS}")
    return shard.store.dtype.kind != "f"


def _check_other_tensors(shard: Shard, finder: ShardFinder) -> Iterator[Finding]:
    if (format := registry.format_of(shard.prefix)).has_tensors:
        with suppress(InputError):  # it is itself one of the others
            for prefix in list(finder.tensors(shard.prefix).values())[1:]:
                other = format.open(prefix)
                shard.store.require_as_long(other)
                yield from other.index_findings()


def _scan(
    shard: Shard, framing: Separators | None, recorded: OutputFile | None, inspection: Inspection
) -> Iterator[Finding]:
    """One pass over the data. Without `framing` the index is not to be trusted."""
    store, checksum = shard.store, storage.Checksum()
    values = _ValueCheck(shard, inspection)
    checks: list[SeparatorCheck | RunCheck] = []
    if framing and _holds_ids(shard):
        checks = [SeparatorCheck(store, framing), RunCheck(store)]
    end = 0
    for block, window in store.token_windows(_BLOCK_BYTES, SHORTEST_RUN):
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
        source = shard.source_of(finding.position or 0)
        problem = finding.message.removeprefix(finding.file).replace(first, first + source, 1)
        yield replace(finding, message=finding.file + problem)


class _ValueCheck:
    def __init__(self, shard: Shard, inspection: Inspection) -> None:
        known = inspection.tokenizer or (shard.job and shard.job.catalog.tokenizer)
        self._limit = inspection.vocab_size or (known.vocab_size if known else None)
        self._may_be_labels = not _holds_ids(shard)
        valid = f"0 to {self._limit - 1:,}" if self._limit else "0 and up"
        name, what = "id-range", f"ids outside the vocabulary's range of {valid}"
        if shard.store.dtype.kind == "f":
            name, what = "not-finite", "values that are not finite"
        wording = f"{what}: {{count:,}}. The first is {{found}}, at token {{position:,}}"
        self.breaches = Breaches(Rule(name, "token", wording), shard.store.data_path)

    def add(self, block: Tokens, start: int) -> None:
        limit, kind = self._limit, block.dtype.kind
        if kind == "f":
            self.breaches.check(~np.isfinite(block), start, block)
        elif (kind == "i" and block.min() < 0) or (limit and int(block.max()) >= limit):
            wrong = (block < 0) | (block >= (limit or np.inf))
            if self._may_be_labels:
                wrong &= block != _IGNORED_LABEL
            self.breaches.check(wrong, start, block)
