"""Whether a job may resume, must start afresh, or has no right to its output folder."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

from dprep.formats import storage
from dprep.formats.errors import OutputError
from dprep.formats.manifest import FORMAT_VERSION, Manifest, Output, OutputFile, Plan, Recipe
from dprep.formats.storage.inputs import InputFile
from dprep.preprocess.runner import ownership
from dprep.preprocess.runner.job import Job, RunOptions
from dprep.preprocess.runner.task import JobFolder

_DIFFERENCES_SHOWN = 5
# A recipe holds these as checksums, which would tell a user nothing.
_KNOWN_BY_CONTENT = {
    "tokenizer",
    "chat_template",
    "split_sentences",
    "vocab_from",
    "map",
    "extend_vocab",
}
TOUCHED = "may have changed: it has another modification time"
IF_ONLY_TOUCHED = " If the inputs were only copied or touched, pass --ignore-mtime."


class ConflictError(OutputError):
    """The output is another job's, which only `--overwrite` replaces."""

    @classmethod
    def of(cls, problem: str, changes: list[str], cure: str) -> "ConflictError":
        lines = [problem, *changes[:_DIFFERENCES_SHOWN]]
        if (more := len(changes) - _DIFFERENCES_SHOWN) > 0:
            lines.append(f"and {more:,} more")
        return cls("\n  ".join(lines), cure)


@dataclass(frozen=True)
class EarlierJob:
    """What the job that last worked in a folder left there."""

    plan: Plan | None
    """Made from the manifest, if only the visible files were copied."""
    manifest: Manifest[Raw] | None
    has_plan_file: bool

    @classmethod
    def at(cls, output: Output) -> "EarlierJob":
        # A job that replaces another removes the manifest first, so this order never pairs
        # a new plan with an old manifest.
        plan, manifest = output.read_plan(), output.read_manifest()
        if manifest is None:
            return cls(plan, manifest, plan is not None)
        append = output.appending(manifest).read_plan()
        if plan and plan.recipe.fingerprint() == manifest.fingerprint and not append:
            return cls(plan, manifest, has_plan_file=True)
        names = [file.name for file in manifest.files] + (append.outputs if append else [])
        stamp = plan.stamp if plan and plan.recipe.fingerprint() == manifest.fingerprint else ""
        plan = Plan(
            format_version=FORMAT_VERSION,
            stamp=stamp,
            recipe=manifest.recipe,
            tasks=0,
            outputs=names,
        )
        return cls(plan, manifest, has_plan_file=False)

    @property
    def outputs(self) -> list[str]:
        return self.plan.outputs if self.plan else []


@dataclass(frozen=True)
class ResumeDecision:
    """A job's right to its folder."""

    earlier: EarlierJob
    resuming: bool
    """Whether the earlier work counts."""
    fingerprint: str
    folder: JobFolder


def written_in(output: Output) -> set[str]:
    """The paths of the files that dprep wrote there."""
    if not (earlier := EarlierJob.at(output)).plan:
        return set()
    present = ownership.present_files(output, earlier.outputs)
    own = ownership.no_larger(output, present, ownership.recorded(output))
    return {output.path(output.manifest), *own}


def assess(job: Job[Any], options: RunOptions) -> ResumeDecision:
    """Raises if the job may neither resume nor start afresh. Writes nothing."""
    output, fingerprint = job.output, job.recipe.fingerprint()
    earlier = EarlierJob.at(output)
    if job.in_cache:
        resuming = bool(options.part) or not options.overwrite
        return ResumeDecision(
            earlier, resuming, fingerprint, JobFolder(output, fingerprint, in_cache=True)
        )
    _spare_inputs(job, {*map(output.path, [*earlier.outputs, *job.outputs])})
    resuming, stamp = _can_resume(job, earlier, options), fingerprint
    if earlier.plan:
        stamp = earlier.plan.stamp or earlier.plan.recipe.fingerprint()
        if not resuming:  # every part comes to the same new stamp
            stamp = storage.checksum_of(f"{stamp} {fingerprint}".encode())
    return ResumeDecision(earlier, resuming, fingerprint, JobFolder(output, stamp))


def replaceable(job: Job[Any], decision: ResumeDecision) -> dict[str, OutputFile]:
    """dprep's own files in the folder, by path. Raises if another has a name that the job needs."""
    if job.in_cache or (decision.resuming and not decision.earlier.manifest):
        return {}  # nothing is removed, and each task checks its own names
    output = job.output
    # Before the records are read, or another part's new files might seem to have none.
    present = ownership.present_files(output, [*job.outputs, *decision.earlier.outputs])
    records = list(ownership.recorded(output)) if present else []
    own = ownership.own_files(output, present, records)
    needed = set(map(output.path, job.outputs)).difference(own)
    if (plan := decision.earlier.plan) and plan.recipe.fingerprint() == decision.fingerprint:
        # Making such a file again will show whether it was only cut short.
        sizes = {output.path(file.name): file.size for file, _ in records}
        needed -= {path for path, found in present.items() if found.size < sizes.get(path, 0)}
    ownership.refuse({path: found for path, found in present.items() if path in needed})
    return own


def _spare_inputs(job: Job[Any], doomed: set[str]) -> None:
    """A link may give an input, or the output folder, a second name."""
    inputs, real = [file.path for file in job.recipe.inputs], set(storage.real_paths(doomed))
    scratch = storage.real_path(job.output.path(job.output.scratch))
    for path, real_path in zip(inputs, storage.real_paths(inputs), strict=True):
        if real_path in real or real_path.startswith(f"{scratch}/"):
            raise OutputError(
                f"{path} is an input, and the job would replace it", "Choose another output."
            )


def _can_resume(job: Job[Any], earlier: EarlierJob, options: RunOptions) -> bool:
    if earlier.plan is None:
        return False
    output, recipe = job.output, earlier.plan.recipe
    changes = list(differences(recipe, job, options.ignore_mtime))
    if not changes:
        # An interrupted `--overwrite` resumes like any other command, and a late part must not
        # undo what the others have finished.
        return not (earlier.manifest and options.overwrite and not options.part)
    # A part cannot tell a job that failed at once from one that has just started.
    if not options.overwrite and (
        options.part or earlier.manifest or storage.stats(map(output.path, earlier.outputs))
    ):
        cure = "Choose another output, or pass --overwrite to replace dprep's files there."
        if gone := _lost_input(recipe, job.recipe):
            cure = f"Choose another output: this one cannot be made again, since {gone} is gone "
            cure += "or cut short. If you no longer need it, delete it first."
        if recipe.fingerprint() == job.recipe.fingerprint():
            cure += IF_ONLY_TOUCHED
        raise ConflictError.of(
            f"{output.folder} holds the output of a different job:", changes, cure
        )
    return False


def _lost_input(old: Recipe, new: Recipe) -> str | None:
    """One that is not among the new inputs, and is missing from its place or mostly gone."""
    kept = {file.content for file in new.inputs}
    others = [file for file in old.inputs if file.content not in kept]
    left = {path: found.size for path, found in storage.stats(f.path for f in others).items()}
    return next((file.path for file in others if 2 * left.get(file.path, 0) < file.size), None)


def claim(
    job: Job[Any], decision: ResumeDecision, own: dict[str, OutputFile], options: RunOptions
) -> None:
    """Make the folder this job's, and unfinished. A crash at any point leaves it resumable.

    A part removes nothing that another part may have written: it leaves the old job's receipts,
    which have another stamp, and the files that tasks will replace.
    """
    output, earlier = job.output, decision.earlier
    if not options.part:
        output.clear_staging()
    storage.make_folder(output.staging_folder)
    if earlier.manifest or not decision.resuming:
        ownership.record(output, ownership.EARLIER, list(own.values()))
    if earlier.plan and earlier.manifest:
        if not earlier.has_plan_file:
            output.write(output.plan_path, earlier.plan)
        storage.remove(output.path(output.manifest))
        storage.sync_folder(output.folder)
    if not decision.resuming:
        _clear(job, earlier, own, options)
    plan = Plan(
        format_version=FORMAT_VERSION,
        stamp=decision.folder.stamp,
        recipe=job.recipe,
        tasks=len(job.tasks),
        outputs=job.outputs,
    )
    if msgspec.json.encode(plan) != msgspec.json.encode(earlier.plan):
        output.write(output.plan_path, plan)


def _clear(
    job: Job[Any], earlier: EarlierJob, own: dict[str, OutputFile], options: RunOptions
) -> None:
    output = job.output
    if job.in_cache:
        storage.remove_all(output.receipt_path(task.name) for task in job.tasks)
        return
    doomed = {*own, *(output.path(name) for name in earlier.outputs if output.is_hidden(name))}
    also_read = set(storage.real_paths(job.also_reads))
    kept = {
        p for p, real in zip(doomed, storage.real_paths(doomed), strict=True) if real in also_read
    }
    if options.part:
        storage.remove_all(doomed.difference(kept, map(output.path, job.outputs)))
        return
    storage.remove_all(doomed - kept)
    for folder in (output.receipts_folder, *map(output.path, (output.scratch, output.appends))):
        storage.remove_folder(folder)
    storage.sync_folder(output.path(output.state))
    ownership.record(output, ownership.EARLIER, [own[path] for path in kept & own.keys()])


def differences(old: Recipe, job: Job[Any], ignore_mtime: bool) -> Iterator[str]:
    new = job.recipe
    yield from option_changes(old, job)
    if old.job != new.job:
        return
    if (was := len(old.inputs)) != (now := len(new.inputs)):
        hint = job.hints.get("inputs", "") * (now > was)
        yield f"the number of input files was {was:,}, and is now {now:,}{hint}"
        before, after = ({file.path for file in recipe.inputs} for recipe in (old, new))
        yield from (f"{path} is new" for path in sorted(after - before))
        yield from (f"{path} is gone" for path in sorted(before - after))
        return
    pairs = zip(old.inputs, new.inputs, strict=True)
    yield from filter(None, (input_change(*pair, ignore_mtime) for pair in pairs))
    if old.appends:
        yield "files have been appended to it"


def option_changes(old: Recipe, job: Job[Any]) -> Iterator[str]:
    new = job.recipe
    if old.job != new.job:
        yield f"it was written by `dprep {old.job}`, not `dprep {new.job}`"
        return
    if old.algorithm != new.algorithm:
        yield f"it was written by algorithm {old.algorithm}, and this dprep uses {new.algorithm}"
    for name in old.options | new.options:
        was, now = (msgspec.json.encode(r.options.get(name)).decode() for r in (old, new))
        if was != now:
            yield f"--{name.replace('_', '-')} {_change(name, was, now)}{job.hints.get(name, '')}"


def input_change(old: InputFile, file: InputFile, ignore_mtime: bool) -> str | None:
    if old.content != file.content:
        if old.path != file.path:
            return f"{file.path} takes the place of {old.path}"
        if old.size != file.size:
            return f"{file.path} changed in size from {old.size:,} to {file.size:,} bytes"
        return f"{file.path} changed in content"
    if old.read_as != file.read_as:
        return f"{file.path} was read as {old.read_as}, and is now {file.read_as}"
    if old.mtime_ns != file.mtime_ns and not (ignore_mtime or file.wholly_sampled):
        return f"{file.path} {TOUCHED}"
    return None


def _change(option: str, was: str, now: str) -> str:
    """The values are JSON."""
    if option not in _KNOWN_BY_CONTENT:
        return f"was {was}, and is now {now}"
    if was == "null":
        return "was not used, and now is"
    return "was used, and now is not" if now == "null" else "is another one, or has changed"
