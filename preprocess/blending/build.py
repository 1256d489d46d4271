"""`dprep blend build` and `dprep blend plan`."""

import dataclasses
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.blend.built import BlendRequest, StoredBlend, cached_blends
from dprep.formats.blend.catalog import JOB, BlendCatalog, SourceEntry
from dprep.formats.blend.config import KEY_VERSION, BlendConfig, Split, load_config, whole_shares
from dprep.formats.blend.parts import shard_ranges
from dprep.formats.blend.recipe import recipe_checksum
from dprep.formats.blend.sources import BlendSource
from dprep.formats.blend.splits import SplitRule
from dprep.formats.errors import DprepError, rewording
from dprep.formats.manifest import Output, Recipe
from dprep.formats.tokens.left_out import left_out_warnings
from dprep.formats.tokens.store import TokenStore
from dprep.preprocess.blending import checks
from dprep.preprocess.blending.budgets import with_budgets
from dprep.preprocess.blending.drift import drift_warnings
from dprep.preprocess.blending.megatron_plan import plan_megatron_order
from dprep.preprocess.blending.nanoset import plan_nanoset_order
from dprep.preprocess.blending.opened_sources import OpenedSources
from dprep.preprocess.blending.plan import BlendPlan, plan_own_order
from dprep.preprocess.blending.report import BlendReport, describe
from dprep.preprocess.blending.schedule import future_phases
from dprep.preprocess.indexing.tasks import index_stage
from dprep.preprocess.runner.job import Job, RunOptions
from dprep.preprocess.runner.progress import Progress
from dprep.preprocess.runner.run import run_job
from dprep.preprocess.runner.task import Task, TaskContext

if TYPE_CHECKING:
    from dprep.preprocess.blending.recipe import SourceJob


class _BlendCatalogTask(Task[BlendCatalog], frozen=True):
    catalog: BlendCatalog
    order_tasks: dict[Split, tuple[str, str | None]]
    """For each split whose draws are known only once built: its task's name and fingerprint."""

    def run(self, context: TaskContext) -> BlendCatalog:
        splits = dict(self.catalog.splits)
        for split, (name, fingerprint) in self.order_tasks.items():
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
    ignore_mtime: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> BlendReport:
    """Tokenize what a config says to, and write its indices under `cache_dir/<md5>/`."""
    run = RunOptions(workers, memory, overwrite, ignore_mtime, progress or Progress())
    stated = load_config(config)
    jobs = _source_jobs(stated, run)
    for job in () if dry_run else jobs:
        job.run()
    if any(job.pending for job in jobs):
        report = _estimated(stated, jobs)
    else:
        request = BlendRequest.of(stated)
        report = _planned(request) if dry_run else _built(request, run)
    warnings = [warning for job in jobs for warning in job.warnings] + report.warnings
    return replace(report, tokenized=[job.summary for job in jobs], warnings=warnings)


def plan_blend(config: str | os.PathLike[str], *, ignore_mtime: bool = False) -> BlendReport:
    """What `build_blend` would build. It refuses what that would refuse, and writes nothing."""
    with rewording({"--overwrite": "`dprep blend build --overwrite`"}):
        return build_blend(config, ignore_mtime=ignore_mtime, dry_run=True)


def _source_jobs(config: BlendConfig, run: RunOptions) -> list["SourceJob"]:
    if not config.tokenize:
        return []
    from dprep.preprocess.blending.recipe import source_jobs  # tokenizing is slow to import

    return source_jobs(config, run)


def _estimated(config: BlendConfig, jobs: list["SourceJob"]) -> BlendReport:
    from dprep.preprocess.blending.estimate import EstimatedSources

    opened = EstimatedSources.before(config, jobs)
    _, catalog = _plan(opened)
    report = describe(catalog, config.cache_dir, complete=False)
    return replace(report, key="", estimated=True)


def _built(request: BlendRequest, run: RunOptions) -> BlendReport:
    if not run.overwrite and (report := _report_without_origin(request)):
        return report
    plan, catalog, warnings = _plan_and_compare(request)
    recipes = set(filter(None, [recipe_checksum(request.config.tokenize)]))
    with suppress(DprepError):  # settings that are typed otherwise may give the same tokens
        if recipes and (earlier := StoredBlend.read(request.folder)):
            recipes.update(earlier.catalog.recipes)
    catalog = replace(catalog, recipes=sorted(recipes))
    output = Output(request.folder)
    stage = index_stage(plan.tasks, output, run)
    # Megatron hashes paths, so its files are built again when the tree has moved.
    options = {"key": request.key, "megatron": plan.megatron_flags}
    recipe = Recipe(job=JOB, algorithm=KEY_VERSION, options=options, inputs=[])
    orders = {split: (task.name, task.fingerprint) for split, task in plan.order_tasks.items()}
    summary = _BlendCatalogTask(name="catalog", outputs=(), catalog=catalog, order_tasks=orders)
    reused = 0

    def watch(result: object) -> None:
        nonlocal reused
        reused += result is True

    def is_current(stored: BlendCatalog) -> bool:
        if not recipes.issubset(stored.recipes):
            return False
        try:
            return stored.sources == catalog.sources or bool(
                StoredBlend(output, stored, []).current_sources()
            )
        except DprepError:
            return False

    stages = [dataclasses.replace(stage, watch=watch)]
    job = Job(recipe, output, stages, summary, in_cache=True, is_current=is_current)
    outcome = run_job(job, run)
    report = _describe(request, outcome.contents, warnings, complete=True)
    return replace(report, built=outcome.tasks_run > 0, reused=reused)


def _planned(request: BlendRequest) -> BlendReport:
    if report := _report_without_origin(request):
        return report
    _, catalog, warnings = _plan_and_compare(request)
    return _describe(request, catalog, warnings, complete=bool(StoredBlend.read(request.folder)))


def _describe(
    request: BlendRequest, catalog: BlendCatalog, warnings: list[str], *, complete: bool
) -> BlendReport:
    """Unlisted shards do not affect the cache key, so check for them on every run."""
    report = describe(catalog, request.folder, complete=complete)
    unlisted = left_out_warnings(
        path for source in request.config.sources for path in (*source.paths, *source.valid_paths)
    )
    return replace(report, warnings=[*report.warnings, *warnings, *unlisted])


def _report_without_origin(request: BlendRequest) -> BlendReport | None:
    """For a built continuation whose old blend is gone: it works, but cannot be planned again."""
    if not request.origin or StoredBlend.read(request.origin):
        return None
    if not (blend := StoredBlend.read(request.folder)):
        return None
    others = cached_blends(request.config.cache_dir)
    drift = drift_warnings(request, blend.catalog, request.sources, others)
    note = f"{request.origin} is gone, so this blend is left as it was built, with its old paths"
    return _describe(request, blend.catalog, [*drift, note], complete=True)


def _plan_and_compare(request: BlendRequest) -> tuple[BlendPlan, BlendCatalog, list[str]]:
    """The third result is the warnings that depend on other blends, and so are not stored."""
    plan, catalog = _plan(opened := OpenedSources.of(request))
    others = [opened.continued.blend, *opened.cached] if opened.continued else opened.cached
    return plan, catalog, drift_warnings(request, catalog, opened.sources, others)


def _plan(opened: OpenedSources) -> tuple[BlendPlan, BlendCatalog]:
    request = opened.request
    pairs, eod_ids = opened.pairs, checks.check_tokenizers(opened)
    checks.check_overlap(request)
    checks.check_new_sources(opened)
    opened = with_budgets(opened)
    config = opened.config
    if config.order:
        plan = plan_nanoset_order(opened)
    else:
        plan = (plan_megatron_order if config.megatron else plan_own_order)(opened)
    continued = opened.continued
    stores = [store for own in (*opened.stores, *opened.valid_stores) for store in own]
    dtypes: set[str | None] = {store.dtype.name for store in stores}
    dtypes |= {continued.blend.catalog.dtype} if continued else set()
    past = continued.past_phases() if continued else []
    catalog = BlendCatalog(
        key=request.key,
        config=request.canonical,
        sequence_length=request.config.sequence_length,
        dtype=dtypes.pop() if len(dtypes) == 1 else None,
        sources=_entries(opened, eod_ids, plan),
        splits=plan.splits,
        index_bytes=sum(task.size for task in plan.tasks),
        megatron_flags=plan.megatron_flags,
        warnings=[],
        cut=plan.cut,
        pairs=pairs,
        masked=any(store.has_mask for store in stores)
        or bool(continued and continued.blend.catalog.masked),
        phases=past + future_phases(opened) if request.config.steering else [],
        lineage=continued.lineage if continued else [],
        excluded_lines=opened.request.excluded.lines,
        built_in=request.folder,
        derived_samples=0 if config.length_is_stated else config.samples,
        batch_sizes=config.steps.sizes if config.has_own_batch_sizes else [],
    )
    checks.check_epochs(opened, catalog)
    return plan, replace(
        catalog, warnings=[*checks.blend_warnings(opened, catalog), *plan.warnings]
    )


def _entries(
    opened: OpenedSources, eod_ids: dict[str, int | None], plan: BlendPlan
) -> list[SourceEntry]:
    folder = opened.request.folder
    usual, entries = SplitRule(whole_shares(opened.config.split)), []
    for number, (source, stated) in enumerate(zip(opened.sources, opened.stated, strict=True)):
        if stated:
            rule, valid = opened.split_rules[number], opened.valid_stores[number]
            entry = replace(
                _entry(source, stated.paths, opened.stores[number], folder),
                weight=float(opened.weights[number]),
                eod_id=eod_ids[source.name] if plan.eod_id is None else plan.eod_id,
                excluded=opened.excluded(number),
                split=None if rule == usual else rule,
                valid=source.valid and _entry(source.valid, stated.valid_paths, valid, folder),
            )
        else:
            assert opened.continued
            old = opened.continued.blend
            entry = old.catalog.sources[number]
            moved = (os.path.join(old.output.folder, path) for path in entry.relative_paths)
            relative_paths = [storage.relative(path, folder) for path in moved]
            entry = replace(
                entry, relative_paths=relative_paths, weight=0.0, retired=True, valid=None
            )
        entries.append(entry)
    return entries


def _entry(
    source: BlendSource, paths: list[str], stores: list[TokenStore], folder: str
) -> SourceEntry:
    documents = [store.documents for store in stores]
    return SourceEntry(
        name=source.name,
        paths=paths,
        relative_paths=[storage.relative(path, folder) for path in paths],
        fingerprint=source.fingerprint,
        weight=0.0,
        eod_id=None,
        shard_documents=documents,
        parts=shard_ranges(source, documents),
    )
