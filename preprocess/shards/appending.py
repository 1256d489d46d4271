"""`tokenize --append`. The new files are a job of their own, whose manifest then joins the old.

Until that one rename, nothing of the finished output has changed.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import msgspec
from msgspec import Raw, structs

from dprep.formats import storage
from dprep.formats.manifest import Manifest, Output
from dprep.formats.storage.inputs import InputFile, plain_name, sample_checksum
from dprep.formats.tokens.catalog import ChatInfo, TokenCatalog
from dprep.preprocess.runner import claim
from dprep.preprocess.runner.job import RunOptions
from dprep.preprocess.runner.report import JobPlan, JobReport, JobResult, run_plan
from dprep.preprocess.runner.run import locked
from dprep.preprocess.runner.task import JobFolder
from dprep.preprocess.shards.report import TokenizeReport
from dprep.preprocess.shards.rows import total
from dprep.preprocess.shards.tasks import ShardSummary, join_versions
from dprep.preprocess.shards.tokenize_plan import Tokenization

Planner = Callable[[Tokenization], JobPlan[TokenCatalog]]


class Matched(NamedTuple):
    """Today's input files beside those of an output. Empty files are in none of these."""

    pairs: list[tuple[InputFile, InputFile]]
    """Each as it was, and as it is."""
    new: list[int]
    not_named: list[InputFile]


def match_inputs(old: Sequence[InputFile], now: Sequence[InputFile]) -> Matched:
    """By path, or else by content, or else by name where its neighbours moved to or it grew."""
    left = [file for file in old if file.size]
    new = {number: file for number, file in enumerate(now) if file.size}
    pairs: list[tuple[InputFile, InputFile]] = []
    moved: dict[str, str] = {}

    def in_its_folder(file: InputFile) -> object:
        folder = os.path.dirname(file.path)
        return moved.get(folder, folder), plain_name(file.path)

    keys: list[Callable[[InputFile], object]]
    keys = [lambda f: f.path, lambda f: f.content, in_its_folder]
    for key in keys:
        waiting = defaultdict(list)
        for file in reversed(left):
            waiting[key(file)].append(file)
        for number, file in list(new.items()):
            if candidates := waiting.get(key(file)):
                pairs.append((candidates.pop(), new.pop(number)))
        left = [file for files in waiting.values() for file in files]
        moved |= {os.path.dirname(was.path): os.path.dirname(file.path) for was, file in pairs}
    by_name = {plain_name(file.path): number for number, file in new.items()}
    for was in list(left):
        at = by_name.get(plain_name(was.path), -1)
        grown = at in new and new[at].size > was.size
        if grown and sample_checksum(new[at].path, was.size) == was.sample_checksum:
            pairs.append((was, new.pop(at)))
            left.remove(was)
    return Matched(pairs, list(new), left)


def append(work: Tokenization, plan: Planner, run: RunOptions, *, dry_run: bool) -> TokenizeReport:
    """Makes the output, or finishes it, if it is not there yet."""
    output = work.output
    if not output.read_manifest():
        begun, by_path = output.read_plan(), {source.file.path: source for source in work.sources}
        paths = [file.path for file in begun.recipe.inputs] if begun else []
        has_more = paths and by_path.keys() > set(paths)
        first = work.over([by_path[path] for path in paths]) if has_more else work
        result = run_plan(plan(first), run, dry_run=dry_run)
        if not (has_more and result.contents):
            return first.report(result)
    with nullcontext() if dry_run else locked(output, run):
        manifest = output.read_manifest()
        assert manifest
        whole = plan(work)
        differs = any(claim.differences(manifest.recipe, whole.job, run.ignore_mtime))
        if differs or JobFolder(output, "").holds(manifest.files):
            return _add_new_files(work, plan, manifest, run, dry_run=dry_run)
    # The very job that wrote it can mend it.
    return work.report(run_plan(whole, run, dry_run=dry_run))


def is_appended_from(work: Tokenization) -> bool:
    """Whether the output was made from just these files, in more than one go."""
    if not ((manifest := work.output.read_manifest()) and manifest.recipe.appends):
        return False
    matched = match_inputs(manifest.recipe.inputs, [source.file for source in work.sources])
    return not (matched.new or matched.not_named)


def _add_new_files(
    work: Tokenization, plan: Planner, old: Manifest[Raw], run: RunOptions, *, dry_run: bool
) -> TokenizeReport:
    output = work.output
    matched = match_inputs(old.recipe.inputs, [source.file for source in work.sources])
    numbers = (re.match(r"(?:shard|rejects)-(\d+)", file.name) for file in old.files)
    first = max((int(number[1]) + 1 for number in numbers if number), default=0)
    added = work.over(
        [work.sources[number] for number in matched.new], first, output.appending(old)
    )
    planned = plan(added)
    changes = [*claim.option_changes(old.recipe, planned.job)]
    changes += filter(None, (claim.input_change(*pair, run.ignore_mtime) for pair in matched.pairs))
    changes += [f"{f.name} is missing or cut short" for f in JobFolder(output, "").lost(old.files)]
    if matched.new and old.recipe.options.get("limit"):
        changes.append("it has a --limit")
    if changes:
        raise claim.ConflictError.of(
            f"only new files can be added to {output.folder}, with the options that it has:",
            changes,
            "Undo that, or make it all anew with --overwrite."
            + claim.IF_ONLY_TOUCHED * any(claim.TOUCHED in change for change in changes),
        )
    catalog = output.read_contents(old, TokenCatalog)
    report = JobReport(path=output.folder, files=0, input_bytes=0, warnings=work.warnings)
    if matched.new:
        job = _beside(planned, catalog, first).job
        begun = job.output.read_plan()  # an append that never joined the output may be replaced
        replacing = bool(begun and any(claim.differences(begun.recipe, job, run.ignore_mtime)))
        result = run_plan(
            replace(planned, job=job), replace(run, overwrite=replacing), dry_run=dry_run
        )
        if not result.contents:
            return structs.replace(added.report(result), appended=len(matched.new))
        old, catalog = _publish(output, old, catalog, result.contents)
        report = structs.replace(result.report, built=True)
        if result.contents.filtered and not result.contents.tokens:
            report.warnings.append("no record of the new files passed the filter")
    report = structs.replace(
        report,
        complete=True,
        files=len(old.recipe.inputs),
        input_bytes=sum(file.size for file in old.recipe.inputs),
        output_bytes=sum(file.size for file in old.files),
        rejected=catalog.rejected,
        rejects_file=catalog.rejects_file and output.path(catalog.rejects_file),
    )
    return structs.replace(work.report(JobResult(report, None, catalog)), appended=len(matched.new))


def _beside(plan: JobPlan[TokenCatalog], old: TokenCatalog, first: int) -> JobPlan[TokenCatalog]:
    """The tokenizer is there already, and the rejects need a name that is still free."""
    summary, name = plan.job.summary, f"rejects-{first:05}.jsonl"
    assert isinstance(summary, ShardSummary)
    summary = structs.replace(
        summary,
        planned=structs.replace(summary.planned, tokenizer=None),
        outputs=(name,),
        rejects_file=name,
        earlier_rejects=old.rejects_file,
    )
    return replace(plan, job=replace(plan.job, summary=summary))


def _publish(
    output: Output, old: Manifest[Raw], before: TokenCatalog, added: TokenCatalog
) -> tuple[Manifest[Raw], TokenCatalog]:
    new, inputs = output.appending(old).read_manifest(), old.recipe.inputs
    assert new
    appends = [*old.recipe.appends, len(inputs)]
    recipe = structs.replace(old.recipe, inputs=inputs + new.recipe.inputs, appends=appends)
    catalog = _joined(before, added, len(inputs))
    manifest = structs.replace(
        old,
        fingerprint=recipe.fingerprint(),
        contents=Raw(msgspec.json.encode(catalog)),
        files=old.files + new.files,
        recipe=recipe,
    )
    current = output.read_manifest()
    if current and current.fingerprint == old.fingerprint:  # or another part has done it
        storage.make_folder(output.staging_folder)
        output.write(output.path(output.manifest), manifest)
    return manifest, catalog


def _joined(old: TokenCatalog, new: TokenCatalog, inputs: int) -> TokenCatalog:
    counts = "read", "documents", "empty", "rejected", "filtered", "tokens"
    shards = [
        structs.replace(
            shard, stretches=[structs.replace(s, input=s.input + inputs) for s in shard.stretches]
        )
        for shard in new.shards
    ]
    chats = [catalog.chat for catalog in (old, new) if catalog.chat]
    chat = ChatInfo(sum(c.trained_tokens for c in chats), total(c.left_out for c in chats))
    return structs.replace(
        old,
        **{name: getattr(old, name) + getattr(new, name) for name in counts},
        engine="+".join(sorted({*old.engine.split("+"), *new.engine.split("+")})),
        versions=join_versions([old.versions, new.versions]),
        special_tokens=total([old.special_tokens, new.special_tokens]),
        doubled=total([old.doubled, new.doubled]),
        cut_short=old.cut_short + new.cut_short,
        rejects_file=new.rejects_file or old.rejects_file,
        shards=old.shards + shards,
        chat=chat if chats else None,
    )
