"""Describe or verify a built blend."""

from msgspec.structs import replace

from dprep.formats.blend.built import find_blend
from dprep.formats.errors import DprepError
from dprep.preprocess.blending.report import BlendReport, describe
from dprep.preprocess.inspecting.inspection import Inspection
from dprep.preprocess.inspecting.reports import Verdict
from dprep.preprocess.inspecting.verify import check_file


def inspect_blend(path: str, inspection: Inspection) -> BlendReport:
    verify, progress = inspection.verify, inspection.progress
    blend, sources = find_blend(path)
    report = describe(blend.catalog, blend.output.folder, complete=True)
    findings = []
    try:
        sources = sources or blend.current_sources()
    except DprepError as error:
        findings.append(error.message)
    gone = [
        f"source {source.name} is gone or has changed, so its past samples cannot be read"
        for source in sources or ()
        if not source.shards
    ]
    report = replace(report, warnings=[*report.warnings, *gone])
    if not verify:
        return replace(report, warnings=[*report.warnings, *findings])
    progress.start("verify", sum(file.size for file in blend.files), 0)
    try:
        for file in blend.files:
            findings += check_file(blend.output.path(file.name), file)
            progress.advance(file.size)
    finally:
        progress.finish()
    for shard in (shard for source in sources or () for shard in source.shards):
        try:
            findings += shard.open().check_index()
        except DprepError as error:
            findings.append(error.message)
    checked = ["sizes", "checksums", "source fingerprints", "source indexes"]
    return replace(report, verify=Verdict(not findings, checked, findings))
