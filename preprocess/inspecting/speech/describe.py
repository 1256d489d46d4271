"""Describe a speech plan, or verify its files, schedule and audio in constant memory."""

from collections.abc import Iterator
from importlib.util import find_spec
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.errors import ConfigError, InputError, NotBuiltError, UsageError
from dprep.formats.findings import Finding, Rule, Verdict, Violations
from dprep.formats.speech import built
from dprep.formats.speech.batches import Batches, Located, durations_of, tokens_of
from dprep.formats.speech.built import StoredPlan
from dprep.formats.speech.catalog import TRAIN, PlannedSet, schedule_files
from dprep.formats.storage.inputs import sample_checksum
from dprep.formats.storage.npy import Array
from dprep.formats.tokens.store import Counts, offsets_of, runs_of
from dprep.preprocess.inspecting.blend import orders
from dprep.preprocess.inspecting.checksums import check_files
from dprep.preprocess.inspecting.inspection import Inspection
from dprep.preprocess.speech.lengths import costs, given_buckets, lengths_of
from dprep.preprocess.speech.report import SpeechReport, describe

if TYPE_CHECKING:  # a plan's folder can be verified without soundfile
    from dprep.formats.speech.audio import AudioCheck

_CHECKS = "checksums", "batch limits", "ranks", "manifests", "tars", "audio files"
_OVERRIDDEN = "To inspect a plan that was built with overrides, give its folder instead."
_BATCHES = 1 << 16
_BYTES_PER_ENTRY, _BYTES_PER_CUT = 256, 32
"""The share of `--memory` for each entry of a block, and each cut whose first use is kept."""

_EMPTY = Rule("offsets", "batch", "batch {position} has no cuts")
_OVER = Rule("batch-limit", "batch", "batch {position}, of {found} cuts, is over its limit")
_TWICE = Rule(
    "permutation",
    "entry",
    "an epoch is not a permutation: entry {position} repeats the cut {found}",
)
_SHARED = Rule(
    "permutation", "entry", "entry {position} gives the cut {found} to a second rank in its epoch"
)
_NO_AUDIO = "{numbering} {{position}} has the audio file {{found}}, which is missing or empty"
_NO_LOAD = "{numbering} {{position}} would not load as it is planned: {{found}}"


def inspect_speech(place: str, inspection: Inspection) -> SpeechReport:
    plan = find_plan(place)
    report = describe(plan.catalog, plan.output.folder)
    return replace(report, verify=_verify(plan, inspection)) if inspection.verify else report


def find_plan(place: str, world_size: int | None = None) -> StoredPlan:
    if storage.is_folder(place):
        plan = built.open_folder(place)
        if world_size not in (None, own := plan.catalog.world_size):
            raise UsageError(f"{place} is a plan for world size {own}, not {world_size}")
        return plan
    from dprep.formats.speech.config import load_config  # only a config needs OmegaConf

    try:
        config = load_config(place)
    except ConfigError as error:
        raise ConfigError(error.message, f"{error.cure}\n{_OVERRIDDEN}".strip()) from error
    if world_size is not None:
        return built.find_plan(config, world_size)
    sizes = sorted({plan.catalog.world_size for plan in built.cached_plans(config)})
    sizes = [size for size in sizes if StoredPlan.read(config.folder(size))]
    if not sizes:
        raise NotBuiltError(
            f"{place} has no built plan", f"{built.build_advice(config, 'N')}\n{_OVERRIDDEN}"
        )
    if len(sizes) > 1:
        folders = (f"  {config.folder(size)} (world size {size})" for size in sizes)
        raise UsageError(f"{place} has several plans", "\n".join(["Give one of:", *folders]))
    return built.find_plan(config, sizes[0])


def _verify(plan: StoredPlan, inspection: Inspection) -> Verdict:
    """The schedule's rules are checked even if the checksums match."""
    found = check_files({plan.output.path(file.name): file for file in plan.files}, inspection)
    with_headers = find_spec("soundfile") is not None
    changed = {finding.file for finding in found}
    for planned in plan.catalog.sets:
        with inspection.collect_errors(found, plan.output.folder):
            found += _ScheduleCheck(plan, planned, inspection.memory).findings()
        with inspection.collect_errors(found, plan.output.folder):
            found += _check_data(planned)
            names = (name for part in planned.parts for name in part.files)
            if changed.isdisjoint(map(plan.output.path, names)):
                found += _check_audio(Batches(plan, planned.name, use_mmap=False), with_headers)
    return Verdict.of((*_CHECKS, *["audio headers"] * with_headers), found)


class BatchBlock(NamedTuple):
    """Consecutive batches of a schedule."""

    first: int
    sizes: Counts
    start: int
    """The entry at which their cuts begin."""
    cuts: Counts


def read_batches(cuts: Array, bounds: Array, batches: range, memory: int) -> Iterator[BatchBlock]:
    for at in batches[::_BATCHES]:
        edges = bounds.read(at, min(at + _BATCHES, batches.stop) + 1).astype(np.int64)
        for low, high in runs_of(edges, memory // _BYTES_PER_ENTRY):
            start, stop = int(edges[low]), int(edges[high])
            drawn = cuts.read(start, stop).astype(np.int64)
            yield BatchBlock(at + low, np.diff(edges[low : high + 1]), start, drawn)


class _ScheduleCheck:
    def __init__(self, plan: StoredPlan, planned: PlannedSet, memory: int) -> None:
        self._output, self._set, self._ranks = plan.output, planned, plan.catalog.world_size
        self._memory, self._records = memory, sum(part.cuts for part in planned.parts)
        paths = map(plan.output.path, schedule_files(planned.stem))
        self._cuts, self._bounds = map(Array.of_integers, paths)
        self._batches = self._bounds.rows - 1

    def findings(self) -> Iterator[Finding]:
        broken = orders.check_range(self._cuts, range(self._records))
        broken += orders.check_positions(self._bounds, self._cuts.rows + 1)
        yield from (broken := broken or list(self._check_counts()))
        if not broken:
            yield from self._check_epochs()
            yield from self._check_limits()

    def _check_counts(self) -> Iterator[Finding]:
        bounds, batches, wanted = self._bounds, self._batches, self._set.schedule.batches
        ends = [int(end) for at in (0, max(0, batches)) for end in bounds.read(at, at + 1)]
        if batches != wanted or ends != [0, self._cuts.rows]:
            problem = f"it must cut {self._cuts.rows:,} entries into {wanted:,} batches, "
            problem += f"but has {batches:,} that span {ends}"
            yield Finding.of("shape", bounds.path, problem, found=batches, expected=wanted)
        elif self._set.name == TRAIN and batches % self._ranks:
            problem = f"its {batches:,} batches give {self._ranks:,} ranks unequal steps"
            yield Finding.of("shape", bounds.path, problem, found=batches)

    def _check_limits(self) -> Iterator[Finding]:
        settings = self._set.settings
        empty, over = (Violations(rule, self._bounds.path) for rule in (_EMPTY, _OVER))
        for first, sizes, _, cuts in self._blocks(0, self._batches):
            empty.check(sizes == 0, first)
            where = self._output, self._set.parts, cuts
            tokens = tokens_of(*where) if settings.counts_tokens else None
            wrong = sizes > (settings.batch_size or np.inf)
            starts = offsets_of(sizes)[:-1]
            with np.errstate(all="ignore"):  # the checksums report damaged durations
                lengths = lengths_of(durations_of(*where), tokens, settings)
                longest = np.maximum.reduceat(np.append(lengths, 0), starts)
                wrong |= sizes * costs(longest, settings) > (settings.batch_length or np.inf)
            if settings.bucket_batch_size:
                buckets = np.append(given_buckets(lengths, tokens, settings), 0)
                most = np.array([*settings.bucket_batch_size, 0])
                wrong |= sizes > most[np.maximum.reduceat(buckets, starts)]
            over.check(wrong, first, sizes)
        return iter([*empty, *over])

    def _check_epochs(self) -> Iterator[Finding]:
        """A mix may repeat a cut within an epoch, and then keeps it to one rank if it can."""
        schedule = self._set.schedule
        once = self._set.settings.force_finite or len(self._set.sources) == 1
        wrong, repeats = Violations(_TWICE if once else _SHARED, self._cuts.path), 0
        steps = (max(0, end - schedule.after_step) for end in schedule.epoch_ends[:-1])
        ends = (min(end * self._ranks, self._batches) for end in steps)
        step = max(1, self._memory // _BYTES_PER_CUT)
        for first, last in pairwise([0, *ends, self._batches]):
            for low in range(0, self._records, step):
                among = range(low, min(low + step, self._records))
                repeats += self._repeats(self._blocks(first, last), among, wrong, by_rank=not once)
        allowed = sum(map(len, schedule.carried.values())) if once else schedule.shared
        return iter(wrong if repeats > allowed else ())

    def _repeats(
        self, blocks: Iterator[BatchBlock], among: range, wrong: Violations, by_rank: bool
    ) -> int:
        """How many of the cuts `among` are used twice: by two ranks, or else by two entries."""
        owners, repeated = np.full(len(among), -1), np.zeros(len(among), np.bool_)
        for first, sizes, start, cuts in blocks:
            users = np.arange(start, start + len(cuts))
            if by_rank:
                users = np.repeat(np.arange(first, first + len(sizes)) % self._ranks, sizes)
            inside = (cuts >= among.start) & (cuts < among.stop)
            own, users = cuts[inside] - among.start, users[inside]
            fresh = np.flatnonzero(owners[own] < 0)[::-1]  # so that the earliest is written last
            owners[own[fresh]] = users[fresh]
            second = np.zeros_like(inside)
            second[inside] = owners[own] != users
            repeated[cuts[second] - among.start] = True
            wrong.check(second, start, cuts)
        return int(repeated.sum())

    def _blocks(self, first: int, last: int) -> Iterator[BatchBlock]:
        return read_batches(self._cuts, self._bounds, range(first, last), self._memory)


def _check_data(planned: PlannedSet) -> Iterator[Finding]:
    for (source, number), checksum in planned.manifest_checksums().items():
        shard = planned.sources[source].shards[number]
        for file in (shard.manifest, *shard.companions.values()):
            if (size := storage.file_size(path := file.path)) is None:
                yield Finding(rule="missing", file=path, message=f"{path} is missing")
            elif (size, sample_checksum(path, size)) != file.content or (
                file is shard.manifest and storage.checksum_file(path) != checksum
            ):
                message = f"{path} has changed since the plan was built"
                yield Finding(rule="stale-index", file=path, message=message)


def _check_audio(batches: Batches, with_headers: bool) -> Iterator[Finding]:
    found: dict[tuple[str, str], Violations] = {}

    def note(located: Located, name: str, wording: str, value: str) -> None:
        manifest, unit = located.shard.manifest.path, located.part.numbering
        rule = Rule(name, unit, wording.format(numbering=unit))
        found.setdefault((name, manifest), Violations(rule, manifest)).add(
            located.record.line, value
        )

    for _, of_part in groupby(batches.records(), lambda located: located.part.name):
        check = None
        for located in of_part:
            missing = [path for path in located.audio_files() if not storage.file_size(path)]
            for path in missing:
                note(located, "missing", _NO_AUDIO, path)
            if with_headers and not missing:
                check = check or _audio_check(batches.set, located)
                try:
                    check.doubts(located.record)
                except InputError as error:
                    note(located, "audio", _NO_LOAD, error.message)
    return (finding for breaches in found.values() for finding in breaches)


def _audio_check(planned: PlannedSet, located: Located) -> "AudioCheck":
    from dprep.formats.speech.audio import AudioCheck, Channel

    return AudioCheck(located.shard.manifest.path, Channel.of(planned.settings, located.source))
