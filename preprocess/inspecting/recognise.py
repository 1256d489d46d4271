"""Recognise what is at a path by its content, and report on it. A folder may hold anything.

Throughout, `path` is as the user typed it, for the report, and `place` is its absolute form.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.blend import megatron_cache
from dprep.formats.criteo import dlrm
from dprep.formats.criteo.folder import (
    CriteoFolder,
    day_of_file,
    holds_days,
    lone_array,
    open_any_format,
)
from dprep.formats.errors import DamagedError, DprepError, InputError
from dprep.formats.findings import Finding, Verdict
from dprep.formats.manifest import Output
from dprep.formats.storage import signatures
from dprep.formats.storage.inputs import natural_key
from dprep.formats.tokens import registry
from dprep.formats.tokens.catalog import PARQUET_JOB
from dprep.formats.tokens.collection import NoShardsError, ShardCollection, ShardFinder, shards_in
from dprep.formats.tokens.left_out import nested_warnings
from dprep.preprocess.blending.report import BlendReport as BlendReport
from dprep.preprocess.inspecting.blend.describe import inspect_blend
from dprep.preprocess.inspecting.blend.megatron_cache import inspect_megatron_cache
from dprep.preprocess.inspecting.checksums import check_files
from dprep.preprocess.inspecting.corpus import inspect_corpus
from dprep.preprocess.inspecting.criteo.describe import CriteoReport as CriteoReport
from dprep.preprocess.inspecting.criteo.describe import inspect_criteo, inspect_criteo_array
from dprep.preprocess.inspecting.criteo.dlrm import inspect_dlrm
from dprep.preprocess.inspecting.files import (
    FOREIGN_YAML,
    describe_non_corpus,
    is_blend,
    is_shard,
    is_speech,
    is_yaml,
)
from dprep.preprocess.inspecting.inspection import WHAT_IS_READ, Inspection, UnknownFileError
from dprep.preprocess.inspecting.reports import CorpusReport as CorpusReport
from dprep.preprocess.inspecting.reports import MegatronCacheReport as MegatronCacheReport
from dprep.preprocess.inspecting.reports import OtherReport as OtherReport
from dprep.preprocess.inspecting.reports import TokensReport as TokensReport
from dprep.preprocess.inspecting.reports import UnfinishedReport as UnfinishedReport
from dprep.preprocess.inspecting.speech.describe import inspect_speech
from dprep.preprocess.inspecting.tokens.describe import inspect_tokens
from dprep.preprocess.inspecting.unfinished import UnfinishedError, refuse_unfinished
from dprep.preprocess.speech.report import SpeechReport as SpeechReport

MAX_DEPTH = 16
"""How many levels of folders are inspected."""
MAX_OTHER_FILES = 100
"""How many of a folder's raw or unknown files are looked at, unless it is being verified."""


class FolderReport(Struct, frozen=True, kw_only=True):
    kind: str = "folder"
    path: str
    children: "list[Report]"
    documents: int
    """The total of all shards under the folder, as are `sequences` and `tokens`."""
    sequences: int
    tokens: int
    files_left_out: int
    warnings: list[str]
    """Includes those of its children, as `verify` does."""
    verify: Verdict | None = None


Report: TypeAlias = (
    TokensReport
    | BlendReport
    | CriteoReport
    | SpeechReport
    | MegatronCacheReport
    | CorpusReport
    | UnfinishedReport
    | OtherReport
    | FolderReport
)


def examine(path: str, inspection: Inspection) -> Report:
    try:
        return _examine(path, storage.absolute(path), inspection)
    except DamagedError as error:
        if not inspection.verify:
            raise
        return _damaged(path, error, inspection)


def _examine(path: str, place: str, inspection: Inspection) -> Report:
    if os.path.basename(place) == Output("").manifest and Output(os.path.dirname(place)).job():
        place = os.path.dirname(place)
    refuse_unfinished(path, Output.at_prefix(place), inspection)
    found = storage.stat(place)
    if found and found.kind == "other":
        raise UnknownFileError.of(place, "a pipe or a device")
    if found and found.kind == "file":
        return _file(path, place, inspection)
    if found and (Output(place).job() or not registry.is_shard(place)):
        return _folder(path, place, inspection)
    try:
        return inspect_tokens(path, ShardCollection.at(place), inspection)
    except NoShardsError:
        if found or not (matches := sorted(storage.glob(place), key=natural_key)):
            raise
    children = [_child(m, partial(_examine, m, m, inspection), inspection) for m in matches]
    return _folder_report(path, children, inspection)


def _file(path: str, place: str, inspection: Inspection) -> Report:
    if dlrm.holds_rows(name := os.path.basename(place)):
        alone = CriteoFolder(os.path.dirname(place), [], None, [])
        return inspect_dlrm(path, alone, inspection, only=name)
    what = signatures.name_of(place)
    if what is None and is_speech(place):
        return inspect_speech(place, inspection)
    if what is None and is_blend(place):
        return inspect_blend(place, inspection)
    if is_yaml(place):
        raise UnknownFileError.of(place, what or FOREIGN_YAML)
    if datasets := megatron_cache.cached_datasets(place):
        return inspect_megatron_cache(path, datasets, inspection)
    if any(map(is_shard, registry.prefixes_of([place]))):
        return inspect_tokens(path, ShardCollection.at(place), inspection)
    if array := lone_array(place):
        return inspect_criteo_array(path, *array, inspection)
    if what is None:
        return inspect_corpus(path, place, inspection)
    raise UnknownFileError.of(place, what)


def _criteo(path: str, place: str, inspection: Inspection) -> Report:
    folder = open_any_format(place)
    return (inspect_criteo if folder.days else inspect_dlrm)(path, folder, inspection)


def _folder(path: str, place: str, inspection: Inspection, above: tuple[str, ...] = ()) -> Report:
    if len(above) >= MAX_DEPTH:
        raise InputError(f"{place} lies over {MAX_DEPTH} folders deep, and was not looked into")
    output, cache = Output(place), megatron_cache.cache_output(place)
    if cache.state != output.state:
        refuse_unfinished(path, output, inspection)
    refuse_unfinished(path, cache, inspection)
    if is_speech(place):
        return inspect_speech(place, inspection)
    if is_blend(place):
        return inspect_blend(place, inspection)
    manifest = output.finished_manifest() if storage.stat(output.path(output.manifest)) else None
    if manifest and holds_days(place):
        return _criteo(path, place, inspection)
    if manifest and ShardFinder().of_job(output):
        shards = inspect_tokens(path, ShardCollection.at(place), inspection)
        return replace(shards, warnings=[*shards.warnings, *nested_warnings([place])])
    listed_files = {output.path(f.name): f for f in manifest.files} if manifest else {}
    if manifest and manifest.recipe.job == PARQUET_JOB:
        options, verdict = manifest.recipe.options, None
        if inspection.verify:
            verdict = Verdict.of(["checksums"], check_files(listed_files, inspection))
        what = f"the {options.get('split')} split of blend {options.get('blend')}, as Parquet"
        return OtherReport(kind="export", path=path, what=what, verify=verdict)

    sets, folders, other_files = _classify_entries(path, place, inspection)
    above = (*above, storage.real_path(place))
    children = [
        _child(shown, partial(_folder, shown, inner, inspection, above), inspection)
        for shown, inner in ((os.path.join(path, n), os.path.join(place, n)) for n in folders)
        if storage.real_path(inner) not in above
    ]
    # A folder with one set of prepared data is reported as that set. The cache folder that
    # Megatron keeps under each shard's prefix does not count as a second.
    beside = [c for c in children if not registry.is_shard(storage.absolute(c.path))]
    if len(sets) == 1 and not any(map(_is_prepared, beside)):
        report = sets[0]()
        if isinstance(report, TokensReport):
            return replace(report, other_files=other_files[:MAX_OTHER_FILES])
        return report
    children = [*(_child(path, run, inspection) for run in sets), *children]
    looked_at = other_files if inspection.verify else other_files[:MAX_OTHER_FILES]
    children += (_other_file(os.path.join(path, name), inspection) for name in looked_at)
    others = [c for c in children if isinstance(c, OtherReport) and c.kind == "other"]
    if len(above) == 1 and len(others) == len(children):
        named = "; ".join(f"{os.path.basename(c.path)} is {c.what}" for c in others[:5])
        listed = named and f": {named}"
        raise NoShardsError(
            f"{place} holds no token shards, nor other training data{listed}", WHAT_IS_READ
        )
    found = check_files(listed_files, inspection) if inspection.verify else []
    return _folder_report(path, children, inspection, found, len(other_files) - len(looked_at))


def _classify_entries(
    path: str, place: str, inspection: Inspection
) -> tuple[list[Callable[[], Report]], list[str], list[str]]:
    """A function to inspect each set of prepared files, the subfolders, and the other files."""
    sets: list[Callable[[], Report]] = []
    names = sorted(storage.list_folder(place), key=natural_key)
    stems = (stem for stem in shards_in(place) if not dlrm.kind_of(f"{os.path.basename(stem)}.bin"))
    if prefixes := set(filter(is_shard, stems)):
        sets.append(partial(_shards_in, path, place, prefixes, inspection))
    shard_files = {file for p in prefixes for file in registry.format_of(p).outputs(p, masked=True)}
    if datasets := megatron_cache.cached_datasets(place):
        sets.append(partial(inspect_megatron_cache, path, datasets, inspection))
    if has_days := holds_days(place):
        sets.append(partial(_criteo, path, place, inspection))
    folders, other_files = [], []
    for name in names:
        inner = os.path.join(place, name)
        if name.startswith("."):
            sets += _unfinished_at_prefix(path, inner, prefixes, inspection)
        elif storage.is_folder(inner):
            folders.append(name)
        elif not (
            inner in shard_files
            or os.path.splitext(inner)[0] in prefixes
            or megatron_cache.is_cache_file(name)
            or (has_days and (day_of_file(name) or dlrm.kind_of(name)))
            or (name == Output("").manifest and Output(place).job())
        ):
            other_files.append(name)
    return sets, folders, other_files


def _unfinished_at_prefix(
    path: str, hidden: str, shards: set[str], inspection: Inspection
) -> Iterator[Callable[[], Report]]:
    """A job that writes to a prefix in this folder, and stopped before its first shard."""
    folder, name = os.path.split(hidden)
    stem = name[1:].removesuffix(".dprep")
    output = Output.at_prefix(prefix := os.path.join(folder, stem))
    if (
        output.state == name
        and prefix not in shards
        and not storage.stat(output.path(output.manifest))
        and output.job()
    ):
        yield partial(_examine, os.path.join(path, stem), prefix, inspection)


def _shards_in(path: str, place: str, prefixes: set[str], inspection: Inspection) -> Report:
    finder = ShardFinder()
    ordered = [prefix for prefix in finder.in_folder(place) if prefix in prefixes]
    for prefix in ordered:
        refuse_unfinished(path, Output.at_prefix(prefix), inspection)
    shards = {prefix: finder.provenance(prefix) for prefix in ordered}
    return inspect_tokens(path, ShardCollection.of(shards), inspection)


def _other_file(path: str, inspection: Inspection) -> Report:
    with suppress(DprepError):  # examining the file raises it again, and reports it
        if what := describe_non_corpus(storage.absolute(path)):
            return OtherReport(path=path, what=what)
    return _child(path, partial(_examine, path, storage.absolute(path), inspection), inspection)


def _child(path: str, run: Callable[[], Report], inspection: Inspection) -> Report:
    """Turn an error into a report, so that one child of a folder does not hide the others."""
    try:
        return run()
    except UnfinishedError as error:
        return replace(error.report, warnings=[] if inspection.verify else [error.message])
    except UnknownFileError as error:
        return OtherReport(path=path, what=error.what)
    except DprepError as error:
        return _damaged(path, error, inspection)


def _damaged(path: str, error: DprepError, inspection: Inspection) -> OtherReport:
    report = OtherReport(kind="damaged", path=path, what="damaged")
    if not inspection.verify:
        return replace(report, warnings=[error.message])
    found = Finding.from_error(error, storage.absolute(path))
    return replace(report, verify=Verdict.of(["structure"], found))


def _folder_report(
    path: str,
    children: list[Report],
    inspection: Inspection,
    found: Iterable[Finding] = (),
    left_out: int = 0,
) -> FolderReport:
    verdicts = [child.verify for child in children if child.verify]
    checked = [check for verdict in verdicts for check in verdict.checked]
    details = [*found, *(finding for verdict in verdicts for finding in verdict.details)]
    counted = [child for child in children if isinstance(child, TokensReport | FolderReport)]
    return FolderReport(
        path=path,
        children=children,
        documents=sum(child.documents for child in counted),
        sequences=sum(child.sequences for child in counted),
        tokens=sum(child.tokens for child in counted),
        files_left_out=left_out,
        warnings=list(dict.fromkeys(warning for child in children for warning in child.warnings)),
        verify=Verdict.of(checked, details) if inspection.verify else None,
    )


def _is_prepared(report: Report) -> bool:
    """A damaged corpus counts too, so that its errors are shown."""
    if report.verify and not report.verify.ok:
        return True
    if isinstance(report, FolderReport):
        return any(map(_is_prepared, report.children))
    return report.kind not in ("corpus", "other")
