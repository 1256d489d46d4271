"""How far a job got before it stopped."""

from contextlib import suppress

from dprep.formats import storage
from dprep.formats.base.units import format_size
from dprep.formats.errors import DprepError, OutputError
from dprep.formats.findings import Finding, Verdict
from dprep.formats.manifest import Output, OutputFile
from dprep.preprocess.inspecting.checksums import check_files
from dprep.preprocess.inspecting.inspection import Inspection
from dprep.preprocess.inspecting.reports import UnfinishedReport


class UnfinishedError(OutputError):
    report: UnfinishedReport


def refuse_unfinished(path: str, output: Output, inspection: Inspection) -> None:
    """Raise if the job is unfinished, with a report on how far it got and on what it wrote."""
    if storage.stat(output.path(output.manifest)) or not (plan := output.read_plan()):
        return
    files: dict[str, OutputFile] = {}
    done, planned = 0, set(plan.outputs)
    for name in storage.list_folder(output.receipts_folder):
        with suppress(DprepError):  # resuming does such a task again
            if receipt := output.read_receipt(name.removesuffix(".json")):
                kept = [file for file in receipt.files if not output.is_scratch(file.name)]
                if all(file.name in planned for file in kept):  # a cache holds other runs' too
                    files |= {output.path(file.name): file for file in kept}
                    done += 1
    job, size = plan.recipe.job, sum(file.size for file in files.values())
    error = UnfinishedError(
        f"{output.folder} holds an unfinished {job} job: {done:,} of {plan.tasks:,} tasks are "
        f"done, with {format_size(size)} written, and there is no manifest",
        "Run the same command again to finish it.",
    )
    verdict = None
    if inspection.verify:
        stopped = Finding(
            rule="unfinished",
            file=output.folder,
            message=error.message,
            found=done,
            expected=plan.tasks,
        )
        verdict = Verdict.of(["checksums"], [stopped, *check_files(files, inspection)])
    error.report = UnfinishedReport(
        path=path,
        job=job,
        tasks=plan.tasks,
        tasks_done=done,
        files_done=len(files),
        bytes_done=size,
        inputs=len(plan.recipe.inputs),
        input_bytes=sum(file.size for file in plan.recipe.inputs),
        error=error.message,
        cure=error.cure,
        warnings=[],
        verify=verdict,
    )
    raise error
