"""`dprep megatron merge-datasets`: Megatron's tools/merge_datasets.py, in flat memory."""

import os
from typing import Unpack

from dprep.formats import storage
from dprep.formats.errors import InputError, UsageError, rewording
from dprep.formats.manifest import Output, Recipe
from dprep.formats.storage.inputs import identify
from dprep.formats.tokens import megatron, origins
from dprep.formats.tokens.collection import ShardFinder, StoredShard, hold_pairs, shards_in
from dprep.formats.tokens.format import ShardLayout
from dprep.formats.tokens.left_out import nested_warnings
from dprep.formats.tokens.megatron import MegatronStore
from dprep.formats.tokens.registry import files_of, format_of
from dprep.formats.tokens.store import TokenStore
from dprep.preprocess.runner.choices import RunFlags
from dprep.preprocess.runner.claim import EarlierJob
from dprep.preprocess.runner.job import Job, RunOptions, Stage
from dprep.preprocess.runner.report import JobPlan, run_plan
from dprep.preprocess.runner.task import TaskContext
from dprep.preprocess.shards.convert import ALGORITHM, summary_of
from dprep.preprocess.shards.identity import identify_tokenizer
from dprep.preprocess.shards.report import ConversionReport, conversion_report
from dprep.preprocess.shards.rows import ShardResult
from dprep.preprocess.shards.shard_feed import OriginFiles, ShardFeed, ShardSlice
from dprep.preprocess.shards.targets import ShardTarget
from dprep.preprocess.shards.tasks import ShardTask

JOB = "megatron merge-datasets"


class MultimodalTask(ShardTask, frozen=True):
    """Also copies the modes, with which a multimodal index ends."""

    def run(self, context: TaskContext) -> ShardResult:
        result = super().run(context)
        assert isinstance(self.feed, ShardFeed)
        for part in self.feed.slices:
            for block in MegatronStore(part.shard).modes():
                context.files[f"{self.stem}.idx"].write(block)
        return result


@rewording({"name it with --tokenizer": "merge them with `dprep convert`", "--tokenizer": None})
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
    traced = OriginFiles()
    slices = [
        ShardSlice(
            name, (name,), 0, s.documents, s.tokens * s.dtype.itemsize, traced.add(own.provenance)
        )
        for (name, own), s in zip(shards.items(), stores, strict=True)
    ]
    dtype, masked = stores[0].dtype.name, any(store.has_mask for store in stores)
    target = ShardTarget(ShardLayout(megatron.FORMAT.name, dtype, masked, identity.name))
    lines = f"{output.state}/{stem}{origins.SUFFIX}" if traced.files else None
    feed, task = ShardFeed(slices, None, dtype, masked), MultimodalTask if multimodal else ShardTask
    stages = [Stage("merge", [task.of("merge", feed, target, stem, lines)], 2)]
    pairs = hold_pairs(shards.values())
    summary = summary_of(stages, target, identity, traced.files, f"{output.state}/", pairs=pairs)
    files = [identify(path) for store in stores for path in store.paths]
    recipe = Recipe(job=JOB, algorithm=ALGORITHM, options={"multimodal": multimodal}, inputs=files)
    plan = JobPlan(
        job=Job(recipe, output, stages, summary),
        path=prefix,
        input_bytes=(size := sum(file.size for file in files)),
        warnings=warnings,
        stage_bytes=lambda: size,
        surely_fits=size,
    )
    result = run_plan(plan, RunOptions.of(run_flags), dry_run=dry_run)
    return conversion_report(result, target, target.layout.format)


def _find_shards(folder: str, output_prefix: str) -> dict[str, StoredShard]:
    if not storage.is_folder(folder):
        raise InputError(f"{folder} is not a folder", "Give --input the folder of the pairs.")
    finder = ShardFinder()
    finder.of_job(Output(folder))
    prefixes = sorted(shards_in(folder))
    own = os.path.join(folder, os.path.basename(output_prefix))
    output_folder = os.path.dirname(output_prefix)
    if own in prefixes and storage.real_path(output_folder) == storage.real_path(folder):
        prefixes.remove(own)
        _require_earlier_merge(own, prefixes)
    if not prefixes or not all(format_of(prefix).read_by_megatron for prefix in prefixes):
        problem = "shards that are not Megatron's" if prefixes else "no .bin/.idx pairs"
        raise InputError(f"{folder} holds {problem}", "For other inputs, use `dprep convert`.")
    return {prefix: finder.shard(prefix) for prefix in prefixes}


def _require_earlier_merge(prefix: str, parts: list[str]) -> None:
    """The output may lie among its inputs, as long as all that it holds is still there too."""
    plan, cure = EarlierJob.at(Output.at_prefix(prefix)).plan, "Choose another --output-prefix."
    problem = f"{prefix} is one of the shards to merge, and the output would replace it"
    if not plan or plan.recipe.job != JOB:
        raise InputError(problem, cure)
    kept = {identify(path).sample_checksum for part in parts for path in files_of(part)}
    if gone := [file.path for file in plan.recipe.inputs if file.sample_checksum not in kept]:
        raise InputError(
            f"{problem}. It was merged from {gone[0]}, which is no longer among them",
            f"{cure} If you no longer need it, delete it first.",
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
