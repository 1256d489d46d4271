"""Whether a job may resume, must start afresh, or has no right to its output folder."""

from collections.abc import Iterator
from typing import Any

import msgspec

from dprep.formats import storage
from dprep.formats.errors import OutputError
from dprep.formats.manifest import FORMAT_VERSION, Output, Plan, Recipe
from dprep.preprocess.runner.job import Job, RunOptions

_DIFFERENCES_SHOWN = 5


def earlier_plan(output: Output) -> Plan | None:
    """The plan of the job that last worked here, even if only its visible files were copied."""
    manifest, plan = output.read_manifest(), output.read_plan()
    if manifest is None or (plan and plan.recipe.fingerprint() == manifest.fingerprint):
        return plan
    names = [file.name for file in manifest.files]
    return Plan(format_version=FORMAT_VERSION, recipe=manifest.recipe, tasks=0, outputs=names)


def own_files(output: Output) -> set[str]:
    """The paths that an earlier job here may have written, which are never inputs."""
    earlier = earlier_plan(output)
    return set(map(output.path, [output.manifest, *earlier.outputs])) if earlier else set()


def can_resume(job: Job[Any], options: RunOptions) -> bool:
    """True if earlier work here counts, and False to start afresh. Raises if neither is allowed."""
    output = job.output
    if job.in_cache:
        return not options.overwrite
    earlier = earlier_plan(output)
    ours = set(earlier.outputs if earlier else ())
    doomed = set(map(output.path, [*ours, *job.outputs]))
    if lost := next((file.path for file in job.recipe.inputs if file.path in doomed), None):
        raise OutputError(
            f"{lost} is an input, and the job would replace it", "Choose another output."
        )
    _refuse_foreign_files(job, ours, options)
    if earlier is None:
        return False
    finished = storage.stat(output.path(output.manifest)) is not None
    changes = list(_differences(earlier.recipe, job.recipe, options.ignore_mtime))
    if not changes:
        # An interrupted `--overwrite` resumes like any other command.
        return not (finished and options.overwrite)
    has_work = finished or any(storage.stat(output.path(name)) for name in earlier.outputs)
    if has_work and not options.overwrite:
        if (more := len(changes) - _DIFFERENCES_SHOWN) > 0:
            changes[_DIFFERENCES_SHOWN:] = [f"and {more:,} more"]
        cure = "Choose another output, or pass --overwrite to replace dprep's files there."
        if earlier.recipe.fingerprint() == job.recipe.fingerprint():
            cure += " If the inputs were only copied or touched, pass --ignore-mtime."
        raise OutputError(
            "\n  ".join([f"{output.folder} holds the output of a different job:", *changes]), cure
        )
    return False


def claim(job: Job[Any], options: RunOptions) -> None:
    """Make the folder this job's, and unfinished. A crash at any point leaves it resumable."""
    output = job.output
    resuming, earlier = can_resume(job, options), earlier_plan(output)
    storage.remove_folder(output.staging_folder)
    storage.make_folder(output.staging_folder)
    if earlier and storage.stat(output.path(output.manifest)):
        output.write(output.plan_path, earlier)
        storage.remove(output.path(output.manifest))
        storage.sync_folder(output.folder)
    if not resuming and job.in_cache:
        for task in job.tasks:
            storage.remove(output.receipt_path(task.name))
    elif not resuming:
        storage.remove_folder(output.receipts_folder)
        storage.sync_folder(output.path(output.state))
        storage.remove_folder(output.path(output.scratch))
        for name in [*(earlier.outputs if earlier else ()), *job.outputs]:
            storage.remove(output.path(name))
    plan = Plan(
        format_version=FORMAT_VERSION, recipe=job.recipe, tasks=len(job.tasks), outputs=job.outputs
    )
    output.write(output.plan_path, plan)


def _refuse_foreign_files(job: Job[Any], ours: set[str], options: RunOptions) -> None:
    if job.may_replace_foreign and options.overwrite:
        return
    for name in job.outputs:
        hidden = name.startswith(f"{job.output.state}/")
        if name not in ours and not hidden and storage.stat(path := job.output.path(name)):
            cure = "Move it, or choose another output"
            cure += ", or pass --overwrite to replace it." if job.may_replace_foreign else "."
            raise OutputError(f"{path} is in the way, and dprep has no record of writing it", cure)


def _differences(old: Recipe, new: Recipe, ignore_mtime: bool) -> Iterator[str]:
    if old.job != new.job:
        yield f"it was written by `{old.job}`, not `{new.job}`"
        return
    if old.algorithm != new.algorithm:
        yield f"it was written by algorithm {old.algorithm}, and this dprep uses {new.algorithm}"
    for name in old.options | new.options:
        was, now = (msgspec.json.encode(r.options.get(name)).decode() for r in (old, new))
        if was != now:
            yield f"--{name.replace('_', '-')} was {was}, and is now {now}"
    if len(old.inputs) != len(new.inputs):
        yield f"the number of input files was {len(old.inputs):,}, and is now {len(new.inputs):,}"
        before, after = ({file.path for file in recipe.inputs} for recipe in (old, new))
        yield from (f"{path} is new" for path in sorted(after - before))
        yield from (f"{path} is gone" for path in sorted(before - after))
        return
    for old_file, file in zip(old.inputs, new.inputs, strict=True):
        if (old_file.size, old_file.sample_checksum) != (file.size, file.sample_checksum):
            if old_file.path != file.path:
                yield f"{file.path} takes the place of {old_file.path}"
            elif old_file.size != file.size:
                yield f"{file.path} changed in size from {old_file.size:,} to {file.size:,} bytes"
            else:
                yield f"{file.path} changed in content"
        elif old_file.read_as != file.read_as:
            yield f"{file.path} was read as {old_file.read_as}, and is now {file.read_as}"
        elif old_file.mtime_ns != file.mtime_ns and not (ignore_mtime or file.wholly_sampled):
            yield f"{file.path} may have changed: it has another modification time"
