"""`dprep cache ls` and `dprep cache rm`: the built blends and speech plans in a cache folder."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.blend import catalog as blends
from dprep.formats.blend.built import BlendRequest, StoredBlend
from dprep.formats.blend.config import load_config
from dprep.formats.errors import DprepError, InputError, UsageError, list_choices
from dprep.formats.manifest import Output
from dprep.formats.speech import catalog as speech
from dprep.formats.speech.built import StoredPlan
from dprep.preprocess.inspecting.files import is_speech
from dprep.preprocess.runner import ownership
from dprep.preprocess.runner.choices import PathLike, as_paths
from dprep.preprocess.runner.job import RunOptions
from dprep.preprocess.runner.progress import Progress
from dprep.preprocess.runner.run import locked

_KINDS: dict[str | None, Literal["blend", "speech"]] = {blends.JOB: "blend", speech.JOB: "speech"}
_KEY = re.compile("[0-9a-f]{32}")
_KEY_START = re.compile("[0-9a-f]{4,32}")


class CacheEntry(Struct, frozen=True, kw_only=True):
    key: str
    path: str
    kind: Literal["blend", "speech", "unknown"]
    state: Literal["built", "unfinished", "damaged"] = "built"
    size: int = 0
    """Arrays that blends share are counted in each."""
    modified: str | None = None
    sources: list[str] = []
    samples: int | None = None
    """Of a blend's training."""
    steps: int | None = None
    sequence_length: int | None = None
    continues: str | None = None


class CacheReport(Struct, frozen=True, kw_only=True):
    path: str
    entries: list[CacheEntry]
    """The newest first."""
    size: int


class RemovalReport(Struct, frozen=True, kw_only=True):
    removed: list[CacheEntry]
    size: int
    dry_run: bool
    warnings: list[str]


def list_cache(cache: PathLike = "cache") -> CacheReport:
    """`cache` is the folder, or a config that names it."""
    folder = _cache_folder(cache)
    if not storage.is_folder(folder) and folder == storage.absolute(cache):
        raise InputError(f"{folder} is not a folder", "Give a cache folder, or a config.")
    entries = sorted(_entries(folder), key=lambda entry: entry.modified or "", reverse=True)
    return CacheReport(path=folder, entries=entries, size=sum(entry.size for entry in entries))


def remove_cached(
    targets: PathLike | Iterable[PathLike] = (),
    *,
    cache_dir: PathLike = "cache",
    everything: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> RemovalReport:
    """Remove blends by their folders, their configs, or the starts of their keys in `cache_dir`.

    Nothing is removed unless all are found, and only files that dprep wrote.
    """
    names = as_paths(targets)
    if everything:
        chosen = [entry for name in names or [cache_dir] for entry in list_cache(name).entries]
    elif names:
        chosen = [_find(os.fspath(name), cache_dir) for name in names]
    else:
        raise UsageError(
            "there is nothing to remove", "Name a key, a folder or a config, or --all."
        )
    links = {
        entry.path: f"{entry.path} is a link to {storage.real_path(entry.path)}, so it stays"
        for entry in chosen
        if _is_link(entry.path)
    }
    if links and not everything:
        raise InputError(next(iter(links.values())), "Delete the link, or name that folder.")
    doomed = {entry.path: entry for entry in chosen if entry.path not in links}
    files = {path: _own_files(Output(path)) for path in doomed}
    warnings = [*links.values()]
    warnings += [
        f"{other.key} continues {other.continues}. It still works, but cannot be built again "
        "until that one is"
        for folder in dict.fromkeys(map(os.path.dirname, doomed))
        for other in _entries(folder)
        if other.path not in doomed and os.path.join(folder, other.continues or "") in doomed
    ]
    for path in () if dry_run else doomed:
        _remove(Output(path), files[path], progress or Progress())
        if left := storage.list_folder(path):
            warnings.append(f"{path} stays, since dprep has no record of writing {left[0]} in it")
    size = sum(entry.size for entry in doomed.values())
    return RemovalReport(removed=[*doomed.values()], size=size, dry_run=dry_run, warnings=warnings)


def _cache_folder(cache: PathLike) -> str:
    if storage.file_size(place := storage.absolute(cache)) is None:
        return place
    if is_speech(place):
        from dprep.formats.speech import config  # only a speech config needs OmegaConf

        return config.load_config(place).cache_dir
    return load_config(place).cache_dir


def _find(target: str, cache_dir: PathLike) -> CacheEntry:
    place = storage.absolute(target)
    cure = "`dprep cache ls` lists what there is."
    if storage.file_size(place) is not None:
        if is_speech(place):
            raise UsageError(f"{place} may have a plan for each world size", f"Name a key. {cure}")
        if not (entry := _entry(folder := BlendRequest.read(place).folder)):
            raise InputError(f"the blend of {place} is not built: there is none in {folder}", cure)
        return entry
    if entry := _entry(place):
        return entry
    folder, start = os.path.split(place) if "/" in target else (_cache_folder(cache_dir), target)
    if storage.is_folder(place) or not _KEY_START.fullmatch(start):
        hint = "To empty a cache folder, pass --all." if storage.is_folder(place) else cure
        raise InputError(f"{place} is not a built blend or speech plan", hint)
    entries = list(_entries(folder))
    matches = [entry for entry in entries if entry.key.startswith(start)]
    if len(matches) != 1:
        keys = list_choices(start, (entry.key for entry in matches or entries))
        problem = "several keys start" if matches else "no key starts"
        raise InputError(f"in {folder}, {problem} with {start}", f"The keys are: {keys}")
    return matches[0]


def _entries(folder: str) -> Iterator[CacheEntry]:
    found = (_entry(os.path.join(folder, name)) for name in storage.list_folder(folder))
    return filter(None, found)


def _entry(folder: str) -> CacheEntry | None:
    output = Output(folder)
    records = storage.stats([output.plan_path, output.path(output.manifest)])
    if not records:
        return None
    when = datetime.fromtimestamp(max(record.mtime_ns for record in records.values()) / 1e9, UTC)
    key, modified = os.path.basename(folder), when.isoformat(timespec="milliseconds")
    entry = CacheEntry(key=key, path=folder, kind="unknown", modified=modified)
    try:
        if not (kind := _KINDS.get(output.job())):
            return None
        entry = replace(entry, kind=kind)
        entry = replace(entry, size=sum(f.size for f in storage.stats(_own_files(output)).values()))
        return _described(entry)
    except DprepError:
        # Other programs also name folders by an MD5, and keep a manifest.json in them.
        ours = entry.kind != "unknown" or (_KEY.fullmatch(key) and output.plan_path in records)
        return replace(entry, state="damaged") if ours else None


def _described(entry: CacheEntry) -> CacheEntry:
    if blend := StoredBlend.read(entry.path):
        catalog = blend.catalog
        samples = catalog.splits["train"].samples if "train" in catalog.splits else 0
        return replace(
            entry,
            sources=[source.name for source in catalog.sources],
            samples=samples,
            steps=catalog.steps and catalog.steps.step_of(samples) - 1,
            sequence_length=catalog.sequence_length,
            continues=catalog.lineage[0].key if catalog.lineage else None,
        )
    if plan := StoredPlan.read(entry.path):
        first = plan.catalog.sets[0]
        return replace(
            entry,
            sources=[source.name for source in first.sources],
            steps=first.schedule.steps,
            continues=plan.catalog.continues.key if plan.catalog.continues else None,
        )
    return replace(entry, state="unfinished")


def _own_files(output: Output) -> set[str]:
    """By its plan and its manifest, whichever can be read."""
    names = {output.manifest}
    with suppress(DprepError):
        names |= set(plan.outputs if (plan := output.read_plan()) else ())
    with suppress(DprepError):
        if manifest := output.read_manifest():
            # A damaged array goes, but not what somebody has saved in its place.
            present = ownership.present_files(output, (file.name for file in manifest.files))
            own = ownership.no_larger(output, present, ownership.recorded(output))
            return set(map(output.path, names)).difference(present) | own
    return set(map(output.path, names))


def _remove(output: Output, files: set[str], progress: Progress) -> None:
    """The manifest goes first and the plan last, so an interruption leaves an unfinished build."""
    with locked(output, RunOptions(progress=progress)):
        storage.remove(output.path(output.manifest))
        storage.sync_folder(output.folder)
        storage.remove_all(files)
        storage.remove_folder(output.path(output.state))
    for folder in sorted(_folders(output.folder, files), reverse=True):
        if storage.is_folder(folder) and not (_is_link(folder) or storage.list_folder(folder)):
            storage.remove_folder(folder)


def _folders(top: str, files: set[str]) -> set[str]:
    """Those that were made to hold the files."""
    folders = {top}
    for folder in map(os.path.dirname, files):
        while folder not in folders and folder.startswith(top):
            folders.add(folder)
            folder = os.path.dirname(folder)
    return folders


def _is_link(path: str) -> bool:
    above, name = os.path.split(path)
    return storage.real_path(path) != os.path.join(storage.real_path(above), name)
