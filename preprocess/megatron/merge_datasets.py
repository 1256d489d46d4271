"""`dprep megatron merge-datasets`: Megatron's tools/merge_datasets.py, in flat memory."""

import os
from typing import Unpack

from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.errors import InputError, UsageError, respelt
from dprep.formats.inputs import identify
from dprep.formats.manifest import Output, Recipe
from dprep.formats.tokens.collection import ShardFinder, nested_warnings, pairs_in
from dprep.formats.tokens.fengshen import TOKENS
from dprep.formats.tokens.megatron import MegatronStore
from dprep.formats.tokens.registry import Layout, format_of
from dprep.formats.tokens.store import TokenStore
from dprep.preprocess.choices import RunFlags
from dprep.preprocess.converting.identity import Opened, identify_tokenizer
from dprep.preprocess.converting.job import ALGORITHM
from dprep.preprocess.converting.report import ConversionReport, carry_out
from dprep.preprocess.converting.shards import OriginFiles, ShardFeed, Slice
from dprep.preprocess.converting.target import ShardTarget
from dprep.preprocess.converting.tasks import SummaryTask, WriteTask, Written
from dprep.preprocess.runner.claim import Earlier
from dprep.preprocess.runner.context import TaskContext
from dprep.preprocess.runner.job import Job, RunOptions, Stage

JOB = "megatron merge-datasets"


class MergeTask(WriteTask, frozen=True):
    modes_of: list[str]

    def run(self, context: TaskContext) -> Written:
        written = super().run(context)
        for prefix in self.modes_of:
            for block in MegatronStore(prefix).modes():
                context.files[f"{self.stem}.idx"].write(block)
        return written


@respelt({"name it with --tokenizer": "merge them with `dprep convert`", "--tokenizer": None})
def merge_datasets(
    input: str | os.PathLike[str],
    output_prefix: str | os.PathLike[str],
    *,
    multimodal: bool = False,
    dry_run: bool = False,
    **run_flags: Unpack[RunFlags],
) -> ConversionReport:
    """Join the `.bin`/`.idx` pairs in a folder, in Megatron's order: `10` comes before `2`."""
    folder, prefix = storage.absolute(input), storage.absolute(output_prefix)
    if os.fspath(output_prefix).endswith("/"):
        raise UsageError(f"--output-prefix {output_prefix} is a folder", "Add a name to it.")
    shards = _find_shards(folder, prefix)
    stores = [shard.store for shard in shards.values()]
    warnings = _check(stores, multimodal) + nested_warnings([folder])
    identity = identify_tokenizer(shards, None, warnings)
    output, stem = Output.at_prefix(prefix), os.path.basename(prefix)
    kept: tuple[str, ...] = ()
    if (info := identity.info) and info.file:
        kept = (f"{output.state}/{info.file}",)
        identity = replace(identity, info=replace(info, file=kept[0]))

    origins = OriginFiles()
    slices = [
        Slice(name, (name,), 0, s.documents, s.tokens * s.dtype.itemsize, origins.add(own))
        for name, (s, own) in shards.items()
    ]
    layout = Layout("megatron", stores[0].dtype.name, any(store.has_mask for store in stores))
    target = ShardTarget(layout, (TOKENS,), f"{output.state}/" if origins.files else None)
    feed = ShardFeed(slices, None, layout.dtype, layout.masked)
    merge = MergeTask(
        name="merge",
        outputs=tuple(target.files(stem)),
        size=feed.size,
        stem=stem,
        feed=feed,
        target=target,
        modes_of=list(shards) if multimodal else [],
    )
    summary = SummaryTask(
        name="summary",
        outputs=kept,
        writers=[merge.name],
        target=target,
        identity=identity,
        origin_files=origins.files,
    )
    files = [identify(path) for store in stores for path in store.paths]
    options = {"multimodal": multimodal}
    recipe = Recipe(job=JOB, algorithm=ALGORITHM, options=options, inputs=files)
    job = Job(recipe, output, [Stage("merge", [merge], 2)], summary)
    report = ConversionReport.planned(prefix, "megatron", target, identity, files, warnings)
    return carry_out(job, RunOptions.of(run_flags), report, report.input_bytes, dry_run=dry_run)


def _find_shards(folder: str, output_prefix: str) -> dict[str, Opened]:
    if not storage.is_folder(folder):
        raise InputError(f"{folder} is not a folder", "Give --input the folder of the pairs.")
    finder = ShardFinder()
    finder.of_job(Output(folder))
    prefixes = sorted(pairs_in(folder))
    output = storage.real_path(os.path.dirname(output_prefix)), os.path.basename(output_prefix)
    for prefix in prefixes[:]:
        if (storage.real_path(folder), os.path.basename(prefix)) == output:
            _require_earlier_merge(prefix)
            prefixes.remove(prefix)
    if not prefixes or any(format_of(prefix) != "megatron" for prefix in prefixes):
        problem = "shards that are not Megatron's" if prefixes else "no .bin/.idx pairs"
        raise InputError(f"{folder} holds {problem}", "For other inputs, use `dprep convert`.")
    return {p: Opened(finder.open(p), finder.provenance(p)) for p in prefixes}


def _require_earlier_merge(prefix: str) -> None:
    """The output may lie among its inputs, as long as all that it holds is still there too."""
    plan, folder = Earlier.at(Output.at_prefix(prefix)).plan, os.path.dirname(prefix)
    problem = f"{prefix} is one of the shards to merge, and the output would replace it"
    if not plan or plan.recipe.job != JOB:
        raise InputError(problem, "Choose another --output-prefix.")
    names = set(storage.list_folder(folder))
    if gone := [f.path for f in plan.recipe.inputs if os.path.basename(f.path) not in names]:
        raise InputError(
            f"{problem}. It was merged from {gone[0]}, which is not in that folder",
            "Choose another --output-prefix. If you no longer need it, delete it first.",
        )


def _check(stores: list[TokenStore], multimodal: bool) -> list[str]:
    first = stores[0]
    for store in stores:
        if store.dtype != first.dtype:
            raise InputError(
                f"{store.data_path} holds {store.dtype.name}, and {first.data_path} "
                f"{first.dtype.name}, so they may come from different tokenizers",
                "If they do not, merge them with `dprep convert`.",
            )
        if multimodal and store.sequences and not store.has_modes:
            raise InputError(f"{store.index_path} has no modes", "Leave out --multimodal.")
    if not any(store.documents for store in stores):
        raise InputError("the shards hold no documents", "Check --input.")
    dropped = not multimodal and any(store.has_modes for store in stores)
    return ["the sequences' modes are left out: pass --multimodal to keep them"] * dropped
