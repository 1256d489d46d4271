"""`dprep blend build` and `dprep blend plan`."""

import dataclasses
import os

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.blend.built import BlendRequest, StoredBlend, cached_blends
from dprep.formats.blend.catalog import JOB, BlendCatalog, SourceEntry
from dprep.formats.blend.config import KEY_VERSION, Split
from dprep.formats.blend.parts import parts_of
from dprep.formats.errors import DprepError
from dprep.formats.manifest import Output, Recipe
from dprep.preprocess.blending import checks
from dprep.preprocess.blending.drift import drift_warnings
from dprep.preprocess.blending.inventory import OpenedSources
from dprep.preprocess.blending.megatron_plan import plan_megatron_order
from dprep.preprocess.blending.nanoset import plan_nanoset_order
from dprep.preprocess.blending.plan import BlendPlan, plan_own_order
from dprep.preprocess.blending.report import BlendReport, describe
from dprep.preprocess.blending.schedule import future_phases
from dprep.preprocess.indexing.stage import index_stage
from dprep.preprocess.runner.job import Job, RunOptions
from dprep.preprocess.runner.progress import Progress
from dprep.preprocess.runner.run import run_job
from dprep.preprocess.runner.task import Task, TaskContext
from dprep.preprocess.tokenizer.mixing import stray_warnings


class _CatalogTask(Task[BlendCatalog], frozen=True):
    catalog: BlendCatalog
    blends: dict[Split, tuple[str, str | None]]
    """For each split whose draws are known only once built: its task's name and fingerprint."""

    def run(self, context: TaskContext) -> BlendCatalog:
        splits = dict(self.catalog.splits)
        for split, (name, fingerprint) in self.blends.items():
            drawn = zip(
                splits[split].streams, context.result(name, list[int], fingerprint), strict=True
            )
            splits[split] = replace(splits[split], streams=[replace(s, drawn=n) for s, n in drawn])
        return replace(self.catalog, splits=splits)


def build_blend(
    config: str | os.PathLike[str],
    *,
    workers: int | None = None,
    memory: int | str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> BlendReport:
    """Write a config's indices under `cache_dir/<md5>/`, unless they are there."""
    run = RunOptions(workers, memory, overwrite, progress=progress or Progress())
    request = BlendRequest.read(config)
    if not overwrite and (report := _outlived_its_origin(request)):
        return report
    plan, catalog, warnings = _plan(request)
    output = Output(request.folder)
    stage = index_stage(plan.tasks, output, run)
    # Megatron hashes paths, so its files are built again when the tree has moved.
    options = {"key": request.key, "megatron": plan.megatron_flags}
    recipe = Recipe(job=JOB, algorithm=KEY_VERSION, options=options, inputs=[])
    blends = {split: (task.name, task.fingerprint) for split, task in plan.blends.items()}
    summary = _CatalogTask(name="catalog", outputs=(), catalog=catalog, blends=blends)
    reused = 0

    def watch(result: object) -> None:
        nonlocal reused
        reused += result is True

    def leads_to_the_data(stored: BlendCatalog) -> bool:
        try:
            return stored.sources == catalog.sources or bool(
                StoredBlend(output, stored, []).current_sources()
            )
        except DprepError:
            return False

    stages = [dataclasses.replace(stage, watch=watch)]
    job = Job(recipe, output, stages, summary, in_cache=True, is_current=leads_to_the_data)
    outcome = run_job(job, run)
    report = _describe(request, outcome.contents, warnings, complete=True)
    return replace(report, built=outcome.tasks_run > 0, reused=reused)


def plan_blend(config: str | os.PathLike[str]) -> BlendReport:
    """What `build_blend` would build. It refuses what that would refuse, and writes nothing."""
    request = BlendRequest.read(config)
    if report := _outlived_its_origin(request):
        return report
    _, catalog, warnings = _plan(request)
    return _describe(request, catalog, warnings, complete=bool(StoredBlend.read(request.folder)))


def _describe(
    request: BlendRequest, catalog: BlendCatalog, warnings: list[str], *, complete: bool
) -> BlendReport:
    """Strays and other blends change no key, so a cached blend cannot know of them."""
    report = describe(catalog, request.folder, complete=complete)
    strays = stray_warnings(path for source in request.config.sources for path in source.paths)
    return replace(report, warnings=[*report.warnings, *warnings, *strays])


def _outlived_its_origin(request: BlendRequest) -> BlendReport | None:
    """A continuation cannot be planned without the blend before it, but is whole once built."""
    if not request.origin or StoredBlend.read(request.origin):
        return None
    if not (blend := StoredBlend.read(request.folder)):
        return None
    others = cached_blends(request.config.cache_dir)
    drift = drift_warnings(request, blend.catalog, request.sources, others)
    note = f"{request.origin} is gone, so this blend is left as it was built, with its old paths"
    return _describe(request, blend.catalog, [*drift, note], complete=True)


def _plan(request: BlendRequest) -> tuple[BlendPlan, BlendCatalog, list[str]]:
    """With the warnings that depend on the other blends, and so are not stored."""
    inventory = OpenedSources.of(request)
    eod_ids = checks.check_tokenizers(inventory)
    checks.check_overlap(request)
    checks.check_new_sources(inventory)
    if request.config.order:
        plan = plan_nanoset_order(inventory)
    else:
        plan = (plan_megatron_order if request.config.megatron else plan_own_order)(inventory)
    history, stores = inventory.history, [store for own in inventory.stores for store in own]
    dtypes: set[str | None] = {store.dtype.name for store in stores}
    dtypes |= {history.blend.catalog.dtype} if history else set()
    past = history.past_phases() if history else []
    catalog = BlendCatalog(
        key=request.key,
        config=request.canonical,
        sequence_length=request.config.sequence_length,
        dtype=dtypes.pop() if len(dtypes) == 1 else None,
        sources=_entries(inventory, eod_ids, plan),
        splits=plan.splits,
        index_bytes=sum(task.size for task in plan.tasks),
        megatron_flags=plan.megatron_flags,
        warnings=[],
        cut=plan.cut,
        masked=any(store.has_mask for store in stores)
        or bool(history and history.blend.catalog.masked),
        phases=past + future_phases(inventory) if request.config.steering else [],
        lineage=history.lineage if history else [],
        excluded_lines=request.excluded.lines,
        built_in=request.folder,
    )
    checks.check_epochs(request, catalog)
    catalog = replace(catalog, warnings=[*checks.doubts(inventory, catalog), *plan.warnings])
    others = [history.blend, *inventory.cached] if history else inventory.cached
    return plan, catalog, drift_warnings(request, catalog, inventory.sources, others)


def _entries(
    inventory: OpenedSources, eod_ids: dict[str, int | None], plan: BlendPlan
) -> list[SourceEntry]:
    folder = inventory.request.folder
    paths = {source.name: source.paths for source in inventory.request.config.sources}
    entries = []
    for number, source in enumerate(inventory.sources):
        if source.name in paths:
            documents = [store.documents for store in inventory.stores[number]]
            entry = SourceEntry(
                name=source.name,
                paths=paths[source.name],
                relative_paths=[storage.relative(path, folder) for path in paths[source.name]],
                fingerprint=source.fingerprint,
                weight=float(inventory.weights[number]),
                eod_id=eod_ids[source.name] if plan.eod_id is None else plan.eod_id,
                shard_documents=documents,
                excluded=inventory.excluded(number),
                parts=parts_of(source, documents),
            )
        else:
            assert inventory.history
            old = inventory.history.blend
            entry = old.catalog.sources[number]
            moved = (os.path.join(old.output.folder, path) for path in entry.relative_paths)
            relative_paths = [storage.relative(path, folder) for path in moved]
            entry = replace(entry, relative_paths=relative_paths, weight=0.0, retired=True)
        entries.append(entry)
    return entries
